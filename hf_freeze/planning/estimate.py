"""Weights, engine and activations put together: memory for one run at any number of frozen layers."""

import copy
from collections.abc import Mapping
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
from ..freezing.experts import find_expert_blocks
from ..freezing.selection import Selection, Selector
from ..models.adapters import has_adapters
from ..models.tree import text_config
from ..storage.narrowing import AUTOCAST
from ..storage.storage_plan import LoadedWeights, StoragePlan, plan_storage
from ..storage.stream_plan import StreamPlan
from .activations import PACKED, Peak, Peaks, Step, Trace
from .fused_kernels import LIGER_MODELS
from .quantization import method_of, packed_size, packed_weights
from .states import StateBytes, Weight, checkpoint_bytes, engine_name, model_states, optimizer_family

# Measured on an H100: the CUDA context, and the median of what the allocator reserved beyond its tensors in 43 runs.
CONTEXT_BYTES = int(0.6 * 2**30)
ALLOCATOR_SHARE = 0.08
# A fit that leaves less of a GPU free is narrow: runs that were predicted at 95% have run out.
NARROW_MARGIN = 0.1
_LEAST_MARGIN = 0.05  # that "auto" leaves on any device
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


def roomy(settings: RunSettings, limit: float) -> float:
    """The most that a run can need without being a narrow fit."""
    return limit if settings.argument("use_cpu") else limit * (1 - NARROW_MARGIN)


def room_for_auto(settings: RunSettings, limit: float) -> float:
    return min(roomy(settings, limit), limit * (1 - _LEAST_MARGIN))


class Estimator:
    def __init__(
        self, model: nn.Module, loaded: LoadedWeights, options: FreezeOptions, seq_len: int, trace: Trace | None
    ) -> None:
        """`model` is on the meta device, in the dtype that it is loaded in. Without `trace`, estimates are rough."""
        self.peaks = Peaks(model, trace)
        self.limit: int | None = None  # of the device, which keeps as many streamed layers as it has room for
        self.model, self.loaded, self.options, self.seq_len = model, loaded, options, seq_len
        self.attention: str | None = None  # the implementation that was asked for
        self.quantization: Mapping[str, Any] | None = None
        self.packed: dict[str, float] = {}  # the bytes an element of quantized weights
        self._selectors = cache(lambda also: Selector(model, replace(options, also=also)))
        self._select = cache(lambda also, n, train_every: self._selectors(also).select(n, train_every))
        selector = self.selector
        units = {name: index for index, names in enumerate(selector.layers) for name in names}
        banks = tuple(f"{block.experts_path}." for block in find_expert_blocks(model, selector.stack))
        self.experts = {name for name in selector.weights if name.startswith(banks)}
        self._weight = cache(
            lambda name, size, trains: Weight(full_shape(selector.weights[name]), size, trains, units.get(name))
        )

    @property
    def selector(self) -> Selector:
        return self._selectors(self.options.also)

    def with_options(self, **changes: Any) -> "Estimator":
        """It shares all that has been traced."""
        other = copy.copy(self)
        other.options = replace(self.options, **changes)
        return other

    def quantized(self, described: Mapping[str, Any] | None) -> "Estimator":
        """Only frozen weights are packed: a layer that trains has to be loaded whole."""
        other = copy.copy(self)
        other.quantization, other.packed = described, packed_weights(self.model, described, self.experts)
        return other

    @property
    def liger_applies(self) -> bool:
        return getattr(getattr(self.model, "config", None), "model_type", None) in LIGER_MODELS

    def not_modelled(self, settings: RunSettings) -> list[str]:
        """What may make the run need less than its estimate, or more. Ask after estimating."""
        gaps = {
            "torch.compile": settings.compiles,
            f"the optimizer {settings.argument('optim')}": not optimizer_family(settings.argument("optim")),
            "offloaded activations": settings.checkpointing_keywords.get("offload"),
            "Liger on this architecture": settings.argument("use_liger_kernel") and not self.liger_applies,
            f"this model's activations, which could not be traced ({self.peaks.failure})": self.peaks.failure,
        }
        if self.quantization is not None and packed_size(self.quantization) is None:
            gaps[f"{method_of(self.quantization)} quantization"] = True
        return [*settings.not_modelled, *(name for name, applies in gaps.items() if applies)]

    def without_tracing(self) -> "Estimator":
        other = copy.copy(self)
        other.peaks = Peaks(self.model, None)
        return other

    def select(self, n: int) -> Selection:
        return self._select(self.options.also, n, self.options.train_every)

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
        fitting = (k for k in range(1, widest) if self.with_options(train_every=k).fits(settings, n, limit))
        return n, next(fitting, widest)

    def choices(self) -> list[int]:
        """Every n that leaves a layer to train."""
        return [n for n in range(self.selector.stack.depth) if self.select(n).trainable]

    def smallest_fit(self, settings: RunSettings, limit: float) -> int | None:
        return next((n for n in self.choices() if self.fits(settings, n, limit)), None)

    def fits(self, settings: RunSettings, n: int, limit: float) -> bool:
        """Nothing is traced for a run whose weights and optimizer alone are too large."""
        return self.without_activations(settings, n).total <= limit and self.estimate(settings, n).total <= limit

    def without_activations(self, settings: RunSettings, n: int) -> Estimate:
        storage = plan_storage(self.loaded, self.select(n), self.options, settings)
        return self._estimate(settings, n, storage, Peak(0, 0, 0))

    def room_to_spare(self, settings: RunSettings, n: int) -> float:
        """With no layer kept that could be streamed."""
        least = self._estimate(settings, n, plan_storage(self.loaded, self.select(n), self.options, settings))
        return (room_for_auto(settings, self.limit or 0) - least.total) / (1 + ALLOCATOR_SHARE)

    def more_to_evaluate(self, settings: RunSettings, n: int, tokens: int) -> float:
        """What a batch of so many tokens needs beyond a training step. Its logits are most of that."""
        trained = self.seq_len * settings.argument("per_device_train_batch_size")
        unfused = replace(settings.with_arguments(use_liger_kernel=False), chunked_loss=False)
        whole, in_training = (self.estimate(each, n).parts["logits"] for each in (unfused, settings))
        return max(0, whole * tokens / trained - in_training)

    def storage(self, settings: RunSettings, n: int) -> StoragePlan:
        plan = partial(plan_storage, self.loaded, self.select(n), self.options, settings)
        least = plan()
        return plan(self.room_to_spare(settings, n)) if least.stream.crossed and self.limit else least

    def estimate(self, settings: RunSettings, n: int) -> Estimate:
        return self._estimate(settings, n, self.storage(settings, n))

    def _estimate(self, settings: RunSettings, n: int, storage: StoragePlan, step: Peak | None = None) -> Estimate:
        selection, stream = self.select(n), storage.stream
        stored, computed = self._dtypes(settings, selection, storage)
        trainable = set(selection.trainable)
        packed = {name: size for name, size in self.packed.items() if name not in trainable}
        weights = [
            self._weight(name, packed.get(name, dtype.itemsize), name in trainable) for name, dtype in stored.items()
        ]
        computed = computed | dict.fromkeys(packed, PACKED)
        states = model_states(
            weights, settings, getattr(text_config(self.model), "hidden_size", 0), selection.first_crossed
        )
        states.frozen_weights -= stream.n_bytes
        states.gathered_layers += stream.in_transit
        step = step or self._peak(settings, selection, computed, states.gradient_share, storage.autocast)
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
        active = sum(self.loaded.sizes[name] * (share if name in self.experts else 1) for name in names)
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
        batch_size = settings.argument("per_device_train_batch_size")
        by_liger = settings.argument("use_liger_kernel") and self.liger_applies
        needs_mask = self.attention in (None, "sdpa", "eager")  # the other kernels take the samples' lengths
        step = Step(
            batch_size,
            self.seq_len,
            autocast,
            narrowed=engine in ("one process", "DDP"),
            checkpointed=settings.checkpoint_pattern,
            on_gpu=not settings.argument("use_cpu"),
            has_flash_attention=not (settings.old_gpu and needs_mask),
            padded=settings.padded and batch_size > 1 and needs_mask,
            fused_loss=settings.fused_loss if by_liger or settings.chunked_loss else None,
            liger_layers=by_liger,
        )
        return self.peaks.peak(step, selection, dtypes, share)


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
