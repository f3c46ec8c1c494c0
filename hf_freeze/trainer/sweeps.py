"""Sweeps under Trainer: one sweeper for each streamed model, whether the run may use them, and the notes on that."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import nn

from ..engines import ranks
from ..findings import Finding, tell
from ..freezing.selection import Selection
from ..models.patching import around
from ..schedule.batch_queue import QueuedBatch
from ..schedule.cached_prefix import CachedPrefix
from ..schedule.layer_chain import LayerChain
from ..schedule.obstacles import why_not_a_chain
from ..schedule.prefix import LossCall, Prefix
from ..schedule.sweeper import Sweeper
from ..storage.held_weights import HeldWeights
from .admission import Refusal, refusal_of_model
from .managed import ManagedTrainer

# Advice on the speed waits for this batch, since the first warms the kernels up.
_FIRST_TIMED_BATCH = 2


def admit(trainer: ManagedTrainer, model: nn.Module, sweeper: Sweeper, is_training: bool) -> Refusal | None:
    """Return why the model's batches may not share their copies now, or None if they may."""
    if reason := why_not_a_chain(model, sweeper.chain.stack):
        return Refusal(reason, "")
    return trainer.refusal_to_reorder(is_training) or refusal_of_model(model, sweeper.chain, sweeper.states.current())


class Sweeps:
    """The sweepers of a streamed run: its model's, and that of a reference model which shares streamed layers."""

    def __init__(
        self, trainer: ManagedTrainer, selection: Selection, prefix: Prefix, cached: CachedPrefix | None
    ) -> None:
        self.trainer = trainer
        chain = LayerChain(trainer.model, selection.stack, selection.stack.depth)
        self._of_policy = Sweeper(chain, prefix, trainer.held_weights, cached)
        self._of_policy.why_no_backward = trainer.engine.why_not_reduced_later(trainer.wrapped)
        self._sweepers: dict[nn.Module, Sweeper] = {trainer.model: self._of_policy}
        shared = trainer.history.shared_with_reference
        if shared and (held := HeldWeights.of(shared.reference)).is_streaming:
            chain = LayerChain(shared.reference, shared.stack, shared.stack.depth)
            of_prefix = LayerChain(shared.reference, shared.stack, prefix.depth)
            of_reference = Prefix(of_prefix, prefix.impurity, held.sources)
            self._sweepers[shared.reference] = Sweeper(chain, of_reference, held, None)
        self._refusals: dict[tuple[Sweeper, bool], Refusal | None] = {}  # in training, and in evaluation
        self._has_told_of_division = False
        self._batches = 0
        self._between_batches = ExitStack()

    def close(self) -> None:
        self._between_batches.close()
        for sweeper in self._sweepers.values():
            sweeper.close()

    def call_before_unswept_graph(self, action: Callable[[], None]) -> None:
        """Have `action` called before each micro-batch that keeps its layers' inputs on the device."""
        self._of_policy.before_unswept_graph = action

    def pin_weights(self) -> None:
        """Pin what was chosen, unless that has been done."""
        streamer = self._of_policy.held.streamer
        if streamer.pinning.pin_chosen(streamer.link):
            for sweeper in self._sweepers.values():
                if sweeper.prefix.watch:
                    sweeper.prefix.watch.accept_moves()

    def end_epoch(self) -> None:
        """Send backward the sweep that is open if a callback has ended the epoch in mid-step."""
        self._of_policy.after_backward(math.inf)

    @contextmanager
    def computing(self) -> Iterator[None]:
        """A context for one batch. Outside it, code may edit weights that later batches have passed through already."""
        self._between_batches.close()
        self.pin_weights()  # only now, so that a fault in the first batch is told before this wait
        yield
        if watch := self._of_policy.prefix.watch:
            watch.notice_aliases(self._between_batches)

    def decide(self, is_training: bool) -> None:
        """See which models are admitted. Call it just before a step's or an evaluation's first batch."""
        watch = self._of_policy.prefix.watch
        for model, sweeper in self._sweepers.items():
            self._refusals[sweeper, is_training] = admit(self.trainer, model, sweeper, is_training)
            sweeper.possible_edits = watch.touches if watch else 0

    @contextmanager
    def training_on(self, queued: QueuedBatch) -> Iterator[None]:
        """A context for one training_step. A sweep that ends with this micro-batch goes backward on leaving."""
        args, policy = self.trainer.args, self._of_policy
        # Trainable layers on the host gain from a sweep even if it has one micro-batch.
        accumulates = args.gradient_accumulation_steps > 1 or bool(policy.held.streamer.trained)
        if queued.position == 0:
            self.decide(is_training=True)
            for sweeper in self._sweepers.values():
                sweeper.step_seed = (args.seed, ranks.rank(), self.trainer.state.global_step) if accumulates else None
        with ExitStack() as last:
            if self._refusals[policy, True] or policy.why_no_backward:
                policy.before_unswept_graph()
            elif accumulates:
                last.enter_context(self.trainer.engine.reducing_afterwards(self.trainer.wrapped))
            yield
            policy.after_backward(queued.position)
        self._batches += 1
        if self._batches == _FIRST_TIMED_BATCH:
            self._advise_on_accumulation()
        if self._batches >= _FIRST_TIMED_BATCH:
            self.tell_of_obstacles(is_training=True)

    def route_decoders(self, loss_call: LossCall, undo: ExitStack) -> bool:
        """Send the admitted models' calls through their sweepers until `undo` closes. Returns whether the policy is."""
        if loss_call.queue is None or loss_call.queue.current is None:  # a call of the user's own
            self._of_policy.before_unswept_graph()
            return False
        is_training = not loss_call.queue.is_for_evaluation
        for sweeper in self._sweepers.values():
            if not self._refusals[sweeper, is_training]:
                undo.enter_context(around(sweeper.chain.decoder, "forward", partial(sweeper.run_decoder, loss_call)))
        return not self._refusals[self._of_policy, is_training]

    def tell_of_obstacles(self, is_training: bool) -> None:
        """Say, once each, why batches pay for their own copies, or why a step takes several sweeps."""
        policy = self._of_policy
        reason, policy.why_slow = policy.why_slow, None
        has_nothing_to_share = is_training and policy.step_seed is None and not policy.prefix.depth
        refusal = self._refusals.get((policy, is_training))
        if refusal and not has_nothing_to_share:
            policy.held.streamer.cost.explain(*refusal)
        elif reason:
            policy.held.streamer.cost.explain(reason)
        if policy.members.why_divided and not self._has_told_of_division:
            self._has_told_of_division = True
            message = "A step's micro-batches go through the layers in groups, each with copies of its own"
            tell(Finding("stream", "note", f"{message}: {policy.members.why_divided}."))

    def _advise_on_accumulation(self) -> None:
        """Say which gradient_accumulation_steps would hide the copies, where accumulation helps."""
        policy = self._of_policy
        if policy.tokens_per_batch and policy.needs_accumulation and not policy.why_no_backward:
            accumulated = self.trainer.args.gradient_accumulation_steps
            policy.held.streamer.cost.advise_on_accumulation(policy.tokens_per_batch, accumulated)
