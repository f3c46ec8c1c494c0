"""Planning for a model that is already loaded, through a twin on the meta device."""

import copy
import random
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from ..config.options import FreezeOptions
from ..config.parsing import AUTO
from ..config.settings import OffloadVerdict, RunSettings
from ..engines import ranks
from ..engines.tensors import full_shape
from ..findings import Finding, FreezeError, tell
from ..models.torch_internals import clear_forward_hooks
from ..models.tree import parameters_by_name
from ..prefix.storage_plan import LoadedWeights
from ..text import cause, size
from . import advice, hardware
from .estimate import AUTO_MARGIN, Estimator

# After a real out-of-memory error, aim at least this far below what was predicted for the run that failed.
_STEP_BELOW_FAILURE = 0.85


@dataclass
class LivePlanner:
    model: nn.Module
    dataset: Any
    options: FreezeOptions
    were_trainable: Collection[str]  # what we have frozen already, and would train at a smaller N
    device: torch.device

    def __post_init__(self) -> None:
        self.limit = hardware.memory_limit(self.options.gpu_memory, self.device.type == "cuda")

    @cached_property
    def estimator(self) -> Estimator:
        most = None if self.options.n == AUTO else 500
        seq_len = self.options.seq_len or max(sequence_lengths(self.dataset, most), default=0)
        if not seq_len:
            raise FreezeError(
                "The longest sequence cannot be read from the data set, which is streamed or not tokenized yet. "
                "Give it as seq_len= (--freeze_seq_len)."
            )
        loaded = LoadedWeights.in_memory(self.model, self.device)
        return Estimator(_meta_twin(self.model, loaded, self.were_trainable), loaded, self.options, seq_len)

    def choose_n(self, settings: RunSettings) -> int:
        """For "auto". All ranks call it, and get the answer for the smallest card."""
        self.limit = min(filter(None, ranks.gather(self.limit)), default=None)
        return ranks.from_first_rank(lambda: self._fewest_that_fit(settings))

    def _fewest_that_fit(self, settings: RunSettings) -> int:
        if self.limit is None:
            raise FreezeError("'auto' found no GPU to measure. Give gpu_memory= (--freeze_gpu_memory), or a number.")
        estimator = self.estimator
        n = estimator.smallest_fit(settings, self.limit * (1 - AUTO_MARGIN))
        needed = size(estimator.estimate(settings, max(estimator.choices(), default=0) if n is None else n).total)
        if n is None:
            raise FreezeError(
                f"'auto' found no number of frozen layers that fits {size(self.limit)} with {AUTO_MARGIN:.0%} to "
                f"spare: all but one frozen needs {needed}. `hf-freeze plan` lists the other ways to fit."
            )
        tell(f"auto: {n} frozen layers need {needed} of {size(self.limit)}, at {estimator.seq_len} tokens a sample")
        return n

    def judge(self, settings: RunSettings, n: int) -> tuple[OffloadVerdict | None, list[Finding]]:
        if self.limit is None:
            return None, []
        try:
            estimator = self.estimator
            # What the ranks of other machines offload is not in this one's memory.
            host = hardware.host_memory() * ranks.world_size() // min(ranks.world_size(), ranks.on_this_machine())
            findings = list(advice.fit_findings(estimator, settings, estimator.estimate(settings, n), self.limit, host))
            return advice.offload_verdict(estimator, settings, n, self.limit), findings
        except Exception as error:
            return None, [Finding("does-not-fit", "note", f"Memory was not predicted. {cause(error)}")]

    def after_running_out(self, settings: RunSettings, n: int) -> str:
        try:
            below = self.estimator.estimate(settings, n).total * _STEP_BELOW_FAILURE
            hint = advice.how_to_fit(self.estimator.smallest_fit(settings, min(below, self.limit or below)))
        except Exception:
            hint = "`hf-freeze plan` says how many layers to freeze."
        return f"out of memory with {n} layers frozen. {hint}"


def _meta_twin(model: nn.Module, loaded: LoadedWeights, were_trainable: Collection[str]) -> nn.Module:
    stand_ins: dict[int, Any] = {}
    for buffer in model.buffers():
        stand_ins[id(buffer)] = torch.empty(buffer.shape, dtype=buffer.dtype, device="meta")
    for name, weight in parameters_by_name(model).items():
        empty = torch.empty(full_shape(weight), dtype=loaded.dtypes[name], device="meta")
        stand_ins[id(weight)] = nn.Parameter(empty, requires_grad=weight.requires_grad or name in were_trainable)
    twin = copy.deepcopy(model, stand_ins)
    for module in twin.modules():
        # Hooks, and a forward that was set on the instance, may still act on the real model.
        clear_forward_hooks(module)
        vars(module).pop("forward", None)
        # A flash kernel cannot be traced, and holds what SDPA does.
        if "flash" in str(getattr(getattr(module, "config", None), "_attn_implementation", "")):
            module.config._attn_implementation = "sdpa"
    return twin


def sequence_lengths(dataset: Any, most: int | None = None) -> list[int]:
    """Of a tokenized data set, or of `most` samples spread over it. Empty if unknown: a stream is never read."""
    if isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__len__"):
        return []
    lengths = []
    with _random_state_kept():
        for index in range(0, len(dataset), max(1, len(dataset) // most) if most else 1):
            sample = dataset[index]
            ids = sample.get("input_ids") if isinstance(sample, Mapping) else None
            if ids is None:
                return []
            lengths.append(ids.shape[-1] if hasattr(ids, "shape") else len(ids))
    return lengths


@contextmanager
def _random_state_kept() -> Iterator[None]:
    """Reading a data set that augments its samples must not change the run."""
    with ExitStack() as undo, torch.random.fork_rng(devices=[]):
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        yield
