"""Making backward stop at the first trainable weight, with any kind of gradient checkpointing.

Nothing here runs under no_grad or cuts the graph at a chosen layer. It only withdraws a demand for a gradient that no
weight needs, and autograd does the rest, so a needed gradient cannot be lost. Each decision is taken during the forward
pass, which keeps it right when checkpointing is switched on, or a weight thawed, after the freeze.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.hooks import RemovableHandle

from ..models import torch_internals
from ..models.adapters import needs_backward_in_every_layer
from ..models.autograd_graph import leaves_behind
from ..models.patching import Patch, around, replaced
from ..models.torch_internals import CHECKPOINT_FUNCTION
from ..models.tree import ancestor_paths, is_within, modules_by_path, needs_gradient, token_embedding, trains, unwrapped
from .stack import Stack

_UNDO = "_hf_freeze_undo"
Overrides = dict[str, Any]  # keywords of checkpoint() that the engine needs, and that change no result
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class BackwardStop:
    """The hooks that keep backward out of the frozen layers. They are in place from its creation until `remove`."""

    def __init__(self, model: nn.Module, stack: Stack, overrides: Overrides | None = None) -> None:
        modules = modules_by_path(model)
        feeding = [module for path, module in modules.items() if any(is_within(path, home) for home in stack.feeders)]
        self.overrides = overrides or {}
        self.checkpointing = [module for module in modules.values() if hasattr(module, "gradient_checkpointing")]
        self.asking = list(filter(torch_internals.asks_for_input_gradient, feeding))

        self.input_hooks: dict[nn.Module, RemovableHandle] = {}
        marked = _marked_as_needing_gradient(list(modules.values()), feeding)
        for module in () if needs_backward_in_every_layer(model) else marked:
            self.input_hooks[module] = module.register_forward_hook(_drop_idle_gradient, with_kwargs=True)
        # On every ancestor, because wrappers such as PEFT call forward() directly and so skip a level's hooks.
        self.handles = [modules[path].register_forward_pre_hook(self.refresh) for path in ancestor_paths(stack.path)]

        layers_checkpoint = any(hasattr(module, "gradient_checkpointing") for module in modules[stack.path].modules())
        if not layers_checkpoint:
            parent_path, _, stack_name = stack.path.rpartition(".")
            take_over = partial(_take_over_checkpointing, stack_name, self.overrides)
            self.handles.append(modules[parent_path].register_forward_pre_hook(take_over, with_kwargs=True))
            self.handles.append(modules[parent_path].register_forward_hook(_hand_back_checkpointing, always_call=True))
        self.refresh()

    def refresh(self, *_: object) -> None:
        """Put the hooks in order again. Switching checkpointing on replaces our gates and adds a hook behind ours."""
        if torch.compiler.is_compiling():
            return
        for handle in self.input_hooks.values():
            torch_internals.run_hook_last(handle)
        for module in self.asking:
            torch_internals.ask_for_input_gradient(module, trains(module))
        for module in self.checkpointing:
            function = vars(module).get(CHECKPOINT_FUNCTION)
            if function is not None and not isinstance(function, _CheckpointGate):
                gate = _CheckpointGate(module, function, self.overrides)
                gate.patch = Patch(module, CHECKPOINT_FUNCTION, gate, gate)

    def remove(self) -> None:
        for handle in (*self.input_hooks.values(), *self.handles):
            handle.remove()
        for module in self.asking:
            torch_internals.ask_for_input_gradient(module, True)
        for module in self.checkpointing:
            function = vars(module).get(CHECKPOINT_FUNCTION)
            if isinstance(function, _CheckpointGate):
                function.patch.remove()


def _marked_as_needing_gradient(modules: list[nn.Module], feeding: list[nn.Module]) -> list[nn.Module]:
    """The modules on which enable_input_require_grads() and its imitations may put their hook."""
    marked = []
    for module in modules:
        if hasattr(module, "get_input_embeddings") and (embedding := token_embedding(module)) is not None:
            marked.append(embedding)
    for module in feeding:
        if isinstance(module, nn.Embedding) or torch_internals.has_forward_hooks(module):
            marked.append(module)
    return list(dict.fromkeys(marked))


def _drop_idle_gradient(module: nn.Module, args: Args, kwargs: Kwargs, output: object) -> torch.Tensor | None:
    """A forward hook that detaches an output which asks for a gradient though no weight is behind it."""
    if not isinstance(output, torch.Tensor) or not output.requires_grad:
        return None
    if trains(module) or needs_gradient((args, kwargs)) or not _leads_nowhere(output):
        return None
    return output.detach()


@torch.compiler.disable
def _leads_nowhere(output: torch.Tensor) -> bool:
    """Whether the only leaf behind it is the marked output itself. Another hook may have mixed in a soft prompt."""
    leaves = leaves_behind(output)
    return len(leaves) == 1 and not isinstance(leaves[0], nn.Parameter) and leaves[0].shape == output.shape


class _CheckpointGate:
    """Stands in for a layer's checkpoint function. A frozen layer that no gradient enters runs without a checkpoint."""

    patch: Patch

    def __init__(self, module: nn.Module, function: Callable[..., Any], overrides: Overrides) -> None:
        self.checkpoint = function
        if overrides and isinstance(function, partial):
            self.checkpoint = partial(function, **overrides)
        self.may_be_reentrant = not _is_surely_non_reentrant(self.checkpoint)
        # Listed once, for speed. Were one added later, the layer would only go without its checkpoint.
        self.weights = list(module.parameters())
        inner_modules = list(module.modules())[1:]
        self.parts_with_flag = [part for part in inner_modules if hasattr(part, "gradient_checkpointing")]

    def __call__(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        for arg in args:
            if isinstance(arg, torch.Tensor) and arg.requires_grad:
                return self.checkpoint(forward, *args, **kwargs)
        if not kwargs and not self._needs_backward(forward, args):
            return self._run_without_checkpoint(forward, args)
        # A reentrant checkpoint builds no graph, not even for its own weights, unless an input asks for a gradient.
        if self.may_be_reentrant:
            args = _require_grad_on_hidden_state(args)
        return self.checkpoint(forward, *args, **kwargs)

    def _needs_backward(self, forward: Callable[..., Any], args: Args) -> bool:
        """Whether any of the layer's weights or inputs needs a gradient."""
        for weight in self.weights:
            if weight.requires_grad:
                return True
        # transformers binds a layer's keyword inputs into `forward` with functools.partial.
        keywords = forward.keywords if isinstance(forward, partial) else {}
        return needs_gradient((*args, *keywords.values()))

    def _run_without_checkpoint(self, forward: Callable[..., Any], args: Args) -> Any:
        if not self.parts_with_flag:
            return forward(*args)
        # T5's attention asks for a gradient of its own when it sees the flag.
        with ExitStack() as undo:
            for part in self.parts_with_flag:
                undo.enter_context(replaced(part, "gradient_checkpointing", False))
            return forward(*args)


def _is_surely_non_reentrant(function: Callable[..., Any]) -> bool:
    """Whether this is torch's own checkpoint with use_reentrant=False. ms-swift's wrapper overrules that keyword."""
    if not isinstance(function, partial) or function.keywords.get("use_reentrant") is not False:
        return False
    home = getattr(function.func, "__globals__", {}).get("__name__", "")  # functools.wraps copies __module__
    return bool(home.startswith("torch."))


def _require_grad_on_hidden_state(args: Args) -> Args:
    """Return the arguments with the hidden state, the first float tensor, replaced by a leaf that requires grad."""
    for index, arg in enumerate(args):
        if isinstance(arg, torch.Tensor) and arg.is_floating_point():
            return (*args[:index], arg.detach().requires_grad_(), *args[index + 1 :])
    return args


@torch.compiler.disable
def _take_over_checkpointing(
    stack_name: str, overrides: Overrides, parent: nn.Module, args: Args, kwargs: Kwargs
) -> tuple[Args, Kwargs] | None:
    """A pre-hook for older models, whose loop calls checkpoint() out of our reach. For this pass each layer does it."""
    if not (parent.training and getattr(parent, "gradient_checkpointing", False)):
        return None
    undo = vars(parent)[_UNDO] = ExitStack()
    undo.enter_context(replaced(parent, "gradient_checkpointing", False))
    for layer in map(unwrapped, getattr(parent, stack_name).children()):
        undo.enter_context(around(layer, "forward", partial(_checkpointed, overrides, layer)))

    # The parent would have switched its key-value cache off on seeing the flag.
    names = list(inspect.signature(parent.forward).parameters)
    if "use_cache" not in names:
        return None
    position = names.index("use_cache")
    if position < len(args):
        return (*args[:position], False, *args[position + 1 :]), kwargs
    return args, {**kwargs, "use_cache": False}


@torch.compiler.disable
def _hand_back_checkpointing(parent: nn.Module, *_: object) -> None:
    """A forward hook that undoes `_take_over_checkpointing`."""
    if undo := vars(parent).pop(_UNDO, None):
        undo.close()


def _checkpointed(
    overrides: Overrides, layer: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Run a layer's forward through a gate of its own."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # Reentrant like the code it replaces, unless a gradient has to pass where that kind does not look.
    starts_with_tensor = bool(args) and isinstance(args[0], torch.Tensor)
    is_reentrant = starts_with_tensor and not needs_gradient((args[1:], kwargs))
    gate = _CheckpointGate(layer, partial(checkpoint, use_reentrant=is_reentrant), overrides)
    return gate(partial(forward, **kwargs), *args)
