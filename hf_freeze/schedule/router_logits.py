"""Where a decoder's router logits come from, so that they can be had from layers that run apart from it.

Each release of transformers collects them in another way. So we look at one real pass, and find each of the decoder's
router logits among the results of the modules in its layers.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.weak import WeakTensorKeyDictionary

from ..models.tree import tensors_in
from .layer_chain import UnsafeCall


class Router(NamedTuple):
    """A module that returns router logits."""

    layer: int
    module: nn.Module
    position: int  # among the tensors that it returns


class RouterSearch:
    """Notes which module made each tensor, for as long as the tensor lives."""

    def __init__(self) -> None:
        self._makers = WeakTensorKeyDictionary()

    @contextmanager
    def watching(self, layers: Sequence[nn.Module]) -> Iterator[None]:
        """A context for one real pass through the layers."""
        with ExitStack() as undo:
            for index, layer in enumerate(layers):
                for module in layer.modules():
                    undo.enter_context(module.register_forward_hook(partial(self._note_results, index)))
            yield

    def _note_results(self, layer: int, module: nn.Module, _args: object, output: object) -> None:
        for position, tensor in enumerate(tensors_in(output)):
            # The innermost module returns first.
            self._makers.setdefault(tensor, Router(layer, module, position))

    def routers_of(self, router_logits: Sequence[torch.Tensor | None]) -> list[Router | None]:
        """The maker of each of that pass's router logits. A dense layer may have None in their place."""
        routers = [None if logits is None else self._makers.get(logits) for logits in router_logits]
        found = [router for router in routers if router]
        if len(set(found)) != sum(logits is not None for logits in router_logits):
            raise UnsafeCall("we cannot tell which module makes each of the router logits")
        return routers


@contextmanager
def collecting(routers: Sequence[Router]) -> Iterator[dict[Router, torch.Tensor]]:
    """A context in which the dict that it yields receives these routers' logits."""
    collected: dict[Router, torch.Tensor] = {}

    def collect(router: Router, _module: nn.Module, _args: object, output: object) -> None:
        collected[router] = list(tensors_in(output))[router.position]

    with ExitStack() as undo:
        for router in routers:
            undo.enter_context(router.module.register_forward_hook(partial(collect, router)))
        yield collected
