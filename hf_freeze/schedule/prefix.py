"""The frozen layers before the first that trains, and all that their output depends on.

A call's *context* is that, besides the tokens: train or eval, autocast, active adapters, each module's settings, and
how often a weight has changed.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..storage.weight_sources import Sources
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

    def __init__(
        self, chain: LayerChain, impurity: str | None, sources: Sources, sharded: bool = False, for_cache: bool = False
    ) -> None:
        """All ranks call it. `impurity` is why its output may not be kept. `for_cache` reads all of its weights."""
        self.chain, self.impurity = chain, impurity
        self.watch = None if impurity else WeightWatch(chain.tensors(), sources, sharded, for_cache)
        self.depth = len(chain.layers)
        self._states = LayerStates(chain)
        self._weights = chain.weights()

    def describe(self, inputs: Inputs, reads: Reads, for_sweep: bool = False) -> DecoderCall:
        """Look at the weights, and parse a call of the decoder. Raises UnsafeCall if the layers must simply run."""
        self.chain.check_structure()
        state = self._states.current()
        if self.watch and not self.impurity:
            if torch.is_grad_enabled() and any(weight.requires_grad for weight in self._weights):
                self.impurity = "a weight in the prefix has been thawed"
            else:
                self.watch.look(state.tensors)
        return parse_call(inputs, self.chain.decoder, state, reads, self.watch.changes if self.watch else 0, for_sweep)
