"""A micro-batch's way through streamed layers under gradient accumulation.

When Trainer calls the model for a micro-batch, it and the step's later ones go forward through all the layers in one
`Sweep`. In each one's own call the layers are then skipped, and the decoder goes on from the sweep's result, so that
the head and the loss are Trainer's own. Its backward ends at that result. After the last, the sweep goes backward.

Two things come first, in each context (see `runner.py`). One micro-batch goes the usual way as a `SweepTrial`. The next
sweep then takes that batch along, and has to give the same result for it.

Each micro-batch draws its random numbers from a seed of its own, whichever way it goes. So dropout does not depend on
how a step is divided, and a resumed run repeats the original.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from ..findings import FreezeError, must_stop_the_run
from ..models.torch_internals import write_count
from ..storage import host_memory
from ..storage.held_weights import HeldWeights
from ..storage.parking import Parking, bytes_to_park
from ..text import cause, size
from .batch_queue import BatchQueue, QueuedBatch
from .calls import MADE_ON_THE_FLY, DecoderCall, Inputs, parse_call
from .closeness import is_close
from .layer_chain import LayerChain, UnsafeCall
from .layer_state import LayerStates
from .random_state import seeded
from .router_logits import Router
from .run_ahead import Forward
from .runner import LossCall, PrefixRunner, labels_of
from .sweep import Sweep, SweptBatch
from .sweep_sizes import batches_in_first_sweep
from .sweep_trial import SweepTrial

_CHANGED_IN_MID_STEP = (
    "A layer's weights, settings or adapters were changed between two micro-batches of one optimizer step, or in a "
    "loss. With stream_weights the micro-batches have not gone backward yet, so their gradients would be wrong. Make "
    "the change between optimizer steps, or set gradient_accumulation_steps=1."
)


@dataclass
class _Proof:
    """What a trial has shown of one context."""

    context: str
    routers: list[Router | None]
    routers_with_gradient: set[Router]
    hidden_bytes_per_token: float
    control: "_Control | None"  # until a sweep has repeated it


@dataclass
class _Control:
    """The trial's batch, and the layers' output for it."""

    call: DecoderCall
    seed: int
    output: torch.Tensor


@dataclass
class _OpenSweep:
    """A sweep that has gone forward, and not yet backward."""

    sweep: Sweep
    forward: Forward  # the decoder's
    stamp: object  # of the layers, as they were after it went forward
    waiting: list[SweptBatch]  # for Trainer to call the model with them
    # The batch that the model has just been given, with the leaves at which its backward ends.
    served: "tuple[SweptBatch, torch.Tensor, dict[Router, torch.Tensor]] | None" = field(default=None)


class Sweeper:
    """Serves one decoder's first call for each micro-batch from sweeps, wherever that is known to be right.

    It takes either the calls that build a graph or those that do not, such as a reference model's.
    """

    def __init__(
        self, chain: LayerChain, held: HeldWeights, runner: PrefixRunner | None, builds_graph: bool, seed: int | None
    ) -> None:
        """`runner` may supply the prefix. With no `seed`, the run does not accumulate, and only the trial is made."""
        self.chain, self.held, self.runner, self.builds_graph = chain, held, runner, builds_graph
        self.why_off: str | None = None  # why each micro-batch goes the usual way for the rest of the run
        self.why_divided: str | None = None  # why a step has taken more than one sweep
        self.tokens_per_batch = 0  # in the last one
        self._seed, self._step = seed, 0
        self._accumulates = seed is not None
        self._states = LayerStates(chain)
        self._parking = Parking(held.device)
        self._host_room: float | None = None
        self._last_position: int | None = None  # of the last micro-batch that the decoder was called for
        self._trial: SweepTrial | None = None  # until its loss is known
        self._stamp_in_trial: object = None  # just after its layers ran
        self._proof: _Proof | None = None
        self._open: _OpenSweep | None = None

    @property
    def may_sweep(self) -> bool:
        """Whether the next micro-batch may be served from a sweep."""
        return self._accumulates and self.why_off is None

    def close(self) -> None:
        self._open = None
        self._parking.close()

    # Trainer's order of events

    def begin_step(self, step: int) -> None:
        """Call it before an optimizer step's first micro-batch."""
        self._finish_sweep()  # there is one only if a callback has ended an epoch in mid-step
        self._step, self._last_position = step, None
        if self._accumulates and self._proof and self._proof.control:
            self._proof = None  # the weights have moved since, so no sweep can repeat it

    def run_decoder(self, loss_call: LossCall, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Wraps the decoder's forward: take the layers' output from a sweep, or else run them as usual."""
        plain = partial(forward, *args, **kwargs)
        usual = partial(self.runner.run_decoder, loss_call, forward, *args, **kwargs) if self.runner else plain
        call = self._guarded(partial(self._parse, self.chain.inputs_of(args, kwargs), loss_call))
        if call is None:
            return usual()
        assert loss_call.queue and loss_call.queue.current
        self.tokens_per_batch = call.ids.numel()
        own_random_numbers = self._seeded_for(loss_call.queue.current)

        if self._proof is None or self._proof.context != call.context:
            self._trial = SweepTrial(self.chain, call, loss_call.reads)
            with own_random_numbers:
                result = self._trial.run(usual)
            self._stamp_in_trial = self._guarded(self._stamp)
            return result
        if self._open is None:
            self._open = self._guarded(partial(self._sweep_forward, call, loss_call, forward))
        with own_random_numbers:
            return self._from_sweep(plain) if self._open and self._open.waiting else usual()

    def after_loss(self, loss: object) -> None:
        """Conclude the trial, if this micro-batch was one."""
        trial, self._trial = self._trial, None
        if trial:
            self._proof = self._guarded(partial(self._conclude, trial, loss))

    def after_backward(self, is_end_of_step: bool) -> None:
        """Park the micro-batch's gradients. If it was its sweep's last, send the sweep backward."""
        if self._open is None:
            return
        self._park_gradients(self._open)
        if self.builds_graph and self._open.stamp != self._stamp():
            raise FreezeError(_CHANGED_IN_MID_STEP)  # backward would compute the layers again in another way
        if is_end_of_step or not self._open.waiting:
            self._finish_sweep()

    # Understanding the call

    def _guarded(self, job: Callable[[], Any]) -> Any:
        """Run a job that changes no gradient. If it fails, turn sweeps off and return None."""
        if self.why_off:
            return None
        try:
            return job()
        except Exception as error:
            if must_stop_the_run(error):
                raise
            self.why_off = str(error) if isinstance(error, UnsafeCall) else f"our own code failed ({cause(error)})"
        if self._open:
            self._open.waiting.clear()
        return None

    def _parse(self, inputs: Inputs, loss_call: LossCall) -> DecoderCall | None:
        """Describe a call of the decoder. Raises UnsafeCall if it shows that sweeps cannot serve this run."""
        queued = loss_call.queue.current if loss_call.queue else None
        if torch.is_grad_enabled() != self.builds_graph:
            raise UnsafeCall("the reference model builds a graph")
        if queued is None:
            raise UnsafeCall("the batches do not come from Trainer's own loop")
        is_repeated, self._last_position = queued.position == self._last_position, queued.position
        if is_repeated:
            raise UnsafeCall("the loss calls the model more than once")
        if self._open and self._open.stamp != self._stamp():
            if any(batch.has_gradient for batch in self._open.sweep.batches):
                raise FreezeError(_CHANGED_IN_MID_STEP)
            raise UnsafeCall("the layers change within an optimizer step")

        call = self._describe(inputs, loss_call)
        if not call.is_made_from(queued.batch):
            raise UnsafeCall(MADE_ON_THE_FLY)
        if self._open and call.key != self._open.waiting[0].call.key:
            raise UnsafeCall("the model is called in another way for each micro-batch")
        return call

    def _describe(self, inputs: Inputs, loss_call: LossCall) -> DecoderCall:
        state = self._states.current()
        return parse_call(inputs, self.chain.decoder, state, loss_call.reads, gives_router_logits=True)

    def _stamp(self) -> object:
        """A value that changes with the layers' settings, and when a trainable weight is written to."""
        state = self._states.current()
        writes = [write_count(tensor) for tensor in state.tensors if tensor.requires_grad and self.builds_graph]
        return state.description, state.adapters, writes

    def _seed_of(self, position: int) -> int:
        return abs(hash((self._seed or 0, self._step, position, self.builds_graph)))

    def _seeded_for(self, queued: QueuedBatch) -> AbstractContextManager[None]:
        if not self._accumulates:
            return nullcontext()
        return seeded(self._seed_of(queued.position), self.held.device)

    def _conclude(self, trial: SweepTrial, loss: object) -> _Proof:
        """What the trial has proved. Raises UnsafeCall if it has shown an obstacle."""
        trial.check_loss(loss)
        if trial.impurity or trial.output is None:
            raise UnsafeCall(trial.impurity)
        if self.builds_graph and self._stamp_in_trial != self._stamp():
            raise UnsafeCall("the loss changes the layers' settings, such as their mode, around its call of the model")
        assert self._last_position is not None
        call = trial.call
        control = _Control(call, self._seed_of(self._last_position), trial.output.cpu())
        bytes_per_token = trial.output.nbytes / call.ids.numel()
        return _Proof(call.context, trial.routers, trial.routers_with_gradient, bytes_per_token, control)

    # Forward

    def _sweep_forward(self, call: DecoderCall, loss_call: LossCall, forward: Forward) -> _OpenSweep | None:
        """Send the current micro-batch and some later ones forward. None if there would be nothing to gain."""
        proof, queue = self._proof, loss_call.queue
        assert proof is not None and queue is not None
        members = self._choose_members(call, queue, proof)
        if not members:
            return None
        control = proof.control
        runner = None if control else self._runner_for(call, loss_call, members)
        start = len(runner.prefix.layers) if runner else 0

        sweep = Sweep(self.chain, self.held, self._parking, [router for router in proof.routers if router], start)
        # The control goes first. If the layers share a batch's state out of our sight, the others overwrite it.
        repeated = sweep.add(forward, control.call, control.seed) if control else None
        waiting = []
        for queued, member_call in members.items():
            embed = forward
            if runner:
                embed = partial(runner.run_decoder, replace(loss_call, labels=labels_of(queued.batch)), forward)
            with queue.advanced_to(queued):
                waiting.append(sweep.add(embed, member_call, self._seed_of(queued.position)))
        sweep.run_forward()
        if control and repeated:
            if not is_close(control.output, self._parking.fetch(repeated.inputs[sweep.depth])):
                raise UnsafeCall("the layers give another result when they are run apart from the model")
            proof.control = None

        # Running may have changed a layer's settings, as when it makes a table of positions longer.
        proof.context = self._describe(call.inputs, loss_call).context
        for batch in waiting:
            batch.call = replace(batch.call, context=proof.context)
        return _OpenSweep(sweep, forward, self._stamp(), waiting)

    def _runner_for(
        self, call: DecoderCall, loss_call: LossCall, members: dict[QueuedBatch, DecoderCall]
    ) -> PrefixRunner | None:
        """The runner, if taking the prefix from it needs fewer copies than sweeping that too."""
        tokens = sum(member_call.ids.numel() for member_call in members.values())
        saves_copies = self.runner is not None and self.runner.saves_copies(call.inputs, loss_call.reads, tokens)
        return self.runner if saves_copies else None

    def _choose_members(self, call: DecoderCall, queue: BatchQueue, proof: _Proof) -> dict[QueuedBatch, DecoderCall]:
        """The micro-batches of the next sweep, each with its call, having made room for them. There may be none."""
        assert queue.current is not None
        calls = {}
        for queued in (queue.current, *queue.waiting):
            foreseen = call.with_tokens_of(queued.batch)
            if foreseen is None:
                break
            calls[queued] = foreseen
        controls = [proof.control.call] if proof.control else []
        if not self._accumulates or len(controls) + len(calls) < 2:
            return {}

        crossed_layers = self._count_crossed_layers()
        sizes = []
        for member_call in (*controls, *calls.values()):
            sizes.append(bytes_to_park(proof.hidden_bytes_per_token * member_call.ids.numel(), crossed_layers))
        if self._host_room is None:  # once, since the buffer stays and then counts as used
            self._host_room = host_memory.PINNABLE_SHARE * host_memory.room()
        count = batches_in_first_sweep(sizes, self._host_room)
        if count < len(sizes) and not controls:
            self.why_divided = (
                f"their inputs take {size(sum(sizes))}, and the host has {size(self._host_room)} for them"
            )
        if count < 2:
            if controls:
                raise UnsafeCall(f"the host has no room for two micro-batches' inputs ({size(sum(sizes[:2]))})")
            return {}
        self._parking.reset(sum(sizes[:count]))
        return dict(list(calls.items())[: count - len(controls)])

    def _count_crossed_layers(self) -> int:
        """How many layers' inputs have to wait for backward."""
        if not self.builds_graph:
            return 0
        return len(self.chain.layers) - self.chain.first_crossed()

    def _from_sweep(self, run_decoder: Forward) -> Any:
        """Run the decoder with the sweep's results for the next micro-batch in place of the layers."""
        assert self._open and self._proof
        depth, batch = self._open.sweep.depth, self._open.waiting.pop(0)
        output, router_logits = self._parking.fetch((batch.inputs[depth], batch.router_logits))
        output.requires_grad_(self.builds_graph)
        for router in self._proof.routers_with_gradient:
            router_logits[router].requires_grad_()
        self._open.served = batch, output, router_logits

        with self.chain.without_checkpointing(), self.chain.skipped(output, then=batch.random_states[depth].restore):
            result = run_decoder()
        if self._proof.routers:
            result["router_logits"] = tuple(router_logits.get(router) for router in self._proof.routers)
        return result

    # Backward

    def _park_gradients(self, open_sweep: _OpenSweep) -> None:
        if open_sweep.served is None:
            return
        (batch, output, router_logits), open_sweep.served = open_sweep.served, None
        if output.grad is not None:
            batch.gradient = self._parking.park(output.grad, reusing=batch.inputs[open_sweep.sweep.depth])
        for router, logits in router_logits.items():
            if logits.grad is not None:
                batch.router_gradients[router] = self._parking.park(logits.grad, reusing=batch.router_logits[router])

    def _finish_sweep(self) -> None:
        finished, self._open = self._open, None
        if finished:
            finished.sweep.run_backward(finished.forward)
