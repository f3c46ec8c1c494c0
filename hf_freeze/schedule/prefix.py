"""The frozen layers before the first that trains, and all that their output depends on.

A call's *context* is that, besides the tokens: train or eval, autocast, active adapters, each module's settings, and
how often a weight has changed.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..freezing.stack import Stack
from ..storage.held_weights import HeldWeights
from .batch_queue import BatchQueue
from .calls import DecoderCall, Inputs, Reads, parse_call
from .layer_chain import LayerChain
from .layer_state import LayerStates
from .weight_watch import WeightWatch

MOST_CONTEXTS = 8  # training and evaluation, each with adapters on and off, and as many again


def labels_of(batch: object) -> Any:
    """The batch's labels, or None."""
    return batch.get("labels") if isinstance(batch, Mapping) else None


@dataclass(frozen=True)
class LossCall:
    """One computation of the loss, in which the decoder may be called several times."""

    labels: Any
    reads: Reads
    queue: BatchQueue | None  # None outside Trainer's own loops


class Prefix:
    """A model's prefix during one run."""

    def __init__(self, chain: LayerChain, impurity: str | None, watch: WeightWatch | None) -> None:
        """`impurity` says why its output may not be kept for another time. Otherwise it needs a `watch`."""
        self.chain, self.impurity, self.watch = chain, impurity, watch
        self.depth = len(chain.layers)
        self._states = LayerStates(chain)
        self._weights = chain.weights()

    def describe(self, inputs: Inputs, reads: Reads, for_sweep: bool = False) -> DecoderCall:
        """Look at the weights, and parse a call of the decoder. Raises UnsafeCall if the layers must simply run."""
        state = self._states.current()
        if self.watch and not self.impurity:
            if torch.is_grad_enabled() and any(weight.requires_grad for weight in self._weights):
                self.impurity = "a weight in the prefix has been thawed"
            else:
                self.watch.look(state.tensors)
        return parse_call(inputs, self.chain.decoder, state, reads, self.watch.changes if self.watch else 0, for_sweep)


def prefix_of(
    model: nn.Module, stack: Stack, depth: int, impurity: str | None, is_sharded: bool = False, for_cache: bool = False
) -> Prefix:
    """Start watching a model's first `depth` layers. All ranks call it. `for_cache` reads all their weights."""
    chain = LayerChain(model, stack, depth)
    if impurity:
        return Prefix(chain, impurity, None)
    return Prefix(chain, None, WeightWatch(chain.tensors(), HeldWeights.of(model).sources, is_sharded, for_cache))
