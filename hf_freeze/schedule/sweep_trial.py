"""Watching one micro-batch go through the model as usual, to see whether the others may go in sweeps."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch

from ..models.autograd_graph import graph_behind, is_leaf_node
from ..models.tree import tensors_in
from .calls import ROUTER_LOGITS_FLAG, DecoderCall, Reads, asks_for
from .layer_chain import LayerChain, UnsafeCall
from .observing import MORE_LEAVES_A_LAYER, ObservedPass
from .router_logits import Router, RouterSearch

_READS_INSIDE = "the loss reads a result from inside the layers"


class SweepTrial(ObservedPass):
    """One real call of the decoder, and the loss that is computed from it. `impurity` has the verdict."""

    def __init__(self, chain: LayerChain, call: DecoderCall, reads: Reads) -> None:
        super().__init__(chain)
        self.call = call
        self.routers: list[Router | None] = []  # for each of the decoder's router logits
        self.routers_with_gradient: set[Router] = set()  # a reentrant checkpoint gives them none
        self._is_own_loss = reads is Reads.ANYTHING
        self._other_outputs: list[object] = []  # of the layers
        self._results: list[torch.Tensor] = []  # of the decoder, until the loss has been checked
        self._has_gradient_arrived = False

    def run(self, run_decoder: Callable[[], Any]) -> Any:
        """Call the decoder under observation, and return its result."""
        search = RouterSearch() if asks_for(ROUTER_LOGITS_FLAG, self.call.inputs, self._chain.decoder) else None
        attributes_before = self._tensor_attributes()
        with self.watching(), search.watching(self._chain.layers) if search else nullcontext():
            result = run_decoder()
        try:
            self._check_result(result, search)
        except UnsafeCall as error:
            self.impurity = self.impurity or str(error)
        if self._is_own_loss and list(map(id, attributes_before)) != list(map(id, self._tensor_attributes())):
            self.impurity = "a loss of your own may read what the layers keep of a batch"
        self._other_outputs = []

        self._results = [tensor for tensor in tensors_in(result) if tensor.grad_fn is not None]
        for tensor in self._results:
            tensor.register_hook(self._note_gradient)
        return result

    def check_loss(self, loss: object) -> None:
        """See that the loss depends on the layers only through the decoder's result, and has not run backward."""
        results, self._results = self._results, []
        if self._has_gradient_arrived:
            self.impurity = "the loss takes gradients itself"
        inside = set(graph_behind(results))
        behind_loss = graph_behind(list(tensors_in(loss)), stopping_at=results)
        # Weights are in both if the head is tied, or the loss has a penalty on them.
        if not all(map(is_leaf_node, inside.intersection(behind_loss))):
            self.impurity = _READS_INSIDE

    def _check_output(self, hidden: torch.Tensor, others: list[object]) -> None:
        self._other_outputs += others

    def _check_result(self, result: Any, search: RouterSearch | None) -> None:
        """Find the routers. Raise UnsafeCall if a layer has returned anything but its hidden state and their logits."""
        router_logits: list[Any] = []
        if search:
            if not isinstance(result, Mapping):
                raise UnsafeCall("the decoder returns its router logits in a tuple")
            router_logits = result.get("router_logits") or []
            self.routers = search.routers_of(router_logits)
        for router, logits in zip(self.routers, router_logits, strict=True):
            if router and logits.requires_grad:
                self.routers_with_gradient.add(router)
        if not set(map(id, self._other_outputs)) <= set(map(id, router_logits)):
            raise UnsafeCall(MORE_LEAVES_A_LAYER)

    def _tensor_attributes(self) -> list[torch.Tensor]:
        """The tensors that the modules hold as plain attributes."""
        attributes = [value for module in self._chain.modules() for value in vars(module).values()]
        return [value for value in attributes if isinstance(value, torch.Tensor)]

    def _note_gradient(self, _gradient: torch.Tensor) -> None:
        self._has_gradient_arrived = True
