"""Weights, engine and activations put together: memory for one run at any number of frozen layers."""

import copy
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from ..checkpoints.slim import why_not_slim
from ..config.options import FreezeOptions
from ..config.parsing import AUTO, layer_count
from ..config.settings import RunSettings
from ..engines.tensors import full_shape
from ..freezing.selection import Selection, Selector
from ..models.adapters import has_adapters
from ..models.tree import text_config
from ..prefix.narrowing import AUTOCAST
from ..prefix.storage_plan import LoadedWeights, StoragePlan, plan_storage
from ..prefix.stream_plan import StreamPlan
from .activations import Peak, Peaks, Step, Trace
from .states import StateBytes, Weight, checkpoint_bytes, engine_name, model_states

# Assumed, not measured: the CUDA context with its libraries, and what the caching allocator loses to fragmentation.
CONTEXT_BYTES = 2**30
ALLOCATOR_SHARE = 0.05
# "auto" leaves this share of the card free, for what the estimate does not know.
AUTO_MARGIN = 0.05
# Measured on an H100: 550 TFLOPS in a layer, and 51 GB/s from pinned memory. A run measures its own.
FLOPS_PER_LINK_BYTE = 11_000


@dataclass(frozen=True)
class Estimate:
    n: int
    train_every: int
    parts: dict[str, int]  # each at its largest; they are not all there at once
    peak_tensor_bytes: int
    overhead_bytes: int
    host_bytes: int  # of all ranks together
    checkpoint_bytes: int
    trainable_parameters: int
    streamed_bytes: int  # of each rank; they take the host's memory only where it has room to pin them
    visit_tokens: int

    @property
    def total(self) -> int:
        return self.peak_tensor_bytes + self.overhead_bytes


class Estimator:
    def __init__(
        self, model: nn.Module, loaded: LoadedWeights, options: FreezeOptions, seq_len: int, trace: Trace | None
    ) -> None:
        """`model` is on the meta device, in the dtype that it is loaded in. Without `trace`, estimates are rough."""
        self.peaks = Peaks(model, trace)
        self.limit: int | None = None  # of the device, which keeps as many streamed layers as it has room for
        self.model, self.loaded, self.options, self.seq_len = model, loaded, options, seq_len
        self.selector = selector = Selector(model, options)
        self._select = cache(selector.select)
        units = {name: index for index, names in enumerate(selector.layers) for name in names}
        self._weight = cache(
            lambda name, size, trains: Weight(full_shape(selector.weights[name]), size, trains, units.get(name))
        )

    def with_options(self, **changes: Any) -> "Estimator":
        """It shares all that has been traced."""
        other = copy.copy(self)
        other.options = replace(self.options, **changes)
        return other

    def without_tracing(self) -> "Estimator":
        other = copy.copy(self)
        other.peaks = Peaks(self.model, None)
        return other

    def select(self, n: int) -> Selection:
        return self._select(n, self.options.train_every)

    def choose(self, settings: RunSettings, limit: float) -> tuple[int, int]:
        """N and the spacing, with the least that fits in place of "auto". If nothing does, the most."""
        n, train_every, stack = self.options.n, self.options.train_every, self.selector.stack
        if isinstance(train_every, int) and n == AUTO:
            fewest = self.smallest_fit(settings, limit)
            return max(self.choices(), default=0) if fewest is None else fewest, train_every
        n = stack.depth // 4 if n == AUTO else layer_count(n, stack.depth, stack.path)
        if isinstance(train_every, int):
            return n, train_every
        widest = max(1, stack.depth - n)
        fitting = (k for k in range(1, widest) if self.with_options(train_every=k).estimate(settings, n).total <= limit)
        return n, next(fitting, widest)

    def choices(self) -> list[int]:
        """Every n that leaves a layer to train."""
        return [n for n in range(self.selector.stack.depth) if self.select(n).trainable]

    def smallest_fit(self, settings: RunSettings, limit: float) -> int | None:
        return next((n for n in self.choices() if self.estimate(settings, n).total <= limit), None)

    def room_to_spare(self, settings: RunSettings, n: int) -> float:
        """With no layer kept that could be streamed."""
        least = self._estimate(settings, n, plan_storage(self.loaded, self.select(n), self.options, settings))
        return ((self.limit or 0) * (1 - AUTO_MARGIN) - least.total) / (1 + ALLOCATOR_SHARE)

    def more_to_evaluate(self, settings: RunSettings, n: int, tokens: int) -> float:
        """What a batch of so many tokens needs beyond a training step. Its logits are most of that."""
        trained = self.seq_len * settings.argument("per_device_train_batch_size")
        return max(0, self.estimate(settings, n).parts["logits"] * (tokens / trained - 1))

    def storage(self, settings: RunSettings, n: int) -> StoragePlan:
        plan = partial(plan_storage, self.loaded, self.select(n), self.options, settings)
        least = plan()
        return plan(self.room_to_spare(settings, n)) if least.stream.crossed and self.limit else least

    def estimate(self, settings: RunSettings, n: int) -> Estimate:
        return self._estimate(settings, n, self.storage(settings, n))

    def _estimate(self, settings: RunSettings, n: int, storage: StoragePlan) -> Estimate:
        selection, stream = self.select(n), storage.stream
        stored, computed = self._dtypes(settings, selection, storage)
        trainable = set(selection.trainable)
        weights = [self._weight(name, dtype.itemsize, name in trainable) for name, dtype in stored.items()]
        states = model_states(weights, settings, getattr(text_config(self.model), "hidden_size", 0))
        states.frozen_weights -= stream.n_bytes
        states.gathered_layers += stream.in_transit
        step = self._peak(settings, selection, computed, states.gradient_share, storage.autocast)
        parts = {name: int(size) for name, size in vars(states).items() if name not in ("gradient_share", "on_host")}
        resident = sum(parts.values()) - states.gradients - states.optimizer_step
        in_backward = step.total + (0 if states.gradient_share and self.peaks.are_traced else states.gradients)
        peak = int(resident + max(in_backward, states.gradients + states.optimizer_step))
        on_gpu = not settings.argument("use_cpu")
        slim = self.options.slim_checkpoints and not why_not_slim(self.model, settings)
        return Estimate(
            n=n,
            train_every=selection.train_every,
            parts={**parts, "activations": step.activations, "logits": step.logits},
            peak_tensor_bytes=peak,
            overhead_bytes=int(CONTEXT_BYTES + ALLOCATOR_SHARE * peak) if on_gpu else 0,
            host_bytes=_host_bytes(states, settings),
            checkpoint_bytes=checkpoint_bytes(weights, settings, slim or has_adapters(self.model)),
            trainable_parameters=selection.trainable_parameters,
            streamed_bytes=stream.n_bytes,
            visit_tokens=self._visit_tokens(stream) if stream.in_transit else 0,
        )

    def _visit_tokens(self, stream: StreamPlan) -> int:
        """A copy moves every expert, and a token computes with a few."""
        config, names = (
            text_config(self.model),
            [name for part in stream.parts if part.layer is not None for name in part.names],
        )
        counts = (getattr(config, key, None) for key in ("num_local_experts", "num_experts", "n_routed_experts"))
        chosen, experts = getattr(config, "num_experts_per_tok", None), next(filter(None, counts), None)
        share = chosen / experts if isinstance(chosen, int) and isinstance(experts, int) else 1
        active = sum(self.loaded.sizes[name] * (share if "experts" in name.split(".") else 1) for name in names)
        n_bytes = sum(self.loaded.sizes[name] * self.loaded.dtypes[name].itemsize for name in names)
        return round(FLOPS_PER_LINK_BYTE * n_bytes / (2 * active))

    def _dtypes(
        self, settings: RunSettings, selection: Selection, storage: StoragePlan
    ) -> tuple[dict[str, torch.dtype], ...]:
        """The dtype that each weight is stored in, and the one that it is computed with."""
        stored = self.loaded.dtypes | storage.dtypes | dict.fromkeys(storage.masters, torch.float32)
        narrow, engine = AUTOCAST.get(settings.precision or ""), engine_name(settings)
        if narrow is None or engine in ("one process", "DDP"):
            return stored, stored
        cast = {name: narrow if dtype.is_floating_point else dtype for name, dtype in stored.items()}
        return stored | dict.fromkeys(selection.trainable, torch.float32) if engine == "FSDP" else cast, cast

    def _peak(
        self,
        settings: RunSettings,
        selection: Selection,
        dtypes: dict[str, torch.dtype],
        share: float,
        own_autocast: torch.dtype | None,
    ) -> Peak:
        engine = engine_name(settings)
        autocast = None if engine.startswith("ZeRO") else AUTOCAST.get(settings.precision or "")
        autocast = autocast or own_autocast
        narrowed, on_gpu = engine in ("one process", "DDP"), not settings.argument("use_cpu")
        step = Step(
            settings.argument("per_device_train_batch_size"),
            self.seq_len,
            autocast,
            narrowed,
            settings.checkpointing,
            on_gpu,
        )
        return self.peaks.peak(step, settings.precision, selection, dtypes, share)


def without_offload(settings: RunSettings) -> RunSettings:
    def cleaned(block: object) -> dict[str, object]:
        return {key: value for key, value in block.items() if "offload" not in key} if isinstance(block, dict) else {}

    if settings.fsdp is not None:
        return replace(settings, fsdp=cleaned(dict(settings.fsdp)))
    if (config := settings.deepspeed) is None:
        return settings
    return replace(settings, deepspeed={**config, "zero_optimization": cleaned(config.get("zero_optimization"))})


def _host_bytes(states: StateBytes, settings: RunSettings) -> int:
    kinds = {name: "param" if "weights" in name else "optimizer" for name in states.on_host}
    in_memory = (name for name, kind in kinds.items() if "nvme" not in settings.offloads(kind).values())
    return int(sum(states.on_host[name] for name in in_memory) * (settings.world_size or 1))
