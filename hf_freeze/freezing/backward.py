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
from ..models.patching import replaced
from ..models.tree import is_within, lineage, modules_by_path, needs_gradient, token_embedding, trains, unwrapped
from .stack import Stack

_UNDO = "_hf_freeze_undo"
Overrides = dict[str, Any]  # keywords of checkpoint() that the engine needs, and that change no result


class BackwardStop:
    def __init__(self, model: nn.Module, stack: Stack, overrides: Overrides | None = None) -> None:
        modules, self.overrides = modules_by_path(model), overrides or {}
        self.checkpointing = [module for module in modules.values() if hasattr(module, "gradient_checkpointing")]
        self.sources = [
            (module, module.register_forward_hook(_drop_idle_gradient, with_kwargs=True))
            for module in _hooked_inputs(modules, stack)
        ]
        feeding = (module for path, module in modules.items() if any(is_within(path, home) for home in stack.feeders))
        self.asking = [module for module in feeding if torch_internals.asks_for_input_gradient(module)]
        self.handles: list[RemovableHandle] = [handle for _, handle in self.sources]
        # On every ancestor, because wrappers such as PEFT call forward() directly and so skip a level's hooks.
        self.handles += [modules[path].register_forward_pre_hook(self.refresh) for path in lineage(stack.path)]
        if not any(hasattr(module, "gradient_checkpointing") for module in modules[stack.path].modules()):
            parent_path, _, name = stack.path.rpartition(".")
            parent = modules[parent_path]
            self.handles += [
                parent.register_forward_pre_hook(
                    partial(_take_over_checkpointing, name, self.overrides), with_kwargs=True
                ),
                parent.register_forward_hook(_hand_back_checkpointing, always_call=True),
            ]
        self.refresh()

    def refresh(self, *_: Any) -> None:
        """Switching checkpointing on replaces our gates and adds a hook behind ours."""
        if torch.compiler.is_compiling():
            return
        for module, handle in self.sources:
            torch_internals.run_hook_last(module, handle)
        for module in self.asking:
            torch_internals.ask_for_input_gradient(module, trains(module))
        for module in self.checkpointing:
            function = torch_internals.checkpoint_function(module)
            if function is not None and not isinstance(function, _CheckpointGate):
                torch_internals.set_checkpoint_function(module, _CheckpointGate(module, function, self.overrides))

    def remove(self) -> None:
        for handle in self.handles:
            handle.remove()
        for module in self.asking:
            torch_internals.ask_for_input_gradient(module, True)
        for module in self.checkpointing:
            function = torch_internals.checkpoint_function(module)
            if isinstance(function, _CheckpointGate):
                torch_internals.set_checkpoint_function(module, function.original)


def _hooked_inputs(modules: dict[str, nn.Module], stack: Stack) -> list[nn.Module]:
    """The modules on which enable_input_require_grads() and its imitations put their hook."""
    embeddings = [token_embedding(module) for module in modules.values() if hasattr(module, "get_input_embeddings")]
    feeding = [module for path, module in modules.items() if any(is_within(path, home) for home in stack.feeders)]
    hooked = [m for m in feeding if isinstance(m, nn.Embedding) or torch_internals.has_forward_hooks(m)]
    return list(dict.fromkeys(module for module in [*embeddings, *hooked] if module is not None))


def _drop_idle_gradient(module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
    if not isinstance(output, torch.Tensor) or not output.requires_grad:
        return None
    if trains(module) or needs_gradient((args, kwargs)) or not _leads_nowhere(output):
        return None
    return output.detach()


@torch.compiler.disable
def _leads_nowhere(output: torch.Tensor) -> bool:
    """True if the only leaf behind it is the marked output itself. Another hook may have mixed in a soft prompt."""
    leaves = leaves_behind(output)
    return len(leaves) == 1 and not isinstance(leaves[0], nn.Parameter) and leaves[0].shape == output.shape


def leaves_behind(output: torch.Tensor) -> list[torch.Tensor]:
    leaves = [output] if output.grad_fn is None and output.requires_grad else []
    pending, seen = [output.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            leaves += [node.variable] if hasattr(node, "variable") else []
            pending += [following for following, _ in node.next_functions]
    return leaves


class _CheckpointGate:
    """Stands in for a module's checkpoint function."""

    def __init__(self, module: nn.Module, function: Callable[..., Any], overrides: Overrides) -> None:
        self.module, self.original = module, function
        self.checkpoint = partial(function, **overrides) if overrides and isinstance(function, partial) else function
        self.reentrant = getattr(self.checkpoint, "keywords", {}).get("use_reentrant") is not False
        self.parts = [part for part in list(module.modules())[1:] if hasattr(part, "gradient_checkpointing")]

    def __call__(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args):
            return self.checkpoint(forward, *args, **kwargs)
        bound = forward.keywords if isinstance(forward, partial) else {}
        if not kwargs and not needs_gradient((args, bound)) and not trains(self.module):
            return self.run_frozen(forward, args)
        # A reentrant checkpoint builds no graph, not even for its own weights, unless an input asks for a gradient.
        return self.checkpoint(forward, *(_ask_for_gradient(args) if self.reentrant else args), **kwargs)

    def run_frozen(self, forward: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        if not self.parts:
            return forward(*args)
        # T5's attention asks for a gradient of its own when it sees the flag.
        with ExitStack() as undo:
            for part in self.parts:
                undo.enter_context(replaced(part, "gradient_checkpointing", False))
            return forward(*args)


def _ask_for_gradient(args: tuple[Any, ...]) -> tuple[Any, ...]:
    for index, arg in enumerate(args):
        if isinstance(arg, torch.Tensor) and arg.is_floating_point():
            return (*args[:index], arg.detach().requires_grad_(), *args[index + 1 :])
    return args


@torch.compiler.disable
def _take_over_checkpointing(stack_name: str, overrides: Overrides, parent: nn.Module, args: Any, kwargs: Any) -> Any:
    """Older code calls checkpoint() from the parent's loop, out of our reach. For this pass each layer does it."""
    if not (parent.training and getattr(parent, "gradient_checkpointing", False)):
        return None
    undo = vars(parent)[_UNDO] = ExitStack()
    undo.enter_context(replaced(parent, "gradient_checkpointing", False))
    for layer in map(unwrapped, getattr(parent, stack_name).children()):
        undo.enter_context(replaced(layer, "forward", partial(_checkpointed, overrides, layer, layer.forward)))
    # The parent would have switched its cache off on seeing the flag.
    names = list(inspect.signature(parent.forward).parameters)
    if "use_cache" not in names:
        return None
    position = names.index("use_cache")
    if position < len(args):
        return (*args[:position], False, *args[position + 1 :]), kwargs
    return args, {**kwargs, "use_cache": False}


@torch.compiler.disable
def _hand_back_checkpointing(parent: nn.Module, *_: Any) -> None:
    vars(parent).pop(_UNDO, ExitStack()).close()


def _checkpointed(
    overrides: Overrides, layer: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # Reentrant like the code it replaces, unless a gradient has to pass where that kind does not look.
    reentrant = bool(args) and isinstance(args[0], torch.Tensor) and not needs_gradient((args[1:], kwargs))
    return _CheckpointGate(layer, partial(checkpoint, use_reentrant=reentrant), overrides)(
        partial(forward, **kwargs), *args
    )
