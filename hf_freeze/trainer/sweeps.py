"""Sweeps under Trainer: whether the run may have them, DDP's all-reduce after them, and the notes on their speed."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from ..engines import ranks
from ..findings import Finding, tell
from ..freezing.stack import Stack
from ..models.adapters import adapter_configs
from ..models.patching import around
from ..schedule.calls import Reads
from ..schedule.layer_chain import LayerChain
from ..schedule.obstacles import why_not_a_chain
from ..schedule.run_ahead import Forward
from ..schedule.runner import LossCall, PrefixRunner
from ..schedule.sweeper import Sweeper
from ..storage.held_weights import HeldWeights
from .managed import ManagedTrainer


class Sweeps:
    """A streamed run's sweepers: for the model's passes with a graph and without, and for a reference model's."""

    def __init__(
        self, trainer: ManagedTrainer, stack: Stack, reads: Reads, runner: PrefixRunner | None, undo: ExitStack
    ) -> None:
        self.trainer, self.held = trainer, trainer.held_weights
        self.is_wanted = False  # for the model that trains; the caller sets it if no cheaper schedule serves that
        self._has_told_of_division = False
        accumulates = trainer.args.gradient_accumulation_steps > 1
        seed = hash((trainer.args.seed, ranks.rank())) if accumulates else None

        chain = LayerChain(trainer.model, stack, stack.depth, undo)
        self._with_graph = Sweeper(chain, self.held, runner, builds_graph=True, seed=seed)
        self._without_graph = Sweeper(chain, self.held, runner, builds_graph=False, seed=seed)
        self._with_graph.why_off = self._without_graph.why_off = self._obstacle(stack, reads)
        self._of_reference = self._sweeper_for_reference(seed, undo)
        self._all = [sweeper for sweeper in (self._with_graph, self._without_graph, self._of_reference) if sweeper]
        for sweeper in self._all:
            undo.callback(sweeper.close)

    def _obstacle(self, stack: Stack, reads: Reads) -> str | None:
        """What rules sweeps out before any batch has been seen, or None."""
        trainer = self.trainer
        if not trainer.behaviour.has_known_training_step:
            return "a training_step of your own may read each micro-batch's gradients"
        if reads is Reads.ANYTHING and len(adapter_configs(trainer.model)) > 1:
            return "a loss of your own may switch adapters between micro-batches"
        return why_not_a_chain(trainer.model, stack) or trainer.engine.why_not_reduced_later(trainer.wrapped)

    def _sweeper_for_reference(self, seed: int | None, undo: ExitStack) -> Sweeper | None:
        """A sweeper for a reference model that shares streamed layers, if there is one."""
        shared = self.trainer.history.shared_with_reference
        if shared is None or not HeldWeights.of(shared.reference).is_streaming:
            return None
        reference, held = shared.reference, HeldWeights.of(shared.reference)
        undo.callback(held.cancel_loans)
        stack = shared.stack
        sweeper = Sweeper(LayerChain(reference, stack, stack.depth, undo), held, None, builds_graph=False, seed=seed)
        sweeper.why_off = why_not_a_chain(reference, stack)
        return sweeper

    def begin_step(self) -> None:
        for sweeper in self._all:
            sweeper.begin_step(self.trainer.state.global_step)

    @contextmanager
    def training_on_batch(self, is_end_of_step: bool) -> Iterator[None]:
        """A context for one training_step. A sweep that ends with this micro-batch goes backward on leaving."""
        with ExitStack() as last:
            if self.is_wanted and self._with_graph.may_sweep:
                last.enter_context(self.trainer.engine.reducing_afterwards(self.trainer.wrapped))
            yield
            for sweeper in self._all:
                sweeper.after_backward(is_end_of_step)

    def route_decoders(self, loss_call: LossCall, undo: ExitStack) -> None:
        """Send the decoders' calls through their sweepers until `undo` closes. Call `after_loss` then."""
        if self.is_wanted:
            undo.enter_context(around(self._with_graph.chain.decoder, "forward", partial(self._run_decoder, loss_call)))
        if sweeper := self._of_reference:
            undo.enter_context(around(sweeper.chain.decoder, "forward", partial(sweeper.run_decoder, loss_call)))

    def _run_decoder(self, loss_call: LossCall, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        sweeper = self._with_graph if torch.is_grad_enabled() else self._without_graph
        return sweeper.run_decoder(loss_call, forward, *args, **kwargs)

    def after_loss(self, loss: object) -> None:
        for sweeper in self._all:
            sweeper.after_loss(loss)

    def tell_of_obstacles(self) -> None:
        """Say, once each, why micro-batches pay for their own copies, or why a step takes several sweeps."""
        sweeper = self._with_graph
        if sweeper.why_off:
            self.held.explain_slow_streaming(sweeper.why_off)
        elif sweeper.why_divided and not self._has_told_of_division:
            self._has_told_of_division = True
            message = "A step's micro-batches go through the layers in groups, each with copies of its own"
            tell(Finding("stream", "note", f"{message}: {sweeper.why_divided}."))

    def advise_on_accumulation(self) -> None:
        """Say which gradient_accumulation_steps would hide the copies, where accumulation helps."""
        sweeper = self._with_graph if self.is_wanted else self._of_reference
        if sweeper and not sweeper.why_off and sweeper.tokens_per_batch:
            accumulated = self.trainer.args.gradient_accumulation_steps
            sweeper.held.advise_on_accumulation(sweeper.tokens_per_batch, accumulated)
