"""The schedules under Trainer: starting them, and showing them each batch and those to come.

In one optimizer step, `get_batch_samples` queues the micro-batches, `training_step` makes the next one current, and
`compute_loss` routes the decoder's forward through the sweeps, or else through `schedule.runner.PrefixRunner`.
"""

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from ..config.options import FreezeOptions
from ..engines import ranks
from ..findings import Finding, tell
from ..freezing.selection import Selection
from ..models.patching import around, replaced
from ..models.tree import pretrained_models
from ..planning import hardware
from ..schedule.batch_queue import BatchQueue
from ..schedule.cache import PrefixCache
from ..schedule.cache_store import CacheStore
from ..schedule.calls import Reads
from ..schedule.layer_chain import LayerChain
from ..schedule.obstacles import has_dropout, why_impure
from ..schedule.plain_data import sequence_lengths
from ..schedule.run_ahead import RunAhead
from ..schedule.runner import LossCall, PrefixRunner, labels_of
from ..schedule.weight_watch import WeightWatch
from ..storage.link import link_to
from ..text import cause, size
from .internals import Step
from .managed import ManagedTrainer
from .sweeps import Sweeps

_STEPS = ("get_batch_samples", "training_step", "evaluation_loop", "prediction_step", "compute_loss")
# Advice on the speed waits for this batch, since the first warms the kernels up.
_FIRST_TIMED_BATCH = 2


class ScheduleSteps:
    """Connects the cache, running ahead and sweeps to Trainer. A method with an `original` wraps that step."""

    def __init__(self, trainer: ManagedTrainer, selection: Selection, options: FreezeOptions, undo: ExitStack) -> None:
        self.trainer, self.selection, self.options, self.undo = trainer, selection, options, undo
        self.held = trainer.held_weights
        self.streams = self.held.is_streaming
        self.impurity = why_impure(trainer.model, selection)  # why the prefix can never be skipped, or None
        self.reads = Reads.LABELLED_POSITIONS if trainer.behaviour.has_known_loss else Reads.ANYTHING
        self.runner: PrefixRunner | None = None
        self.sweeps: Sweeps | None = None
        self.queue: BatchQueue | None = None  # of the batch that is being computed
        self._training_queue: BatchQueue | None = None
        self._evaluation_queue: BatchQueue | None = None
        self._epoch: Iterator[object] | None = None  # the iterator that the training queue follows
        self._batches = 0
        if self.streams:
            undo.callback(self.held.cancel_loans)
        if self.streams or options.cache_dir:
            undo.enter_context(trainer.around(**{step: getattr(self, step) for step in _STEPS}))

    def start(self, for_training: bool) -> None:
        """Make the schedules that the run can use. All ranks call it, once the model is in its final wrappers."""
        if self.streams or self.options.cache_dir:
            new_runner = partial(self._new_runner, with_cache=for_training)
            self.runner = ranks.result_on_all_or_none("The prefix cache, or running the prefix ahead,", new_runner)
        if self.streams and for_training:
            new_sweeps = partial(Sweeps, self.trainer, self.selection.stack, self.reads, self.runner, self.undo)
            self.sweeps = ranks.result_on_all_or_none("Sharing a layer's copy among micro-batches", new_sweeps)

    def _wants_sweeps(self) -> bool:
        """Whether some streamed layer would otherwise be copied for every micro-batch."""
        if self.held.streams_for_backward:
            return True
        if self.trainer.args.gradient_accumulation_steps == 1 or not self.selection.n:
            return False
        # The runner would find dropout too, but only after one batch, and a resumed run would then draw other masks.
        return self.runner is None or self.runner.has_met_obstacle or has_dropout(self.runner.prefix.modules())

    def finish(self) -> None:
        """Make the cache's last check. All ranks call it, after the last step."""
        if self.runner:
            with ranks.tolerating_together("The last check of the prefix cache"):
                self.runner.finish()

    def _new_runner(self, with_cache: bool) -> PrefixRunner | None:
        """Make a runner with a cache, running ahead or both. None if the run can use neither."""
        trainer, folder = self.trainer, self.options.cache_dir
        store = self._open_store(folder) if with_cache and folder else None
        if self.impurity or not (store or self.streams):
            return None
        is_sharded, link = trainer.engine.shards_weights, link_to(trainer.args.device)
        prefix = LayerChain(trainer.model, self.selection.stack, self.selection.n, self.undo)
        watch = WeightWatch(prefix.tensors(), self.held, is_sharded, with_fingerprint=store is not None)
        cache, ahead = None, None
        if store:
            generates = any(part.can_generate() for part in pretrained_models(trainer.model).values())
            cache = PrefixCache(store, watch.fingerprint, link, generates)
            self.undo.callback(cache.close)
            tell(self._note_of_cache_size())
        if self.streams:
            limit = hardware.memory_limit(self.options.gpu_memory, trainer.args.device.type == "cuda")
            ahead = RunAhead(prefix, self.held, link, limit)
        return PrefixRunner(prefix, watch, cache, ahead, lockstep=is_sharded)

    def _open_store(self, folder: Path) -> CacheStore | None:
        """The cache's folder, or None with a warning if any rank cannot use it."""
        store, obstacle = None, self._obstacle_to_caching()
        if obstacle is None:
            try:
                store = CacheStore(folder, self.options.cache_size, ranks.world_size())
            except OSError as error:
                obstacle = f"{folder} cannot be used ({cause(error)})"
        obstacles = [found for found in ranks.gather(obstacle) if found]
        if not obstacles:
            return store
        tell(Finding("cache", "warning", f"The prefix cache is off: {obstacles[0]}. The result is not affected."))
        return None

    def _obstacle_to_caching(self) -> str | None:
        """Why this run cannot use the prefix cache, as words for a warning, or None if it can."""
        if self.impurity:
            return self.impurity
        if self.trainer.is_compiled:
            return "the model is compiled"
        if self.trainer.spans_devices:
            return "one process drives several devices"
        return None

    def _note_of_cache_size(self) -> Finding:
        """What a token takes in the cache, and what the data set will if that can be told."""
        dataset, lengths = self.trainer.dataset, []
        with suppress(Exception):  # it is only for an estimate
            lengths = sequence_lengths(dataset)
        bytes_per_token = self.trainer.hidden_bytes_per_token

        message = f"the prefix cache takes {size(bytes_per_token)} a token"
        if lengths:
            tokens = sum(lengths) / len(lengths) * len(dataset)
            message += f", about {size(bytes_per_token * tokens)} in all"
        return Finding("cache", "note", f"{message}; its cap is {size(self.options.cache_size)}")

    def get_batch_samples(self, original: Step, iterator: Iterator[object], *args: Any, **kwargs: Any) -> Any:
        """Fetch an optimizer step's micro-batches and queue them, so that the layers can run over them together."""
        if not (self.runner or self.sweeps):
            return original(iterator, *args, **kwargs)
        if self.sweeps:
            self.sweeps.begin_step()
        if self._training_queue is None or self._epoch is not iterator:
            self._training_queue, self._epoch = BatchQueue(_loader_of(iterator)), iterator
        batches_and_count = original(iterator, *args, **kwargs)
        state, accumulated = self.trainer.state, self.trainer.args.gradient_accumulation_steps
        steps_after_this = state.max_steps - state.global_step - 1
        self._training_queue.batches_after_this_step = steps_after_this * accumulated
        self._training_queue.begin_step(batches_and_count[0])
        return batches_and_count

    def training_step(self, original: Step, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Train on the queue's next micro-batch. Early in a streamed run, also advise on the speed."""
        with self._computing_next_of(self._training_queue), ExitStack() as afterwards:
            if self.sweeps and self.queue:
                self.sweeps.is_wanted = self.sweeps.is_wanted or self._wants_sweeps()
                afterwards.enter_context(self.sweeps.training_on_batch(is_end_of_step=not self.queue.waiting))
            loss = original(*args, **kwargs)
        self._batches += 1
        if self.streams and self._batches >= _FIRST_TIMED_BATCH:
            self._tell_of_speed()
        return loss

    def _tell_of_speed(self) -> None:
        """Say what makes streaming slow in training. Each thing is said once."""
        sweeps = self.sweeps
        if sweeps and self._batches == _FIRST_TIMED_BATCH:
            sweeps.advise_on_accumulation()
        reason = self._take_why_prefix_is_slow()
        if sweeps and sweeps.is_wanted:
            sweeps.tell_of_obstacles()
        elif reason:
            self.held.explain_slow_streaming(reason)

    def _take_why_prefix_is_slow(self) -> str | None:
        """Why batches have paid for their own copies of the prefix since this was last asked, or None."""
        if self.runner is None:
            return self.impurity if self.selection.n else None
        reason, self.runner.why_slow = self.runner.why_slow, None
        return reason

    def evaluation_loop(self, original: Step, dataloader: DataLoader, *args: Any, **kwargs: Any) -> Any:
        """Evaluate with a batch queue of its own, so that the prefix can run ahead over the evaluation's batches."""
        queue = BatchQueue(dataloader) if self.runner else None
        with replaced(self, "_evaluation_queue", queue):
            result = original(dataloader, *args, **kwargs)
        if self.runner and (reason := self._take_why_prefix_is_slow()):
            self.held.explain_slow_streaming(reason)
        return result

    def prediction_step(
        self, original: Step, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        """Make an evaluation batch the current one, and route it through the runner even if it has no labels."""
        if self._evaluation_queue:
            self._evaluation_queue.begin_step([inputs])
        with self._computing_next_of(self._evaluation_queue), ExitStack() as undo:
            if not prediction_loss_only and self.reads is Reads.LABELLED_POSITIONS:
                undo.enter_context(replaced(self, "reads", Reads.ALL_POSITIONS))  # the caller gets the logits
            # With no labels Trainer calls the model itself, and not compute_loss. A subclass may generate here.
            if self.runner and labels_of(inputs) is None and not self.trainer.behaviour.predicts_its_own_way:
                undo.enter_context(_routed_through(self.runner, LossCall(None, self.reads, self.queue)))
                undo.enter_context(replaced(self, "runner", None))  # so that compute_loss does not serve it twice
            return original(model, inputs, prediction_loss_only, *args, **kwargs)

    def compute_loss(self, original: Step, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Compute the loss with the decoder's forward routed through the schedules, which may skip its layers.

        Generation happens outside this, and so always runs the real layers.
        """
        loss_call = LossCall(labels_of(inputs), self.reads, self.queue)
        sweeps = self.sweeps if self.queue and self.queue is self._training_queue else None
        with ExitStack() as undo:
            if sweeps:
                sweeps.route_decoders(loss_call, undo)
            if self.runner and not (sweeps and sweeps.is_wanted):  # or else the sweeps call it
                undo.enter_context(_routed_through(self.runner, loss_call))
            loss = original(model, inputs, *args, **kwargs)
        if sweeps:
            sweeps.after_loss(loss)
        return loss

    @contextmanager
    def _computing_next_of(self, queue: BatchQueue | None) -> Iterator[None]:
        """Make the queue's next real batch the current one, for the length of a block."""
        if queue:
            queue.begin_batch()
        with replaced(self, "queue", queue):
            yield
        if queue:
            queue.current = None  # or the batch would stay on the device while the next one is made


def _routed_through(runner: PrefixRunner, loss_call: LossCall) -> AbstractContextManager[None]:
    """A context in which the decoder's forward goes through the runner."""
    return around(runner.prefix.decoder, "forward", partial(runner.run_decoder, loss_call))


def _loader_of(iterator: Iterator[object]) -> DataLoader | None:
    """The data loader behind an epoch's iterator, or None. accelerate's loaders iterate as a generator method."""
    return inspect.getgeneratorlocals(iterator).get("self") if inspect.isgenerator(iterator) else None
