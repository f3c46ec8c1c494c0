"""One call of the decoder that a sweep may serve, and the names under which its results are kept."""

from collections.abc import Hashable
from dataclasses import dataclass

import torch

from .batch_queue import BatchQueue, QueuedBatch
from .calls import DecoderCall, Reads
from .layer_chain import Forward


@dataclass
class Turn:
    """A call for the queue's current batch."""

    forward: Forward  # the decoder's
    queue: BatchQueue
    queued: QueuedBatch
    reads: Reads
    call: DecoderCall
    settings: Hashable  # of all the layers, where the call's context has those of the prefix
    trainable: Hashable  # which of their weights need a gradient
    supplier: Hashable  # tells a reference model's results from the policy's, and those from before a possible edit
    step_seed: Hashable
    is_whole: bool = False  # it goes through all the layers, and not only the prefix
    is_prefix_pure: bool = False  # so the prefix's output may come from another time

    @property
    def goes_back(self) -> bool:
        return self.is_whole and torch.is_grad_enabled()

    @property
    def control_key(self) -> Hashable:
        """The same for all calls that one control pass stands for."""
        return self.call.context, (self.settings, self.goes_back and self.trainable) if self.is_whole else None

    def result_key(self, call: DecoderCall, is_whole: bool) -> Hashable:
        """The name of the result for a batch's call that is like this one. That of the prefix serves any call."""
        return self.supplier, call.key, (self.settings, self.goes_back, self.queued.decoder_calls) if is_whole else None

    def seed_for(self, queued: QueuedBatch) -> int:
        return abs(hash((self.step_seed or 0, queued.position, self.queued.decoder_calls)))
