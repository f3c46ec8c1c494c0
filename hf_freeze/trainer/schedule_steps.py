"""The schedules under Trainer: starting them, and showing them each batch and those to come.

In one optimizer step, `get_batch_samples` queues the micro-batches, `training_on_batch` makes the next one current, and
`compute_loss` routes the decoder's forward through the sweeps, or else through the cache.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from ..config.options import FreezeOptions
from ..data.plain_data import sequence_lengths
from ..engines import ranks
from ..findings import Finding, tell
from ..freezing.selection import Selection
from ..models.patching import around, replaced
from ..models.tree import pretrained_models
from ..schedule.batch_queue import BatchQueue
from ..schedule.cache import PrefixCache
from ..schedule.cache_store import CacheStore
from ..schedule.cached_prefix import CachedPrefix
from ..schedule.calls import Reads
from ..schedule.layer_chain import LayerChain
from ..schedule.obstacles import why_impure
from ..schedule.prefix import LossCall, Prefix, labels_of
from ..storage.link import link_to
from ..text import cause, size
from .internals import Step
from .managed import ManagedTrainer
from .sweeps import Sweeps


class ScheduleSteps:
    """Connects the cache and the sweeps to Trainer. A method with an `original` wraps that step."""

    def __init__(self, trainer: ManagedTrainer, selection: Selection, options: FreezeOptions, undo: ExitStack) -> None:
        """Make it before the loss is wrapped."""
        self.trainer, self.selection, self.options, self.undo = trainer, selection, options, undo
        self.streams = trainer.held_weights.is_streaming
        self.is_wanted = self.streams or bool(options.cache_dir)
        self.impurity = why_impure(trainer.model, selection)  # why the prefix can never be skipped, or None
        self.reads = Reads.LABELLED_POSITIONS if trainer.behaviour.has_known_loss else Reads.ANYTHING
        self.cached: CachedPrefix | None = None
        self.sweeps: Sweeps | None = None
        self.queue: BatchQueue | None = None  # of the batch that is being computed
        self._training_queue: BatchQueue | None = None
        self._evaluation_queue: BatchQueue | None = None
        self._epoch: Iterator[object] | None = None  # the iterator that the training queue follows
        self._is_routed = False
        if self.streams:
            undo.callback(trainer.held_weights.streamer.gradients.free_buffers)
            undo.callback(trainer.held_weights.streamer.cancel_loans)
        if self.is_wanted:
            steps = ("get_batch_samples", "evaluation_loop", "prediction_step")
            undo.enter_context(trainer.around(**{step: getattr(self, step) for step in steps}))

    def start(self, with_cache: bool) -> None:
        """Make the schedules that the run can use. All ranks call it, once the model is in its final wrappers."""
        if self.is_wanted:
            schedules = partial(self._new_schedules, with_cache)
            made = ranks.result_on_all_or_none("The prefix cache, or sharing a layer's copy among batches,", schedules)
            self.cached, self.sweeps = made or (None, None)

    def call_before_unswept_graph(self, action: Callable[[], None]) -> None:
        """Have `action` called before a micro-batch keeps its layers' inputs on the device: now, if all will."""
        if self.sweeps:
            self.sweeps.call_before_unswept_graph(action)
        else:
            action()

    def finish(self) -> None:
        """Make the cache's last check. All ranks call it, after the last step."""
        if self.cached:
            with ranks.tolerating_together("The last check of the prefix cache"):
                self.cached.finish()

    def _new_schedules(self, with_cache: bool) -> tuple[CachedPrefix | None, Sweeps | None]:
        trainer, selection, folder = self.trainer, self.selection, self.options.cache_dir
        store = self._open_store(folder) if with_cache and folder else None
        if not (store or self.streams):
            return None, None
        is_sharded = trainer.engine.shards_weights
        chain = LayerChain(trainer.model, selection.stack, selection.n)
        prefix = Prefix(chain, self.impurity, trainer.held_weights.sources, is_sharded, for_cache=store is not None)
        cached, sweeps = None, None
        if store and prefix.watch:
            generates = any(part.can_generate() for part in pretrained_models(trainer.model).values())
            cache = PrefixCache(store, link_to(trainer.args.device))
            self.undo.callback(cache.close)
            tell(self._note_of_cache_size())
            cached = CachedPrefix(prefix, cache, lockstep=is_sharded, generates=generates)
        if self.streams:
            sweeps = Sweeps(trainer, selection, prefix, cached)
            self.undo.callback(sweeps.close)
            self.undo.enter_context(trainer.before_event("on_epoch_end", sweeps.end_epoch))
        return cached, sweeps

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
        if not (self.cached or self.sweeps):
            return original(iterator, *args, **kwargs)
        if self._training_queue is None or self._epoch is not iterator:
            self._training_queue, self._epoch = BatchQueue(_loader_of(iterator)), iterator
        batches_and_count = original(iterator, *args, **kwargs)
        state, accumulated = self.trainer.state, self.trainer.args.gradient_accumulation_steps
        steps_after_this = state.max_steps - state.global_step - 1
        self._training_queue.batches_after_this_step = steps_after_this * accumulated
        self._training_queue.begin_step(batches_and_count[0])
        return batches_and_count

    @contextmanager
    def training_on_batch(self) -> Iterator[None]:
        """A context for training on the queue's next micro-batch."""
        with self._computing_next_of(self._training_queue):
            queued = self.queue.current if self.queue else None
            with self.sweeps.training_on(queued) if self.sweeps and queued else nullcontext():
                yield

    def evaluation_loop(self, original: Step, dataloader: DataLoader, *args: Any, **kwargs: Any) -> Any:
        """Evaluate with a batch queue of its own, so that the evaluation's batches can share the layers' copies."""
        queue = BatchQueue(dataloader, is_for_evaluation=True) if self.cached or self.sweeps else None
        if self.sweeps:
            self.sweeps.pin_weights()  # first, since the sweeps take their room from what is left
            self.sweeps.decide(is_training=False)
        with replaced(self, "_evaluation_queue", queue):
            result = original(dataloader, *args, **kwargs)
        if self.sweeps:
            self.sweeps.tell_of_obstacles(is_training=False)
        return result

    def prediction_step(
        self, original: Step, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        """Make an evaluation batch the current one, and route it through the schedules even if it has no labels."""
        if self._evaluation_queue:
            self._evaluation_queue.begin_step([inputs])
        with self._computing_next_of(self._evaluation_queue), ExitStack() as undo:
            if not prediction_loss_only and self.reads is Reads.LABELLED_POSITIONS:
                undo.enter_context(replaced(self, "reads", Reads.ALL_POSITIONS))  # the caller gets the logits
            # With no labels Trainer calls the model itself, and not compute_loss. A subclass may generate here.
            if labels_of(inputs) is None and not self.trainer.behaviour.predicts_its_own_way:
                undo.enter_context(self.serving_layers(inputs))
            return original(model, inputs, prediction_loss_only, *args, **kwargs)

    def compute_loss(self, original: Step, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with self.serving_layers(inputs):
            return original(model, inputs, *args, **kwargs)

    @contextmanager
    def serving_layers(self, batch: object) -> Iterator[None]:
        """A context for a loss, in which the decoder's forward goes through the schedules, which may skip its layers.

        Generation happens outside this, and so always runs the real layers.
        """
        loss_call = LossCall(labels_of(batch), self.reads, self.queue)
        with ExitStack() as undo:
            if not self._is_routed:
                undo.enter_context(replaced(self, "_is_routed", True))
                is_swept = self.sweeps is not None and self.sweeps.route_decoders(loss_call, undo)
                if self.cached and not is_swept:  # or else the sweeper calls it
                    decoder = self.cached.prefix.chain.decoder
                    undo.enter_context(around(decoder, "forward", partial(self.cached.run_decoder, loss_call)))
            yield

    @contextmanager
    def _computing_next_of(self, queue: BatchQueue | None) -> Iterator[None]:
        """Make the queue's next real batch the current one, for the length of a block."""
        if queue:
            queue.begin_batch()
        with replaced(self, "queue", queue), self.sweeps.computing() if self.sweeps else nullcontext():
            yield
        if queue:
            queue.end_batch()  # or the batch would stay on the device while the next one is made


def _loader_of(iterator: Iterator[object]) -> DataLoader | None:
    """The data loader behind an epoch's iterator, or None. accelerate's loaders iterate as a generator method."""
    return inspect.getgeneratorlocals(iterator).get("self") if inspect.isgenerator(iterator) else None
