"""Which batches go in the next sweep, and from which layer to which. The cache and earlier sweeps supply inputs."""

from dataclasses import replace
from typing import NamedTuple

import torch

from ..data.token_inputs import BOUNDARY_INPUTS, TOKEN_INPUTS
from ..storage import host_memory
from ..storage.held_weights import HeldWeights
from ..storage.waiting_tensors import Space, Waiting, WaitingRoom
from ..text import size
from . import sweep_sizes
from .batch_queue import QueuedBatch
from .cached_prefix import CachedPrefix
from .calls import DecoderCall
from .control import ControlPass
from .layer_chain import LayerChain, UnsafeCall
from .prefix import labels_of
from .sweep import SweptBatch
from .turn import Turn

Candidate = tuple[QueuedBatch, DecoderCall]


class Member(NamedTuple):
    queued: QueuedBatch
    batch: SweptBatch
    is_whole: bool


class MemberChoice:
    """Chooses the members of one model's sweeps, and makes room for them on the host."""

    def __init__(
        self, chain: LayerChain, prefix_depth: int, held: HeldWeights, room: WaitingRoom, cached: CachedPrefix | None
    ) -> None:
        self._chain, self._prefix_depth, self._held, self._room, self._cached = chain, prefix_depth, held, room, cached
        self.why_divided: str | None = None  # why a step has taken more than one sweep
        self._room_for_a_step: float | None = None

    def choose(self, turn: Turn, control: ControlPass) -> list[Member]:
        """The turn's batch, and those that can share its copies."""
        first = self._from_elsewhere(turn, turn.queued, turn.call) if not control.outputs else None
        if first and not turn.is_whole:  # nothing is left to compute
            return [Member(turn.queued, first, is_whole=False)]

        members = []
        of_this_step, space = self._of_this_step(turn, control)
        for queued, call in of_this_step:
            supplied = first if queued is turn.queued else self._from_elsewhere(turn, queued, call)
            members.append(self._member(turn, (queued, call), space, turn.is_whole, supplied))
        # Only an evaluation's later batches meet the same weights after the prefix.
        is_whole = turn.is_whole and turn.queue.is_for_evaluation
        passing = [member.batch for member in members if is_whole or not member.batch.layers.start]
        if len(members) > len(turn.queue.waiting) and passing and (is_whole or turn.is_prefix_pure):
            wanted = sweep_sizes.window_tokens(self._held.streamer) - sum(batch.call.ids.numel() for batch in passing)
            predicted, space = self._predicted(turn, control, is_whole, wanted)
            for queued, call in predicted:
                supplied = self._from_elsewhere(turn, queued, call) if is_whole else None
                members.append(self._member(turn, (queued, call), space, is_whole, supplied))
        return members

    def first_row_alone(self, turn: Turn, batch: SweptBatch) -> list[SweptBatch]:
        """If the cache will keep this batch's rows, its first by itself, to see that it does not depend on the rest."""
        inputs = batch.call.inputs
        if not self._caches(turn) or len(batch.call.ids) == 1 or any(name in inputs for name in BOUNDARY_INPUTS):
            return []
        first_row = {name: inputs[name][:1] for name in TOKEN_INPUTS if name in inputs}
        call = replace(batch.call, inputs=inputs | first_row)
        return [SweptBatch(call, batch.seed, range(self._prefix_depth), batch.space)]

    def _caches(self, turn: Turn) -> bool:
        return turn.is_prefix_pure and self._cached is not None and self._cached.is_on

    def _from_elsewhere(self, turn: Turn, queued: QueuedBatch, call: DecoderCall) -> SweptBatch | None:
        """The batch as it is after the prefix, if an earlier sweep or the cache has that."""
        if not turn.is_prefix_pure:
            return None
        if earlier := queued.result(turn.result_key(call, is_whole=False)):
            return earlier
        output = self._cached.output_for(call, labels_of(queued.batch), turn.reads) if self._cached else None
        if output is None:
            return None
        depth, inputs = self._prefix_depth, {self._prefix_depth: Waiting(output)}
        return SweptBatch(call, 0, range(depth, depth), Space(torch.empty(0)), inputs=inputs, is_from_cache=True)

    def _member(
        self, turn: Turn, candidate: Candidate, space: Space, is_whole: bool, supplied: SweptBatch | None
    ) -> Member:
        (queued, call), depth = candidate, self._prefix_depth
        layers = range(depth if supplied else 0, len(self._chain.layers) if is_whole else depth)
        batch = SweptBatch(call, turn.seed_for(queued), layers, space, keeps={depth} if self._caches(turn) else set())
        if supplied:
            batch.inputs[depth], batch.is_from_cache = supplied.inputs[depth], supplied.is_from_cache
            batch.inputs[depth].is_reusable = False  # another call may want it
        return Member(queued, batch, is_whole)

    def _bytes_of(self, turn: Turn, control: ControlPass, call: DecoderCall, kept_inputs: int) -> int:
        hidden_bytes = control.hidden_bytes_per_token * call.ids.numel()
        return sweep_sizes.waiting_bytes(hidden_bytes, kept_inputs + self._caches(turn))

    def _of_this_step(self, turn: Turn, control: ControlPass) -> tuple[list[Candidate], Space]:
        """As many of the step's batches as the host has room for, and that room."""
        real = [(turn.queued, turn.call), *turn.queue.calls_after(turn.call, only_real=True)]
        crossed = len(self._chain.layers) - self._chain.first_crossed() if turn.goes_back else 0
        sizes = [self._bytes_of(turn, control, call, crossed) for _, call in real]
        if self._room_for_a_step is None:  # once, since the buffer stays and then counts as used
            free = host_memory.room() - self._held.streamer.host_bytes_to_come
            self._room_for_a_step = host_memory.room_to_pin(free, reserved=0)
        count = sweep_sizes.batches_in_first_sweep(sizes, self._room_for_a_step)
        if not count:
            raise UnsafeCall(f"the host has no room for a micro-batch's inputs ({size(sizes[0])})")
        if count < len(sizes):
            self.why_divided = (
                f"their inputs take {size(sum(sizes))}, and the host has {size(self._room_for_a_step)} for them"
            )
        return real[:count], self._room.space(("step", turn.goes_back), sum(sizes[:count]))

    def _predicted(
        self, turn: Turn, control: ControlPass, is_whole: bool, tokens: int
    ) -> tuple[list[Candidate], Space]:
        """Later steps' batches that have no result yet, with about so many tokens, and room for them."""
        chosen, n_bytes, room = [], 0, sweep_sizes.SHARE_FOR_PREDICTED * host_memory.room()
        later = turn.queue.calls_after(turn.call, only_real=False)
        while tokens > 0 and n_bytes < room and (candidate := next(later, None)):
            queued, call = candidate
            is_cached = not is_whole and self._cached and self._cached.has(call, labels_of(queued.batch), turn.reads)
            if not (is_cached or queued in turn.queue.waiting or turn.result_key(call, is_whole) in queued.results):
                chosen.append(candidate)
                tokens -= call.ids.numel()
                n_bytes += self._bytes_of(turn, control, call, kept_inputs=0)
        return chosen, self._room.space("predicted", n_bytes)
