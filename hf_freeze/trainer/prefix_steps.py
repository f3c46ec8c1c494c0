"""The prefix runner under Trainer: starting it, and showing it each batch and those to come."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from ..config.options import FreezeOptions
from ..engines import ranks
from ..findings import Finding, tell
from ..freezing.selection import Selection
from ..models.patching import replaced
from ..models.tree import pretrained_models, text_config
from ..planning import hardware
from ..planning.live import sequence_lengths
from ..schedule.batch_queue import BatchQueue
from ..schedule.cache import PrefixCache
from ..schedule.cache_store import CacheStore
from ..schedule.calls import Reads
from ..schedule.prefix import Prefix, why_impure
from ..schedule.run_ahead import RunAhead
from ..schedule.runner import PrefixRunner, Turn, labels_of
from ..schedule.side_loader import is_plain_dataset
from ..schedule.weight_watch import WeightWatch
from ..storage.held_weights import HeldWeights
from ..storage.link import link_to
from ..storage.streamed_model import streamer_of
from ..text import cause, size
from .managed import ManagedTrainer

Step = Callable[..., Any]
_STEPS = ("get_batch_samples", "training_step", "evaluation_loop", "prediction_step", "compute_loss")


class PrefixSteps:
    """A method with an `original` wraps the step of that name."""

    def __init__(self, trainer: ManagedTrainer, selection: Selection, options: FreezeOptions, undo: ExitStack) -> None:
        self.trainer, self.selection, self.options, self.undo = trainer, selection, options, undo
        self.streamer, self.impurity = streamer_of(trainer.model), why_impure(trainer.model, selection)
        self.reads = Reads.LABELLED_POSITIONS if trainer.has_known_loss else Reads.ANYTHING
        self.runner: PrefixRunner | None = None
        self.queue: BatchQueue | None = None  # of the batch that is being computed
        self._training_queue: BatchQueue | None = None
        self._evaluation_queue: BatchQueue | None = None
        self._epoch: Iterator[Any] | None = None  # the iterator that the training queue follows
        self._batches = 0
        if self.streamer:
            undo.callback(self.streamer.settle)
        if self.streamer or options.cache_dir:
            undo.enter_context(trainer.around(**{step: getattr(self, step) for step in _STEPS}))

    def start(self, with_cache: bool) -> None:
        """All ranks call it, once the model is in its final wrappers."""
        if self.streamer or self.options.cache_dir:
            new_runner = partial(self._new_runner, with_cache)
            self.runner = ranks.result_on_all_or_none("The prefix cache, or running the prefix ahead,", new_runner)

    def _new_runner(self, with_cache: bool) -> PrefixRunner | None:
        trainer, sharded = self.trainer, self.trainer.engine.shards_weights
        store = self._store() if with_cache and self.options.cache_dir else None
        if self.impurity or not (store or self.streamer):
            return None
        prefix = Prefix(trainer.model, self.selection)
        watch, cache = WeightWatch(prefix.tensors, sharded, with_fingerprint=store is not None), None
        if store:
            generates = any(part.can_generate() for part in pretrained_models(trainer.model).values())
            cache = PrefixCache(store, watch.fingerprint, link_to(trainer.args.device), generates)
            self.undo.callback(cache.close)
            tell(self._cache_size(prefix))
        limit = hardware.memory_limit(self.options.gpu_memory, trainer.args.device.type == "cuda")
        ahead = RunAhead(prefix, self.streamer, limit) if self.streamer else None
        return PrefixRunner(prefix, watch, cache, ahead, sharded)

    def _store(self) -> CacheStore | None:
        trainer, folder = self.trainer, self.options.cache_dir
        assert folder is not None
        reason = "one process drives several devices" if trainer.spans_devices else None
        reason = self.impurity or ("the model is compiled" if trainer.is_compiled else reason)
        try:
            store = None if reason else CacheStore(folder, self.options.cache_size, ranks.world_size())
        except OSError as error:
            store, reason = None, f"{folder} cannot be used ({cause(error)})"
        if reason := next(filter(None, ranks.gather(reason)), None):
            tell(Finding("cache", "warning", f"The prefix cache is off: {reason}. The result is not affected."))
        return None if reason else store

    def _cache_size(self, prefix: Prefix) -> Finding:
        model, dataset, lengths = self.trainer.model, self.trainer.dataset, []
        with suppress(Exception):  # It is only for an estimate, and the ranks must stay together.
            lengths = sequence_lengths(dataset) if is_plain_dataset(dataset) else []
        item_size = HeldWeights.of(model).loaded_dtype(next(w for w in model.parameters() if w.requires_grad)).itemsize
        per_token = getattr(text_config(prefix.decoder), "hidden_size", 0) * item_size
        total = f", about {size(per_token * sum(lengths) / len(lengths) * len(dataset))} in all" if lengths else ""
        cap = size(self.options.cache_size)
        return Finding("cache", "note", f"the prefix cache takes {size(per_token)} a token{total}; its cap is {cap}")

    def finish(self) -> None:
        """All ranks call it, after the last step."""
        if self.runner:
            with ranks.tolerating_together("The last check of the prefix cache"):
                self.runner.finish()

    def get_batch_samples(self, original: Step, iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        if self.runner is None:
            return original(iterator, *args, **kwargs)
        if self._training_queue is None or self._epoch is not iterator:
            self._training_queue, self._epoch = BatchQueue(_loader_of(iterator)), iterator
        batches_and_count = original(iterator, *args, **kwargs)
        state, accumulated = self.trainer.state, self.trainer.args.gradient_accumulation_steps
        self._training_queue.batches_after_this_step = (state.max_steps - state.global_step - 1) * accumulated
        self._training_queue.begin_step(batches_and_count[0])
        return batches_and_count

    def training_step(self, original: Step, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with self._computing_next_of(self._training_queue):
            loss = original(model, inputs, *args, **kwargs)
        self._batches += 1
        if self.streamer and self._batches == 2:  # the first warms the kernels up
            tell(*self.streamer.batch_advice())
            if self.selection.n and self.impurity:
                self.streamer.explain_cost(self.impurity)
        return loss

    def evaluation_loop(self, original: Step, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        with replaced(self, "_evaluation_queue", BatchQueue(dataloader) if self.runner else None):
            return original(dataloader, *args, **kwargs)

    def prediction_step(
        self, original: Step, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        if self._evaluation_queue:
            self._evaluation_queue.begin_step([inputs])
        gives_logits = not prediction_loss_only and self.reads is Reads.LABELLED_POSITIONS
        with self._computing_next_of(self._evaluation_queue), ExitStack() as undo:
            undo.enter_context(replaced(self, "reads", Reads.ALL_POSITIONS if gives_logits else self.reads))
            # With no labels, Trainer calls the model itself. A subclass may generate here.
            if self.runner and labels_of(inputs) is None and not self.trainer.predicts_its_own_way:
                undo.enter_context(self.runner.active(Turn(None, self.reads, self.queue)))
                undo.enter_context(replaced(self, "runner", None))
            return original(model, inputs, prediction_loss_only, *args, **kwargs)

    def compute_loss(self, original: Step, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with self.runner.active(Turn(labels_of(inputs), self.reads, self.queue)) if self.runner else nullcontext():
            return original(model, inputs, *args, **kwargs)

    @contextmanager
    def _computing_next_of(self, queue: BatchQueue | None) -> Iterator[None]:
        if queue:
            queue.begin_batch()
        with replaced(self, "queue", queue):
            yield
        if queue:
            queue.current = None  # or the batch would stay on the device while the next one is made


def _loader_of(iterator: Iterator[Any]) -> Any:
    """The data loader behind an epoch's iterator, or None. accelerate's loaders iterate as a generator method."""
    return inspect.getgeneratorlocals(iterator).get("self") if inspect.isgenerator(iterator) else None
