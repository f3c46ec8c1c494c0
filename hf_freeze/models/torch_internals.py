"""The private attributes of torch and transformers modules that this package relies on."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from .patching import Wrapping, replaced

MOVE_METHOD = "_apply"  # behind to(), cuda() and half()
_CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"


def checkpoint_function(module: nn.Module) -> Any:
    return vars(module).get(_CHECKPOINT_FUNCTION)


def set_checkpoint_function(module: nn.Module, function: Callable[..., Any]) -> None:
    vars(module)[_CHECKPOINT_FUNCTION] = function


def asks_for_input_gradient(module: nn.Module) -> bool:
    """The feature encoders of wav2vec2 and its family mark their input, whether or not they train."""
    return vars(module).get("_requires_grad") is True


def ask_for_input_gradient(module: nn.Module, asks: bool) -> None:
    vars(module)["_requires_grad"] = asks


def forward_hook_tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return module._forward_pre_hooks, module._forward_hooks


def write_count(tensor: Any) -> int:
    """Of writes in place, except those through `.data`."""
    return 0 if tensor.is_inference() else int(tensor._version)


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks)


def hook_tables(module: nn.Module) -> list[Any]:
    return [table for name, table in vars(module).items() if name.startswith("_") and name.endswith("_hooks")]


def run_hook_last(module: nn.Module, handle: RemovableHandle) -> None:
    if handle.id in module._forward_hooks:
        module._forward_hooks.move_to_end(handle.id)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The live table, which also accepts a plain tensor as a stand-in for a parameter."""
    return module._parameters


def around_call(module: nn.Module, wrapper: Callable[..., Any]) -> Wrapping:
    """Route calls through `wrapper(call, *args, **kwargs)`, outside the hooks in which engines gather weights."""
    return Wrapping(module, "_compiled_call_impl", wrapper, module._compiled_call_impl or module._call_impl)


def is_in_backward() -> bool:
    """As when a checkpoint computes its layer again."""
    return bool(torch._C._current_graph_task_id() != -1)


def after_backward(action: Callable[[], None]) -> None:
    """Run `action` when the backward pass that is under way has finished. If that pass fails, it is not run."""
    torch.autograd.Variable._execution_engine.queue_callback(action)


def ignored_by_ddp(model: nn.Module, names: list[str]) -> AbstractContextManager[None]:
    attribute = "_ddp_params_and_buffers_to_ignore"
    return replaced(model, attribute, [*getattr(model, attribute, ()), *names])
