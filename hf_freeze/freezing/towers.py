"""Keep ranks in step when only some of them have an input for a tower, such as an image for a vision encoder.

An engine that shards weights gathers each module as it is called, so all ranks must call the same modules in the same
order. The ranks therefore compare their positions before each feeder and before the decoder. A rank that would skip a
frozen feeder runs it too, on another rank's input, and drops the result.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from ..engines import ranks
from ..findings import FreezeError
from ..models.torch_internals import around_call
from ..models.tree import ancestor_paths, is_within, modules_by_path, pretrained_models, trains, unwrapped
from .stack import Stack

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]  # the args and kwargs of a call


@contextmanager
def towers_in_step(model: nn.Module, stack: Stack, device: torch.device) -> Iterator[None]:
    """Within this block, make all ranks call the same feeders. Does nothing for a model without a tower."""
    paths = _paths_to_synchronize(model, stack)
    modules = [_module_with_wrappers(model, path) for path in paths]
    synchronizer = _CallSynchronizer(paths, modules, device)
    with ExitStack() as undo:
        for index, module in enumerate(modules):
            undo.enter_context(around_call(module, partial(synchronizer.call_in_step, index)))
        yield


def _paths_to_synchronize(model: nn.Module, stack: Stack) -> list[str]:
    """Return the paths of the feeder modules and then of the decoder; none if the model has no tower to skip."""
    modules = modules_by_path(model)
    feeders = [path for path in stack.feeders if path in modules]
    # A tower is a feeder that is, or holds, a transformers model of its own.
    towers = [path for path in feeders if pretrained_models(modules[path])]
    config = getattr(modules[stack.model_path], "config", None)
    if not towers or getattr(config, "is_encoder_decoder", False):
        return []
    return [*feeders, _decoder_path(stack, towers)]


def _decoder_path(stack: Stack, towers: list[str]) -> str:
    """Return the outermost module around the layers that holds no tower, or else the first layer."""
    for path in ancestor_paths(stack.path):
        if not any(is_within(tower, path) for tower in towers):
            return path
    return stack.layers[0][0]


def _module_with_wrappers(model: nn.Module, path: str) -> nn.Module:
    """Return the module at `path`, or the outermost wrapper around it, since a wrapper may gather its weights."""
    module = model
    for name in path.split("."):
        module = getattr(unwrapped(module), name)
    return module


class _CallSynchronizer:
    """Holds back a call of one of these modules until every rank is about to call the same one."""

    def __init__(self, paths: list[str], modules: list[nn.Module], device: torch.device) -> None:
        self.paths = paths
        self.modules = modules
        self.device = device
        self.is_in_call = False  # one of the modules is running, so calls inside it do not wait for other ranks

    def call_in_step(self, index: int, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Make the call of `modules[index]`, after any that other ranks make first."""
        if self.is_in_call:
            return call(*args, **kwargs)  # a nested call, or our own repeat of another rank's
        self.is_in_call = True
        try:
            self._wait_for_turn(index, (args, kwargs))
            return call(*args, **kwargs)
        finally:
            self.is_in_call = False

    def _wait_for_turn(self, index: int, arguments: _Arguments) -> None:
        """Join other ranks in their calls of earlier modules, until no rank is at a module before `index`."""
        while True:
            index_by_rank = ranks.gather(index)
            if len(set(index_by_rank)) == 1:
                return
            earliest = min(index_by_rank)
            if trains(self.modules[earliest]) and torch.is_grad_enabled():
                raise FreezeError(
                    f"Only some ranks have an input for {self.paths[earliest]} in this batch, and it trains, so the "
                    "engine would hang. Freeze it, or give every batch an input for it, such as a blank image."
                )
            # All ranks take part in this exchange, even those that have an input of their own.
            shared_arguments = _broadcast(arguments, sender=index_by_rank.index(earliest))
            if index == earliest:
                return
            self._call_and_discard(self.modules[earliest], shared_arguments)

    def _call_and_discard(self, module: nn.Module, arguments: _Arguments) -> None:
        """Call the module only so that its weights are gathered, without using up this rank's random numbers."""
        args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(self.device), arguments)
        cuda_devices = [self.device] if self.device.type == "cuda" else []
        with torch.random.fork_rng(devices=cuda_devices):
            module(*args, **kwargs)


def _broadcast(arguments: _Arguments, sender: int) -> _Arguments:
    """Return the arguments of rank `sender` on every rank, with their tensors on the CPU."""
    sent: Any = None
    if ranks.rank() == sender:
        sent = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), arguments)
    return ranks.gather(sent)[sender]
