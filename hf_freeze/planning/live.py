"""Planning for a model that is already loaded, through a twin on the meta device."""

import random
import time
from collections.abc import Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from ..config.options import FreezeOptions
from ..config.settings import RunSettings
from ..engines import ranks
from ..findings import Finding, FreezeError, tell
from ..freezing.selection import Selection
from ..lint.memory_rules import offload
from ..schedule.side_loader import is_plain_dataset, random_state_kept
from ..storage.link import link_to
from ..text import cause, size, some
from . import advice, hardware, trace_process
from .estimate import CONTEXT_BYTES, Estimator, room_for_auto, roomy, without_offload
from .twin import estimator_for

# After a real out-of-memory error, aim at least this far below what was predicted for the run that failed.
_STEP_BELOW_FAILURE = 0.85
_ROOMY = 0.5
_SAMPLES, _SAMPLING_SECONDS = 500, 0.25


@dataclass
class LivePlanner:
    model: nn.Module
    dataset: Any
    options: FreezeOptions
    were_trainable: Collection[str]  # what we have frozen already, and would train at a smaller N
    device: torch.device

    def __post_init__(self) -> None:
        self.limit = hardware.memory_limit(self.options.gpu_memory, self.device.type == "cuda")
        self._prediction: Future[list[Finding]] | None = None
        self._is_closed, self._found_child = False, trace_process.shared.is_running

    @cached_property
    def estimator(self) -> Estimator:
        """It holds nothing of the live model, so it may be used while that trains."""
        seq_len = self.options.seq_len or max(self._lengths, default=0)
        if not seq_len:
            raise FreezeError(
                "The longest sequence cannot be read from the data set, which is streamed or not tokenized yet. "
                "Give it as seq_len= (--freeze_seq_len)."
            )
        estimator = estimator_for(self.model, self.were_trainable, self.options, seq_len, self._trace)
        estimator.limit = self.limit
        return estimator

    def _with_padding(self, settings: RunSettings) -> RunSettings:
        return replace(settings, padded=settings.padded and len(set(self._lengths)) != 1)

    @cached_property
    def _lengths(self) -> list[int]:
        if self.options.seq_len and not is_plain_dataset(self.dataset):
            return []  # reading it runs the user's code, and there is no need
        return sequence_lengths(self.dataset, exhaustive=self.options.is_auto and not self.options.seq_len)

    def _spaced(self, train_every: int) -> Estimator:
        return self.estimator.with_options(train_every=train_every)

    def room_to_spare(
        self, settings: RunSettings, selection: Selection, eval_data: Any, eval_batch: int
    ) -> float | None:
        """For streamed layers that backward crosses; negative if the run does not fit, and None if that is unknown.

        They stay for good, so the longest sample, the evaluation and all else on the device come first.
        """
        if not self.limit:
            return None
        try:
            estimator, settings = self._spaced(selection.train_every), self._with_padding(settings)
            estimator.seq_len = self.options.seq_len or max(sequence_lengths(self.dataset, exhaustive=True))
            # Tracing takes seconds, and cannot make room where the weights alone leave none.
            least = estimator.without_activations(settings, selection.n).total
            if (room := room_for_auto(settings, self.limit) - least) < 0:
                return room
            room = estimator.room_to_spare(settings, selection.n)
            sets = eval_data.values() if isinstance(eval_data, Mapping) else [eval_data] * (eval_data is not None)
            lengths = (max(sequence_lengths(data, exhaustive=True), default=estimator.seq_len) for data in sets)
            evaluation = estimator.more_to_evaluate(settings, selection.n, eval_batch * max(lengths, default=0))
            return min(room, max(0, room - evaluation - self._held_by_others()))
        except Exception as error:
            message = f"No frozen layer is kept on the device, as memory was not predicted. {cause(error)}"
            tell(Finding("stream", "note", message))
            return None

    def _held_by_others(self) -> int:
        """Such as a reference model, or another process."""
        if self.device.type != "cuda" or not self.limit:
            return 0
        ours = sum(weight.nbytes for weight in self.model.parameters() if weight.is_cuda)
        return max(0, self.limit - link_to(self.device).room(self.limit) - ours - CONTEXT_BYTES)

    def _trace(self, *arguments: Any) -> Any:
        if self._is_closed:
            raise RuntimeError("the run has ended")
        return trace_process.shared.trace(*arguments)

    def choose(self, settings: RunSettings) -> tuple[int, int]:
        """N and the spacing, for "auto". All ranks call it, and get the answer for the smallest card."""
        self.limit = min(filter(None, ranks.gather(self.limit)), default=None)
        return ranks.from_first_rank(lambda: self._least_that_fits(settings))

    def _least_that_fits(self, settings: RunSettings) -> tuple[int, int]:
        if self.limit is None:
            raise FreezeError("'auto' found no GPU to measure. Give gpu_memory= (--freeze_gpu_memory), or a number.")
        estimator, settings = self.estimator, self._with_padding(settings)
        n, train_every = estimator.choose(settings, room_for_auto(settings, self.limit))
        needed = estimator.with_options(train_every=train_every).estimate(settings, n).total
        if gaps := estimator.not_modelled(settings):
            tell(f"auto: the choice leaves out what is not modelled: {some(gaps, 9)}")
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
        """Whether the run fits, and what its offload is worth. Training does not wait for the answer."""
        try:
            estimator: Estimator | Exception = self._spaced(train_every)
            settings = self._with_padding(settings)
        except Exception as error:
            estimator = error
        thread = ThreadPoolExecutor(1, "hf_freeze")
        self._prediction = thread.submit(self._predict, estimator, settings, n)
        thread.shutdown(wait=False)
        # A run that ends has shown that it fits its own card, but not another that the user named.
        self._is_awaited = (
            bool(self.options.gpu_memory) or settings.offloaded("optimizer") or settings.offloaded("param")
        )

    def _predict(self, estimator: Estimator | Exception, settings: RunSettings, n: int) -> list[Finding]:
        assert self.limit is not None
        try:
            if isinstance(estimator, Exception):
                raise estimator
            rough = estimator.without_tracing()
            # With room to spare, no process is started.
            if rough.estimate(without_offload(settings), n).total < self.limit * _ROOMY:
                estimator = rough
            # What the ranks of other machines offload is not in this one's memory.
            host = hardware.host_memory() * ranks.world_size() // min(ranks.world_size(), ranks.on_this_machine())
            estimate, fix = estimator.estimate(settings, n), partial(advice.how_to_fit, estimator, settings, self.limit)
            # The run itself is about to settle a doubt, so that is only a note, and none if there is room.
            doubts, is_roomy = ("narrow-fit", "not-modelled"), estimate.total <= roomy(settings, self.limit)
            findings = [
                replace(finding, severity="note") if finding.code in doubts else finding
                for finding in advice.fit_findings(
                    estimator, settings, estimate, hardware.Machine(self.limit, host), fix
                )
                if not (is_roomy and finding.code in doubts)
            ]
            settings = replace(settings, offload_verdict=advice.offload_verdict(estimator, settings, n, self.limit))
        except Exception as error:
            findings = [Finding("does-not-fit", "note", f"Memory was not predicted. {cause(error)}")]
        return [*offload(settings), *findings]

    def take_prediction(self, wait: bool = False) -> list[Finding]:
        """Its findings, once."""
        if self._prediction is None or not (wait or self._prediction.done()):
            return []
        prediction, self._prediction = self._prediction, None
        return prediction.result()

    def close(self, finished: bool) -> list[Finding]:
        """Leaves no thread or process of the run's behind. Returns what there is still to say."""
        findings = self.take_prediction(wait=finished and self._prediction is not None and self._is_awaited)
        self._is_closed = True
        while self._prediction is not None and not self._prediction.done():
            trace_process.shared.stop()
            wait([self._prediction], timeout=0.05)
        if not self._found_child:
            trace_process.shared.stop()
        return findings

    def after_running_out(self, settings: RunSettings, n: int, train_every: int) -> str:
        self.take_prediction(wait=True)
        try:
            estimator, settings = self._spaced(train_every), self._with_padding(settings)
            below = estimator.estimate(settings, n).total * _STEP_BELOW_FAILURE
            hint = advice.how_to_fit(estimator, settings, min(below, self.limit or below))
        except Exception:
            hint = "`hf-freeze plan` says how many layers to freeze."
        return f"out of memory with {n} layers frozen. {hint}"


def sequence_lengths(dataset: Any, exhaustive: bool = False) -> list[int]:
    """Of a tokenized data set, or of the samples that a moment allows. Empty if unknown: a stream is never read."""
    if isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__len__"):
        return []
    lengths, deadline, everything = [], time.monotonic() + _SAMPLING_SECONDS, range(len(dataset))
    with random_state_kept():  # a data set may augment its samples
        for index in everything if exhaustive else random.Random(0).sample(everything, min(len(dataset), _SAMPLES)):
            sample = dataset[index]
            ids = sample.get("input_ids") if isinstance(sample, Mapping) else None
            if ids is None:
                return []
            lengths.append(ids.shape[-1] if hasattr(ids, "shape") else len(ids))
            if not exhaustive and time.monotonic() > deadline:
                break
    return lengths
