"""A layer that is computed again for backward need not compute its last matrix product: nothing reads the result."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import Node
from torch.utils._python_dispatch import TorchDispatchMode

from ..models.autograd_graph import graph_behind
from ..models.patching import around

# Their backward needs nothing of the values that they were given.
_BLIND_NODES = ("AddBackward0", "ToCopyBackward0", "ViewBackward0", "UnsafeViewBackward0")
_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)


class NeedlessProducts:
    """Learns from each layer's first graph which of its linear modules only add to the layer's result."""

    def __init__(self, is_on: bool) -> None:
        self._is_on = is_on
        self._of_layer: dict[nn.Module, list[nn.Module]] = {}

    @contextmanager
    def skipped_in(self, layer: nn.Module) -> Iterator[list[torch.Tensor]]:
        """A context for one call of the layer, whose results then have only their graph. Put them in the list."""
        results: list[torch.Tensor] = []
        outputs: dict[nn.Module, list[Node | None]] = defaultdict(list)

        def note(module: nn.Module, _args: object, output: torch.Tensor) -> None:
            outputs[module].append(output.grad_fn)

        is_new = self._is_on and layer not in self._of_layer
        with ExitStack() as undo:
            for module in layer.modules() if is_new else ():
                if type(module) is nn.Linear:
                    undo.enter_context(module.register_forward_hook(note))
            for module in self._of_layer.get(layer, ()):
                undo.enter_context(around(module, "forward", _without_product))
            yield results
        if is_new:
            graph = graph_behind([result.grad_fn for result in results])
            readers = [node for node in graph if node.name() not in _BLIND_NODES]
            read = graph_behind([given for node in readers for given, _ in node.next_functions])
            unread = set(graph).difference(read)
            self._of_layer[layer] = [module for module, nodes in outputs.items() if unread.issuperset(nodes)]


def _without_product(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _ZeroProducts():
        return forward(*args, **kwargs)


class _ZeroProducts(TorchDispatchMode):
    """Gives zeros for a matrix product. It lies below autograd, so the graph is the usual one."""

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        if func not in _PRODUCTS:
            return func(*args, **kwargs or {})
        left, right = args[-2:]
        return left.new_zeros(left.shape[0], right.shape[1])
