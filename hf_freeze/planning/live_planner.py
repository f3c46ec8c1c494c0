"""Planning for a model that is already loaded, through a twin on the meta device."""

from collections.abc import Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from statistics import fmean
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.utils.data import Dataset

from ..config.options import FreezeOptions
from ..config.settings import RunSettings
from ..data.plain_data import ROWS_FOR_A_SEARCH, ROWS_FOR_AN_IMPRESSION, sequence_lengths
from ..engines import ranks
from ..findings import Finding, FreezeError, tell
from ..freezing.selection import Selection
from ..lint.memory_rules import offload
from ..storage import host_memory
from ..storage.held_weights import HeldWeights
from ..storage.link import link_to
from ..text import cause, size, some
from . import auto, fit_advice, hardware
from .fitting import Trial
from .live_findings import findings_for_live_run, speed_of_live_run, this_machine
from .memory.memory_estimate import Estimator
from .memory.memory_margins import streaming_limit
from .memory.run_memory import CONTEXT_BYTES
from .memory.sharded_states import without_offload
from .meta_twin import estimator_for
from .tracing import trace_process
from .tracing.allocation_log import TracedStep

# After a real out-of-memory error, aim at least this far below what was predicted for the run that failed.
_SHARE_AFTER_RUNNING_OUT = 0.85
# A run whose rough estimate is below this share of the device is not traced.
_SHARE_WORTH_TRACING = 0.5
_GUESSED_LENGTH = 2048
_NO_LENGTH_TO_KEEP_LAYERS = (
    "the samples' lengths cannot be read ahead; give seq_len= (--freeze_seq_len) to keep the layers that fit on the GPU"
)
EvalData: TypeAlias = Dataset | Mapping[str, Dataset] | None


@dataclass
class LivePlanner:
    """Answers a Trainer's questions on memory: what "auto" means, whether the run fits, and how much room is left."""

    model: nn.Module
    dataset: Dataset | None
    options: FreezeOptions
    were_trainable: Collection[str]  # what we have frozen already, and would train at a smaller N
    device: torch.device

    def __post_init__(self) -> None:
        self.limit = hardware.memory_limit(self.options.gpu_memory, self.device.type == "cuda")
        self.predicted_speed: str | None = None  # in tokens a second, once the prediction has been made
        self._prediction: Future[list[Finding]] | None = None
        self._is_prediction_awaited = False
        self._is_closed = False
        self._tracer_was_running = trace_process.shared.is_running

    @cached_property
    def estimator(self) -> Estimator:
        """An estimator for the model. It holds nothing of the live model, so it may be used while that trains."""
        seq_len = self.options.seq_len or max(self._sample_lengths, default=0)
        if not seq_len:
            raise FreezeError(
                "The longest sequence is read only from a tokenized list or datasets.Dataset without a transform, "
                "since reading any other might change it. Give it as seq_len= (--freeze_seq_len)."
            )
        return self._estimator_at(seq_len)

    @cached_property
    def estimator_at_any_length(self) -> Estimator:
        """That, or one for a guessed length if none can be had."""
        return self.estimator if self.knows_length else self._estimator_at(_GUESSED_LENGTH)

    def _estimator_at(self, seq_len: int) -> Estimator:
        estimator = estimator_for(self.model, self.were_trainable, self.options, seq_len, self._trace)
        estimator.limit = self.limit
        return estimator

    @cached_property
    def _sample_lengths(self) -> list[int]:
        """The lengths of some training samples, and of many if "auto" depends on the longest."""
        needs_longest = self.options.is_auto and not self.options.seq_len
        return sequence_lengths(self.dataset, ROWS_FOR_A_SEARCH if needs_longest else ROWS_FOR_AN_IMPRESSION)

    @property
    def knows_length(self) -> bool:
        """Whether the length of a sample was given, could be read ahead, or has been learnt."""
        return bool(self.options.seq_len or self._sample_lengths)

    def learn_lengths(self, lengths: list[int]) -> None:
        """Take the lengths of real batches in place of those that could not be read ahead."""
        self._sample_lengths = lengths

    def usual_length(self) -> float:
        """The mean length of a training sample, or a guess where the data set cannot be read ahead."""
        lengths = []
        with suppress(Exception):  # it is only for an estimate
            lengths = self._sample_lengths
        return fmean(lengths) if lengths else self.options.seq_len or _GUESSED_LENGTH

    def _with_observed_padding(self, settings: RunSettings) -> RunSettings:
        """Return the settings without padding if all samples are seen to have one length."""
        if settings.padded and len(set(self._sample_lengths)) == 1:
            return replace(settings, padded=False)
        return settings

    def _trace(self, *arguments: Any) -> TracedStep:
        """Trace a step in the child process, unless the run has ended."""
        if self._is_closed:
            raise RuntimeError("the run has ended")
        return trace_process.shared.trace(*arguments)

    def room_to_spare(
        self,
        settings: RunSettings,
        selection: Selection,
        eval_data: EvalData,
        eval_batch: int,
    ) -> float | None:
        """Return the spare bytes for keeping frozen layers on the device in place of streaming them.

        It is negative if the run does not fit, and None if the device is unknown. Kept layers stay for good, so room
        is first set aside for the longest sample, for evaluation, and for whatever else is on the device.
        """
        if not self.limit:
            return None
        try:
            if not self.knows_length:
                tell(Finding("stream", "note", _NO_LENGTH_TO_KEEP_LAYERS))
                return 0
            estimator = self._for_longest_sample(selection)
            settings = self._with_observed_padding(settings)
            # Tracing takes seconds, and cannot make room where the weights alone leave none.
            room = streaming_limit(settings, self.limit) - estimator.without_activations(settings, selection.n).total
            if room < 0:
                return room
            room = estimator.room_to_spare(settings, selection.n)
            left_over = max(0, room - self._set_aside(estimator, settings, selection.n, eval_data, eval_batch))
            return min(room, left_over)  # negative only if training itself does not fit
        except Exception as error:
            message = f"No frozen layer is kept on the device, as memory was not predicted. {cause(error)}"
            tell(Finding("stream", "note", message))
            return None

    def trained_layers_kept(
        self, settings: RunSettings, selection: Selection, eval_data: EvalData, eval_batch: int, if_unknown: int | None
    ) -> int | None:
        """Return how many trainable layers stay on the device, or None if all that trains does, with all its state."""
        try:
            estimator = self._for_longest_sample(selection)
            settings = self._with_observed_padding(settings)
            rough = estimator.without_tracing().with_all_trained_on_device(settings, selection.n)
            if rough.total < (self.limit or 0) * _SHARE_WORTH_TRACING:
                return None
            set_aside = partial(self._set_aside, estimator, settings, selection.n, eval_data, eval_batch)
            kept = estimator.trained_layers_kept(settings, selection.n, set_aside)
        except Exception as error:
            tell(Finding("stream", "note", f"Memory was not predicted for the trainable layers. {cause(error)}"))
            return if_unknown
        if kept and not self.knows_length:
            tell(Finding("stream", "note", _NO_LENGTH_TO_KEEP_LAYERS))
            return 0
        return kept

    def _for_longest_sample(self, selection: Selection) -> Estimator:
        estimator = self.estimator_at_any_length.with_options(train_every=selection.train_every)
        if self.knows_length:
            estimator.seq_len = self.options.seq_len or max(sequence_lengths(self.dataset, ROWS_FOR_A_SEARCH))
        return estimator

    def _set_aside(
        self, estimator: Estimator, settings: RunSettings, n: int, eval_data: EvalData, eval_batch: int
    ) -> float:
        """Return the bytes that layers must leave free, for evaluation and for whatever else is on the device."""
        eval_tokens = eval_batch * _longest_eval_sample(eval_data, if_unknown=estimator.seq_len)
        return estimator.more_to_evaluate(settings, n, eval_tokens) + self._gpu_bytes_of_others()

    def may_run_out(self, room: float | None) -> bool:
        """Whether the GPU itself may be too small for a run with this `room_to_spare` below the limit."""
        if self.device.type != "cuda":
            return False
        link = link_to(self.device)
        beyond_the_limit = link.room(None) - link.room(self.limit)
        return room is None or room + beyond_the_limit <= 0

    def _gpu_bytes_of_others(self) -> int:
        """Return the GPU memory that is not this model's, such as a reference model's or another process's."""
        if self.device.type != "cuda" or not self.limit:
            return 0
        ours = sum(weight.nbytes for weight in self.model.parameters() if weight.is_cuda)
        free = link_to(self.device).room(self.limit)
        in_use = self.limit - free
        return max(0, in_use - ours - CONTEXT_BYTES)  # estimates already count the CUDA context

    def choose(self, settings: RunSettings) -> tuple[int, int]:
        """Return N and train_every for "auto". All ranks call it, and get the answer for the smallest GPU."""
        known_limits = [limit for limit in ranks.gather(self.limit) if limit]
        self.limit = min(known_limits, default=None)
        return ranks.from_first_rank(lambda: self._choose_and_report(settings))

    def _choose_and_report(self, settings: RunSettings) -> tuple[int, int]:
        """Choose N and train_every for "auto", and tell the user. Raise FreezeError if nothing can fit."""
        if self.limit is None:
            raise FreezeError("'auto' found no GPU to measure. Give gpu_memory= (--freeze_gpu_memory), or a number.")
        estimator = self.estimator
        settings = self._with_observed_padding(settings)
        machine = this_machine(self.limit)
        if self.options.stream_weights:  # what would train on the host has to fit beside all that is there now
            held = HeldWeights.of(self.model).memory_per_element(list(self.model.parameters()))
            machine = replace(machine, host=None, free_host=host_memory.room(), held_per_element=held)
        n, train_every = auto.choose(Trial(estimator, settings, 0, machine))
        needed = estimator.with_options(train_every=train_every).estimate(settings, n).total
        not_modelled = estimator.not_modelled(settings)
        if not_modelled:
            # An incomplete estimate is no ground for refusing the run.
            tell(f"auto: the choice leaves out what is not modelled: {some(not_modelled, 9)}")
        elif needed > self.limit:
            raise FreezeError(
                f"'auto' found no number of frozen layers that fits {size(self.limit)}: all but one frozen needs "
                f"{size(needed)}. `hf-freeze plan` ranks other recipes, with LoRA and streaming."
            )
        spacing = "" if self.options.train_every == 1 else f" and train_every={train_every}"
        tell(
            f"auto: {n} frozen layers{spacing} need {size(needed)} of {size(self.limit)}, at {estimator.seq_len} "
            "tokens a sample"
        )
        return n, train_every

    def start_prediction(self, settings: RunSettings, n: int, train_every: int) -> None:
        """Start to predict, on a thread, whether the run fits and what its offload is worth."""
        # The live model and the data set are read here, before training goes on. A failure is reported by the thread.
        estimator: Estimator | Exception
        try:
            estimator = self.estimator.with_options(train_every=train_every)
            settings = self._with_observed_padding(settings)
        except Exception as error:
            estimator = error
        executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="hf_freeze")
        self._prediction = executor.submit(self._predict, estimator, settings, n)
        executor.shutdown(wait=False)
        # A run that ends has shown that it fits its own GPU, but not another that the user named.
        offloads = settings.offloaded("optimizer") or settings.offloaded("param")
        self._is_prediction_awaited = bool(self.options.gpu_memory) or offloads

    def _predict(self, estimator: Estimator | Exception, settings: RunSettings, n: int) -> list[Finding]:
        """Return the findings on the run's offload and its memory. A failure to predict becomes a note."""
        assert self.limit is not None
        try:
            if isinstance(estimator, Exception):
                raise estimator
            rough = estimator.without_tracing()
            # With room to spare, no process is started.
            if rough.estimate(without_offload(settings), n).total < self.limit * _SHARE_WORTH_TRACING:
                estimator = rough
            machine = this_machine(self.limit)
            findings = findings_for_live_run(estimator, settings, n, machine)
            if self.device.type == "cuda":
                speed = speed_of_live_run(estimator, settings, n, machine)
                self.predicted_speed = f"{speed.tokens_per_second:,.0f} predicted for the {machine.card.name}"
            settings = replace(settings, offload_verdict=fit_advice.offload_verdict(estimator, settings, n, self.limit))
        except Exception as error:
            findings = [Finding("does-not-fit", "note", f"Memory was not predicted. {cause(error)}")]
        return [*offload(settings), *findings]

    def take_prediction(self, wait: bool = False) -> list[Finding]:
        """Return the prediction's findings, once. Without `wait`, there are none until it has finished."""
        prediction = self._prediction
        if prediction is None or not (wait or prediction.done()):
            return []
        self._prediction = None
        return prediction.result()

    def close(self, finished: bool) -> list[Finding]:
        """End the thread and the process that this run started, and return the findings not yet reported.

        If training `finished`, first wait for a prediction that still matters: one on offload, or for a named GPU.
        """
        findings = self.take_prediction(wait=finished and self._is_prediction_awaited)
        self._is_closed = True
        # Stopping the child fails the trace that the thread waits for. Repeat, in case it was only just starting.
        while self._prediction is not None and not self._prediction.done():
            trace_process.shared.stop()
            wait([self._prediction], timeout=0.05)
        if not self._tracer_was_running:
            trace_process.shared.stop()
        return findings

    def out_of_memory_advice(self, settings: RunSettings, n: int, train_every: int) -> str:
        """Return the advice to add to an out-of-memory error."""
        self.take_prediction(wait=True)
        try:
            estimator = self.estimator.with_options(train_every=train_every)
            settings = self._with_observed_padding(settings)
            target = estimator.estimate(settings, n).total * _SHARE_AFTER_RUNNING_OUT
            if self.limit:
                target = min(target, self.limit)
            hint = fit_advice.how_to_fit(estimator, settings, target)
        except Exception:
            hint = "`hf-freeze plan` says how many layers to freeze."
        return f"out of memory with {n} layers frozen. {hint}"


def _longest_eval_sample(eval_data: EvalData, if_unknown: int) -> int:
    """Return the length of the longest sample in any evaluation set, or 0 if there is no set."""
    if eval_data is None:
        return 0
    datasets = eval_data.values() if isinstance(eval_data, Mapping) else [eval_data]
    longest = 0
    for dataset in datasets:
        lengths = sequence_lengths(dataset, ROWS_FOR_A_SEARCH) or [if_unknown]
        longest = max(longest, max(lengths))
    return longest
