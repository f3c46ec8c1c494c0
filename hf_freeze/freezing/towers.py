"""Keeping ranks in step when only some of them have an image.

An engine that shards weights gathers each module as it is called, so all ranks must call the same modules in the same
order. The ranks therefore meet before each feeder and before the decoder. One that would pass a frozen feeder by
runs it too, on another rank's input, and drops the result.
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
from ..models.tree import is_within, lineage, modules_by_path, pretrained_models, trains, unwrapped
from .stack import Stack


@contextmanager
def towers_in_step(model: nn.Module, stack: Stack, device: torch.device) -> Iterator[None]:
    modules = modules_by_path(model)
    feeders = [path for path in stack.feeders if path in modules]
    config = getattr(modules[stack.model_path], "config", None)
    towers = [path for path in feeders if pretrained_models(modules[path])]
    with ExitStack() as undo:
        if towers and not getattr(config, "is_encoder_decoder", False):
            ways_in = [*lineage(stack.path), stack.layers[0][0]]
            decoder = next(path for path in ways_in if not any(is_within(tower, path) for tower in towers))
            meeting = _Meeting([*feeders, decoder], device)
            for index, module in enumerate(_outermost(model, path) for path in meeting.paths):
                meeting.modules.append(module)
                undo.enter_context(around_call(module, partial(meeting.before, index)))
        yield


def _outermost(model: nn.Module, path: str) -> nn.Module:
    """With any wrapper that gathers its weights."""
    for name in path.split("."):
        model = getattr(unwrapped(model), name)
    return model


class _Meeting:
    def __init__(self, paths: list[str], device: torch.device) -> None:
        self.paths, self.device, self.is_inside = paths, device, False
        self.modules: list[nn.Module] = []

    def before(self, index: int, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.is_inside:
            return call(*args, **kwargs)
        self.is_inside = True
        try:
            while len(set(places := ranks.gather(index))) > 1:
                first = min(places)
                if trains(self.modules[first]) and torch.is_grad_enabled():
                    raise FreezeError(
                        f"Only some ranks have an input for {self.paths[first]} in this batch, and it trains, so the "
                        "engine would hang. Freeze it, or give every batch an input for it, such as a blank image."
                    )
                mine = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), (args, kwargs))
                theirs = ranks.gather(mine if ranks.rank() == places.index(first) else None)[places.index(first)]
                if index == first:
                    break
                their_args, their_kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(self.device), theirs)
                with torch.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else []):
                    self.modules[first](*their_args, **their_kwargs)
            return call(*args, **kwargs)
        finally:
            self.is_inside = False
