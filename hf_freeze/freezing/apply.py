"""Freeze the weights of a selection, for Trainer and for a hand-written training loop."""

from dataclasses import dataclass, field

from torch import nn
from torch.utils.weak import WeakTensorKeyDictionary

from ..config.options import FreezeOptions
from ..config.parsing import Amount, Patterns
from ..engines.base import ModelParts
from ..engines.deepspeed import mark_zero3_leaves
from ..findings import Finding, tell
from ..models.adapters import belongs_to_adapter, has_adapters
from ..models.tree import is_within, modules_by_path, parameters_by_name, parent_path
from ..text import some, spans
from .backward import BackwardStop
from .experts import find_expert_blocks
from .new_tokens import frozen_new_tokens
from .report import describe
from .selection import Selection, select
from .stack import Stack
from .statistics import HeldStatistics

# Used as a set: the weights that this package froze, as opposed to the user.
_frozen_by_us = WeakTensorKeyDictionary()


@dataclass(frozen=True)
class FreezeResult:
    """What `freeze` froze. The names and counts include weights that were frozen before."""

    layers: tuple[int, ...]
    layers_path: str
    modules: tuple[str, ...]
    parameter_names: tuple[str, ...] = field(repr=False)
    frozen_parameters: int
    trainable_parameters: int
    _hooks: tuple[BackwardStop | HeldStatistics, ...] = field(repr=False, compare=False)

    def remove_hooks(self) -> None:
        """Take out the hooks that stop backward and hold batch norms. The weights stay frozen."""
        for hooks in self._hooks:
            hooks.remove()


def freeze(
    model: nn.Module,
    n: Amount,
    *,
    also: Patterns = (),
    keep: Patterns = (),
    layers_path: str | None = None,
    train_every: int = 1,
) -> FreezeResult:
    """Freeze the first `n` layers and all that feeds them. Call it before the optimizer or any wrapper is built."""
    options = FreezeOptions(n, also=also, keep=keep, layers_path=layers_path, train_every=train_every)  # type: ignore[arg-type]
    selection = select(model, options)
    freeze_weights(model, selection)
    mark_zero3_leaves(_expert_modules(model, selection))
    tell(describe(model, selection), *frozen_new_tokens(model, selection), *warn_if_still_frozen(model, selection))
    hooks = (BackwardStop(model, selection.stack), HeldStatistics(model, selection)) if selection.frozen else ()
    return FreezeResult(
        layers=selection.frozen_layers,
        layers_path=selection.stack.path,
        modules=selection.frozen_feeders + selection.tied,
        parameter_names=selection.frozen,
        frozen_parameters=selection.frozen_parameters,
        trainable_parameters=selection.trainable_parameters,
        _hooks=hooks,
    )


def freeze_weights(model: nn.Module, selection: Selection) -> None:
    """Switch off `requires_grad` and drop the gradient of each frozen weight. Nothing is ever unfrozen."""
    weights = parameters_by_name(model)
    for name in selection.frozen:
        weight = weights[name]
        if weight.requires_grad:
            _frozen_by_us[weight] = True
        weight.requires_grad_(False)
        weight.grad = None
    for name in selection.trainable:
        _frozen_by_us.pop(weights[name], None)


def frozen_by_us(model: nn.Module) -> set[str]:
    """Name the weights that would train but for a request to this package, whichever Trainer that was for."""
    names = {name for name, weight in parameters_by_name(model).items() if weight in _frozen_by_us}
    # PEFT freezes the base too, if it came after such a request.
    return {name for name in names if belongs_to_adapter(model, name)} if has_adapters(model) else names


def warn_if_still_frozen(model: nn.Module, selection: Selection) -> list[Finding]:
    """Warn of weights that an earlier request froze, and that stay frozen though this one does not name them.

    That happens when a notebook cell is run again with a smaller `n`.
    """
    weights = parameters_by_name(model)
    not_requested = set(selection.frozen) - set(selection.requested)
    left_frozen = [name for name in not_requested if name in weights and weights[name] in _frozen_by_us]
    if not left_frozen:
        return []
    places = _describe_places(left_frozen, selection.stack)
    message = f"An earlier request froze {places} on this model. This one does not name them, and they stay frozen."
    undo = "model.set_adapter(model.active_adapter)" if has_adapters(model) else "model.requires_grad_(True)"
    return [Finding("still-frozen", "warning", message, f"To train them, call {undo} first.")]


def _describe_places(names: list[str], stack: Stack) -> str:
    """Say where these weights are, such as "layers 2-3 and model.embed_tokens"."""
    layers = []
    for index in range(stack.depth):
        if any(stack.is_in_layer(name, index) for name in names):
            layers.append(index)
    other_modules = {parent_path(name) for name in names if not is_within(name, stack.path)}
    listed_modules = some(sorted(other_modules))

    places = []
    if layers:
        places.append(f"layers {spans(layers)}")
    if listed_modules:
        places.append(listed_modules)
    return " and ".join(places)


def stack_layers(model: nn.Module, selection: Selection) -> list[nn.Module]:
    """Return the modules in the model's list of layers."""
    layer_list = modules_by_path(model)[selection.stack.path]
    return list(layer_list.children())


def model_parts(model: nn.Module, selection: Selection) -> ModelParts:
    """Return the model with its layers and mixture-of-experts blocks, as an engine needs them."""
    return ModelParts(model, stack_layers(model, selection), _expert_modules(model, selection))


def _expert_modules(model: nn.Module, selection: Selection) -> list[nn.Module]:
    """Return the mixture-of-experts blocks that ZeRO-3 should gather as one unit, a "leaf"."""
    modules = modules_by_path(model)
    blocks = find_expert_blocks(model, selection.stack)
    block_paths = dict.fromkeys(block.path for block in blocks)  # each once, in order
    # Never a whole layer: as a ZeRO-3 leaf it can silently stop training.
    layer_paths = set(selection.stack.layer_paths)
    return [modules[path] for path in block_paths if path not in layer_paths]
