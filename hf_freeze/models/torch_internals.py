"""The private attributes of torch's and transformers' modules that this package relies on."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from .patching import Patch, Wrapping

MOVE_METHOD = "_apply"  # behind to(), cuda() and half()
CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"  # what a transformers layer calls to checkpoint itself
UNSCALING_METHOD = "_unscale_grads_"  # of a GradScaler; it also looks for an overflow
NEGATED = torch._C.DispatchKey.Negative  # what a negated view has among its dispatch keys
TENSOR_BASE = torch._C.TensorBase  # where `.data` is defined
HookTable = dict[int, Callable[..., Any]]


@dataclass
class Hook:
    """A hook's handle, together with its module.

    torch cannot deep-copy a handle whose module has been freed, as when a resize replaces the head. So a handle that
    stays on the model keeps its module alive.
    """

    module: nn.Module
    handle: RemovableHandle

    def remove(self) -> None:
        self.handle.remove()


Change: TypeAlias = Patch | Hook  # something of ours on a model, which `remove()` takes off


def asks_for_input_gradient(module: nn.Module) -> bool:
    """Whether the module marks its input as needing a gradient, as the feature encoders of wav2vec2's family do."""
    return vars(module).get("_requires_grad") is True


def ask_for_input_gradient(module: nn.Module, asks: bool) -> None:
    """Switch that marking on or off."""
    vars(module)["_requires_grad"] = asks


def forward_hook_tables(module: nn.Module) -> tuple[HookTable, HookTable]:
    """The module's live tables of forward pre-hooks and of forward hooks."""
    return module._forward_pre_hooks, module._forward_hooks


def hook_tables(module: nn.Module, in_calls: bool = False) -> list[HookTable]:
    """The module's live tables of hooks of every kind, or only of those that run in forward or backward."""
    if in_calls:
        return [module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks]
    return [table for name, table in vars(module).items() if name.startswith("_") and name.endswith("_hooks")]


def global_hook_tables() -> list[HookTable]:
    """The live tables of the hooks that run in every module's forward or backward."""
    kinds = ("forward_pre", "forward", "backward_pre", "backward")
    return [getattr(nn.modules.module, f"_global_{kind}_hooks") for kind in kinds]


def gradient_hook_tables(tensor: torch.Tensor) -> list[HookTable]:
    """The live tables of the hooks that see a tensor's gradient."""
    return [table for table in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks) if table]


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks)


def run_hook_last(handle: RemovableHandle) -> None:
    """Move a hook behind all the others in its table, if it is still there."""
    table = handle.hooks_dict_ref()
    if table is not None and handle.id in table:
        table.move_to_end(handle.id)


def run_hook_first(handle: RemovableHandle) -> None:
    """Move a hook ahead of all the others in its table."""
    handle.hooks_dict_ref().move_to_end(handle.id, last=False)


def step_without_hooks(optimizer: torch.optim.Optimizer) -> None:
    """Run the step() of the optimizer's class, with none of its hooks and without telling its scheduler."""
    step = type(optimizer).step
    while getattr(step, "hooked", False):
        step = step.__wrapped__
    step(optimizer)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's live table of parameters. It also accepts None, or a plain tensor as a stand-in."""
    return module._parameters


def member_tables(module: nn.Module) -> tuple[dict[str, Any], ...]:
    """The module's live tables of parameters, of buffers and of child modules."""
    return module._parameters, module._buffers, module._modules


def write_count(tensor: torch.Tensor) -> int:
    """How often the tensor has been written to in place. A write through `.data` is not counted."""
    return 0 if tensor.is_inference() else int(tensor._version)


def negated_view(tensor: torch.Tensor) -> torch.Tensor:
    return torch._neg_view(tensor)


def around_call(module: nn.Module, wrapper: Callable[..., Any]) -> Wrapping:
    """Route a module's calls through `wrapper(call, *args, **kwargs)`, outside its hooks and its forward."""
    # nn.Module.__call__ runs this attribute, if it is set, in place of its usual code.
    return Wrapping(module, "_compiled_call_impl", wrapper, module._compiled_call_impl or module._call_impl)


def is_in_backward() -> bool:
    """Whether a backward pass is under way on this thread, as when a checkpoint computes its layer again."""
    return bool(torch._C._current_graph_task_id() != -1)


def after_backward(action: Callable[[], None]) -> None:
    """Run `action` when the backward pass that is under way has finished. If that pass fails, it is not run."""
    torch.autograd.Variable._execution_engine.queue_callback(action)


def ignore_in_ddp(model: nn.Module, names: list[str]) -> Patch:
    """Make a DDP wrapper that is built later leave these weights alone."""
    attribute = "_ddp_params_and_buffers_to_ignore"
    return Patch(model, attribute, [*getattr(model, attribute, ()), *names], ignore_in_ddp)


def as_plain_tensors() -> AbstractContextManager[None]:
    """A context in which torch's functions ignore the overrides of tensor subclasses."""
    return torch._C.DisableTorchFunctionSubclass()
