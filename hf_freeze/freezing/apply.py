"""Acting on a selection: the freeze itself, for Trainer and for a hand-written loop."""

from dataclasses import dataclass, field

from torch import nn
from torch.utils.weak import WeakTensorKeyDictionary

from ..config.options import FreezeOptions
from ..config.parsing import Amount, Patterns
from ..engines.base import ModelParts
from ..engines.deepspeed import mark_leaves
from ..findings import Finding, tell
from ..models.adapters import has_adapters
from ..models.tree import is_within, lineage, modules_by_path, parameters_by_name
from ..text import some, spans
from .backward import BackwardStop
from .experts import find_expert_blocks
from .new_tokens import frozen_new_tokens
from .report import describe
from .selection import Selection, select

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
    _stop: BackwardStop | None = field(repr=False, compare=False)

    def remove_hooks(self) -> None:
        """Take out the hooks that stop backward. The weights stay frozen."""
        if self._stop is not None:
            self._stop.remove()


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
    mark_leaves(_expert_modules(model, selection))
    tell(describe(model, selection), *frozen_new_tokens(model, selection), *earlier_freeze(model, selection))
    return FreezeResult(
        layers=selection.frozen_layers,
        layers_path=selection.stack.path,
        modules=selection.frozen_feeders + selection.tied,
        parameter_names=selection.frozen,
        frozen_parameters=selection.frozen_parameters,
        trainable_parameters=selection.trainable_parameters,
        _stop=BackwardStop(model, selection.stack) if selection.frozen else None,
    )


def freeze_weights(model: nn.Module, selection: Selection) -> None:
    weights = parameters_by_name(model)
    for name in selection.frozen:
        if weights[name].requires_grad:
            _frozen_by_us[weights[name]] = True
        weights[name].requires_grad_(False)
        weights[name].grad = None
    for name in selection.trainable:
        _frozen_by_us.pop(weights[name], None)


def earlier_freeze(model: nn.Module, selection: Selection) -> list[Finding]:
    """A notebook cell that is run again asks for less, of a model that the first run has frozen."""
    weights, stack = parameters_by_name(model), selection.stack
    left = [
        name
        for name in set(selection.frozen) - set(selection.requested)
        if name in weights and weights[name] in _frozen_by_us
    ]
    layers = [
        i for i, paths in enumerate(stack.layers) if any(is_within(name, path) for name in left for path in paths)
    ]
    others = sorted({lineage(name)[-1] for name in left if not is_within(name, stack.path)})
    what = " and ".join(filter(None, [f"layers {spans(layers)}" * bool(layers), some(others)]))
    undo = "model.set_adapter(model.active_adapter)" if has_adapters(model) else "model.requires_grad_(True)"
    message = f"An earlier request froze {what} on this model. This one does not name them, and they stay frozen."
    return [Finding("still-frozen", "warning", message, f"To train them, call {undo} first.")] if left else []


def stack_layers(model: nn.Module, selection: Selection) -> list[nn.Module]:
    return list(modules_by_path(model)[selection.stack.path].children())


def model_parts(model: nn.Module, selection: Selection) -> ModelParts:
    return ModelParts(model, stack_layers(model, selection), _expert_modules(model, selection))


def _expert_modules(model: nn.Module, selection: Selection) -> list[nn.Module]:
    """Never a whole layer: as a ZeRO-3 leaf it can stop training without a word."""
    modules = modules_by_path(model)
    layers = {path for paths in selection.stack.layers for path in paths}
    paths = dict.fromkeys(block.path for block in find_expert_blocks(model, selection.stack))
    return [modules[path] for path in paths if path not in layers]
