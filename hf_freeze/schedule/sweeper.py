"""A batch's way through streamed layers, where all the code around them is known (see `trainer/admission.py`).

When the decoder is called for a batch that has no result yet, it and some later ones go forward in one `Sweep`. In each
one's own call those layers are then skipped, and the decoder goes on from the sweep's result, so that the head and the
loss are Trainer's own. A result is used only for the very tokens and context that it was computed for.

A batch goes *whole*, through all the layers, if that saves copies: in evaluation, and under accumulation. Its backward
then ends at the sweep's result, and after the last one's the sweep goes backward. Otherwise it goes through the prefix
alone. The predicted batches of later steps come along that far.

In each context a control pass comes first, and the first sweep has to give the same result.

A micro-batch that may go whole draws its random numbers from a seed of its own, whichever way it goes. So dropout does
not depend on how a step is divided, and a resumed run repeats the original.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from ..findings import FreezeError, must_stop_the_run
from ..storage.held_weights import HeldWeights
from ..storage.waiting_tensors import WaitingRoom
from ..text import cause
from .cached_prefix import CachedPrefix
from .calls import ROUTER_LOGITS_FLAG, Inputs, asks_for
from .closeness import is_close
from .control import ControlPass
from .layer_chain import Forward, LayerChain, UnsafeCall
from .layer_state import LayerStates
from .prefix import MOST_CONTEXTS, LossCall, Prefix
from .random_state import seeded
from .router_logits import Router
from .sweep import Sweep, SweptBatch
from .sweep_members import MemberChoice
from .turn import Turn

_CHANGED_IN_MID_STEP = (
    "A layer's settings or adapters were changed between two micro-batches of one optimizer step. With stream_weights "
    "they have not gone backward yet, so their gradients would be wrong. Make the change between optimizer steps, or "
    "set gradient_accumulation_steps=1."
)


@dataclass
class _OpenSweep:
    """A sweep that has gone forward, and not yet backward."""

    sweep: Sweep
    settings: Hashable  # of the layers then
    last_position: int  # of its micro-batches
    # The batch that the model has just been given, with the leaves at which its backward ends.
    served: list[tuple[SweptBatch, torch.Tensor, dict[Router, torch.Tensor]]] = field(default_factory=list)


class Sweeper:
    """Serves one model's calls of its decoder from sweeps."""

    def __init__(self, chain: LayerChain, prefix: Prefix, held: HeldWeights, cached: CachedPrefix | None) -> None:
        """`chain` has all the layers."""
        self.chain, self.prefix, self.held, self.cached = chain, prefix, held, cached
        self.states = LayerStates(chain)
        # Whoever runs the steps sets these.
        self.step_seed: Hashable = None  # None unless the run accumulates
        self.possible_edits = 0  # of the prefix, before this step
        self.why_no_backward: str | None = None  # why gradients cannot wait for the end of a step
        self.before_unswept_graph: Callable[[], None] = lambda: None
        # And reads these.
        self.why_slow: str | None = None  # why a batch has paid for its own copies
        self.tokens_per_batch = 0  # in the last one
        self.needs_accumulation = False  # some streamed layer's copy can serve only one optimizer step

        self._device = held.streamer.link.device
        self._room = WaitingRoom(held.streamer.link, held.streamer.spare_room)
        self.members = MemberChoice(chain, prefix.depth, held, self._room, cached)
        self._controls: dict[Hashable, ControlPass] = {}  # of the latest contexts
        self._open: _OpenSweep | None = None

    def close(self) -> None:
        self._open = None
        self.held.streamer.cancel_loans()
        self._room.close()

    def run_decoder(self, loss_call: LossCall, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Wraps the decoder's forward: take the layers' output from a sweep, or else run them as usual."""
        turn, serve = None, None
        try:
            turn = self._begin_turn(forward, self.chain.inputs_of(args, kwargs), loss_call)
            control = self._choose_way(turn)
            batch = turn.queued.result(turn.result_key(turn.call, turn.is_whole)) or self._sweep_forward(turn, control)
            serve = partial(self._serve, turn, batch, control, loss_call)
        except Exception as error:  # no gradient has changed yet
            if must_stop_the_run(error):
                raise
            self.why_slow = _reason_for(error)

        is_seeded = turn is not None and turn.is_whole and self.chain.decoder.training
        with seeded(turn.seed_for(turn.queued), self._device) if turn and is_seeded else nullcontext():
            if serve:
                return serve(partial(forward, *args, **kwargs))
            if torch.is_grad_enabled():
                self.before_unswept_graph()
            if self.cached:
                return self.cached.run_decoder(loss_call, forward, *args, **kwargs)
            return forward(*args, **kwargs)

    # Choosing the way

    def _begin_turn(self, forward: Forward, inputs: Inputs, loss_call: LossCall) -> Turn:
        """Describe a call of the decoder. Raises UnsafeCall if no sweep can serve it."""
        queue, reads = loss_call.queue, loss_call.reads
        assert queue is not None and queue.current is not None
        queue.current.decoder_calls += 1
        call = self.prefix.describe(inputs, reads, for_sweep=True)
        if not call.is_made_from(queue.current.batch):
            raise UnsafeCall("the model's inputs are made on the fly, and are not the batch's own")
        if self.cached and not self.cached.switch_off_if_weights_changed():
            self.cached.read_ahead(call, loss_call)
        self.tokens_per_batch = call.ids.numel()
        state = self.states.current()
        state.check_hooks()
        trainable = tuple(tensor.requires_grad for tensor in state.tensors)
        supplier = self, self.possible_edits
        return Turn(forward, queue, queue.current, reads, call, state.settings, trainable, supplier, self.step_seed)

    def _choose_way(self, turn: Turn) -> ControlPass:
        """Decide whether the call goes whole, and return the control pass that allows its way."""
        why_not_whole = self.why_no_backward if torch.is_grad_enabled() else None
        may_go_whole = (turn.queue.is_for_evaluation or self.step_seed is not None) and not why_not_whole
        streams_later_layers = not self.held.streamer.layers.keys().isdisjoint(self.chain.layers[self.prefix.depth :])
        impurity = self.prefix.impurity
        if asks_for(ROUTER_LOGITS_FLAG, turn.call.inputs, self.chain.decoder):
            impurity = f"{ROUTER_LOGITS_FLAG} needs more from the frozen layers than their last hidden state"
            if self.cached:
                self.cached.say_why_off("for batches where", impurity)

        if not (impurity or (may_go_whole and streams_later_layers)):
            control = self._control_for(turn)
            impurity, turn.is_prefix_pure = control.impurity, not control.impurity
            if turn.is_prefix_pure:
                self.needs_accumulation = streams_later_layers
                self.why_slow = why_not_whole if why_not_whole and streams_later_layers else self.why_slow
                return control
        self.needs_accumulation = True
        if not may_go_whole:
            # With no prefix and no accumulation there is nothing to share, and so nothing to say.
            raise UnsafeCall(why_not_whole or (impurity if self.prefix.depth else ""))
        turn.is_whole = True
        control = self._control_for(turn, tells_the_cache=not impurity)
        if control.obstacle or (turn.queue.is_for_evaluation and control.is_random):
            raise UnsafeCall(control.obstacle or "the layers are random in evaluation")
        turn.is_prefix_pure = not (impurity or control.impurity)
        return control

    def _control_for(self, turn: Turn, tells_the_cache: bool = True) -> ControlPass:
        """The control pass of this context and way. It is made with this batch if there is none yet."""
        cached = self.cached if tells_the_cache and self.cached and self.cached.is_on else None
        probe = cached.probe_for(turn.call) if cached else None
        control = self._controls.get(turn.control_key)
        if control and (control.impurity or not probe):
            return control
        with seeded(turn.seed_for(turn.queued), self._device):
            chain = self.chain if turn.is_whole else self.prefix.chain
            control = ControlPass(chain, self.prefix.depth, turn.call.ids, probe)
            with self._running_layers(turn, control):
                control.run_aside(turn.forward, turn.call.inputs, to_the_end=turn.is_whole)
        if cached:
            cached.learn(turn.call, control, was_probed=probe is not None)
        return control

    @contextmanager
    def _running_layers(self, turn: Turn, control: ControlPass) -> Iterator[None]:
        """A context after which the control stands for the turn's context. A failure in it rules out sweeps there."""
        try:
            yield
            # Running may have changed a layer's settings, as when it makes a table of positions longer.
            turn.call = self.prefix.describe(turn.call.inputs, turn.reads, for_sweep=True)
            turn.settings = self.states.current().settings
        except Exception as error:
            control.obstacle = control.impurity = _reason_for(error)
            self.held.streamer.cancel_loans()
            raise
        finally:
            self._controls[turn.control_key] = control
            if control.obstacle or (control.impurity and not turn.is_whole):
                control.outputs.clear()
            if len(self._controls) > MOST_CONTEXTS:
                del self._controls[next(iter(self._controls))]

    # Forward

    def _sweep_forward(self, turn: Turn, control: ControlPass) -> SweptBatch:
        """Send the current batch and some later ones forward, and leave each one's result with it."""
        if turn.goes_back and self._open:
            raise UnsafeCall("the model is called twice with a graph, or in another way for each micro-batch")
        members = self.members.choose(turn, control)
        first = members[0].batch
        going_back = [member for member in members if member.is_whole and turn.goes_back]
        if first.layers or turn.goes_back:
            sweep = Sweep(self.chain, self.held.streamer, self._room, control, turn.forward)
            first_row = self.members.first_row_alone(turn, first) if control.outputs else []
            with self._running_layers(turn, control):
                # The control's batch goes first. If the layers share a batch's state out of our sight, in a global
                # variable say, the others overwrite it, and the comparison shows that.
                sweep.run_forward([*(member.batch for member in members), *first_row], [m.batch for m in going_back])
                if control.outputs:
                    self._compare(control, first, first_row)
            if going_back:
                self._open = _OpenSweep(sweep, turn.settings, going_back[-1].queued.position)
        for queued, batch, is_whole in members:
            queued.results[turn.result_key(replace(batch.call, context=turn.call.context), is_whole)] = batch
        if not turn.is_whole and turn.queue.why_not_predicted:
            self.why_slow = f"only one optimizer step's batches are known in advance: {turn.queue.why_not_predicted}"
        return first

    def _compare(self, control: ControlPass, first: SweptBatch, first_row: list[SweptBatch]) -> None:
        """Raise UnsafeCall unless the sweep has given what the control pass did."""
        expected, control.outputs = control.outputs, {}
        if not is_close(expected[control.depth], self._room.fetch(first.inputs[control.depth])()):
            raise UnsafeCall("the layers give another result when they are run apart from the model")
        for row in first_row:
            alone = self._room.fetch(row.inputs[self.prefix.depth])()
            if self.cached and not is_close(expected[self.prefix.depth][:1], alone):
                self.cached.cache.distrust("a sample's result depends on the others in its batch")

    def _serve(self, turn: Turn, batch: SweptBatch, control: ControlPass, loss_call: LossCall, run: Forward) -> Any:
        """Run the decoder with the sweep's results in place of the layers."""
        output, router_logits = self._room.fetch((batch.inputs[control.depth], batch.router_logits))()
        if self.cached and self.cached.is_on and turn.is_prefix_pure:
            if batch.is_from_cache:
                self.cached.cache.skipped += 1
            else:
                of_prefix = self._room.fetch(batch.inputs[self.prefix.depth])() if turn.is_whole else output
                self.cached.store(turn.call, loss_call.labels, turn.reads, of_prefix)
        if not turn.is_whole:
            with self.chain.skipped(output, control.forms):
                return run()

        if self._open and turn.goes_back:
            for leaf in (output, *(router_logits[router] for router in control.routers_with_gradient)):
                leaf.requires_grad_()
            self._open.served.append((batch, output, router_logits))
        go_on = batch.random_states[control.depth].restore if self.chain.decoder.training else None
        with self.chain.without_checkpointing(), self.chain.skipped(output, control.forms, then=go_on):
            result = run()
        if control.routers:
            result["router_logits"] = tuple(router_logits.get(router) for router in control.routers)
        return result

    # Backward

    def after_backward(self, position: float) -> None:
        """Have this micro-batch's gradients wait. If it was its sweep's last, send the sweep backward."""
        open_sweep = self._open
        if open_sweep is None:
            return
        while open_sweep.served:
            batch, output, router_logits = open_sweep.served.pop()
            batch.gradient = self._room.put(output.grad, batch.space, reusing=batch.inputs[open_sweep.sweep.depth])
            for router, leaf in router_logits.items():
                if leaf.grad is not None:
                    batch.router_gradients[router] = self._room.put(leaf.grad, batch.space, batch.router_logits[router])
        if position >= open_sweep.last_position:
            self._open = None
            if open_sweep.settings != self.states.current().settings:
                raise FreezeError(_CHANGED_IN_MID_STEP)
            open_sweep.sweep.run_backward()


def _reason_for(error: Exception) -> str:
    return str(error) if isinstance(error, UnsafeCall) else f"our own code failed ({cause(error)})"
