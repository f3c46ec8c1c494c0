"""Weights, engine and activations put together: memory for one run at any number of frozen layers."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import nn

from ...checkpoints.saving.slim_saves import why_not_slim
from ...config.model_loading import Loading
from ...config.options import FreezeOptions
from ...config.settings import RunSettings
from ...engines.tensors import full_shape
from ...freezing.experts import find_expert_blocks
from ...freezing.selection import Selection, Selector
from ...models.adapters import has_adapters
from ...models.quantizers import method_of
from ...models.tree import modules_by_path, text_config
from ...storage.choose_storage import LoadedWeights, plan_storage, why_trained_layers_stay, with_trained_on_host
from ...storage.narrowing import AUTOCAST
from ...storage.storage_plan import StoragePlan
from ..times.tokens_per_copy import tokens_to_hide_copy
from ..tracing.fused_kernels import LIGER_MODELS
from ..tracing.operations import Work
from ..tracing.rough_operations import rough_work
from .activation_peak import PACKED, Peak, Peaks, Step, Trace
from .framework_bytes import bytes_while_loading, loads_onto_gpu, reference_bytes
from .memory_margins import streaming_limit
from .model_states import checkpoint_bytes, engine_name, host_bytes, model_states
from .optimizer_bytes import optimizer_family, step_temporaries, stepping_in_parts_bytes
from .quantized_bytes import packed_size, packed_weights
from .state_bytes import StateBytes, Weight
from .trained_on_host import LEAST_SHARE_TO_MOVE, HostTraining, move_to_host, round_trip_bytes, training_bytes

# Measured on an H100: the CUDA context, and the median of what the allocator reserved beyond its tensors in 43 runs.
CONTEXT_BYTES = int(0.6 * 2**30)
ALLOCATOR_SHARE = 0.08
_ENGINES_THAT_KEEP_DTYPES = ("one process", "DDP")
_NO_PEAK = Peak(0, 0, 0)


@dataclass(frozen=True)
class Estimate:
    """The predicted memory of one run, in bytes on each device unless noted."""

    n: int
    train_every: int
    parts: dict[str, int]  # each at its largest; they are not all there at once
    peak_tensor_bytes: int
    overhead_bytes: int
    host_bytes: int  # of all ranks together
    checkpoint_bytes: int
    trainable_parameters: int
    streamed_bytes: int  # of each rank; they take the host's memory only where it has room to pin them
    visit_tokens: int  # how many a streamed layer must compute to hide the time of its copy to the GPU
    loading_bytes: int  # what the framework puts on the GPU before we see the model; the peak is at least this

    @property
    def total(self) -> int:
        """The peak of the tensors, and the overhead."""
        return self.peak_tensor_bytes + self.overhead_bytes


class Estimator:
    """Estimates one model's memory for any settings and any number `n` of frozen layers.

    `model` is on the meta device, in the dtype that it is loaded in. Without `trace`, estimates are rough.
    """

    def __init__(
        self, model: nn.Module, loaded: LoadedWeights, options: FreezeOptions, seq_len: int, trace: Trace | None
    ) -> None:
        self.model = model
        self.loaded = loaded
        self.options = options
        self.seq_len = seq_len
        self.peaks = Peaks(model, trace)
        # Whoever creates the estimator sets these afterwards.
        self.limit: int | None = None  # the device's bytes; it keeps as many streamed layers as it has room for
        self.loading = Loading()
        self.quantization: Mapping[str, Any] | None = None
        # Bytes per element as each weight is copied to the device, where that is known to differ from its final form.
        self.stored: Mapping[str, float] = {}

        # Copies of this estimator share these caches, so each is keyed by the options that a copy may change.
        self._selectors = cache(lambda also: Selector(model, replace(options, also=also)))
        self._selections = cache(lambda also, n, train_every: self._selectors(also).select(n, train_every))
        self._weight = cache(self._describe_weight)

        selector = self.selector
        self._layer_of: dict[str, int] = {}  # a layer's index, by the name of each of its weights
        for index, names in enumerate(selector.layers):
            self._layer_of.update(dict.fromkeys(names, index))
        # `experts` are the names of the weights of all mixture-of-experts experts.
        expert_prefixes = tuple(f"{block.experts_path}." for block in find_expert_blocks(model, selector.stack))
        self.experts = {name for name in selector.weights if name.startswith(expert_prefixes)}
        embeddings = [module for module in modules_by_path(model).values() if isinstance(module, nn.Embedding)]
        self._embedding_ids = {id(weight) for module in embeddings for weight in module.parameters()}

    @property
    def selector(self) -> Selector:
        """The selector for the current options."""
        return self._selectors(self.options.also)

    @property
    def packed(self) -> Mapping[str, float]:
        """The bytes per element of each quantized weight, by name."""
        return self.loaded.packed

    def stored_bytes(self, names: Iterable[str]) -> int:
        """What these weights take on the host or in their files, and so what a copy of them moves."""
        loaded, total = self.loaded, 0.0
        for name in names:
            item_size = self.packed.get(name) or self.stored.get(name) or loaded.dtypes[name].itemsize
            total += loaded.sizes[name] * item_size
        return int(total)

    @property
    def liger_applies(self) -> bool:
        """Whether Liger has kernels for this architecture."""
        config = getattr(self.model, "config", None)
        return getattr(config, "model_type", None) in LIGER_MODELS

    def with_options(self, **changes: Any) -> "Estimator":
        """Return a copy with other freezing options. It shares all that has been traced."""
        other = copy.copy(self)
        other.options = replace(self.options, **changes)
        return other

    def quantized(self, quantization: Mapping[str, Any] | None) -> "Estimator":
        """Return a copy for the model as this quantization_config would load it."""
        other = copy.copy(self)
        other.quantization = quantization
        other.loaded = copy.copy(self.loaded)
        other.loaded.packed = packed_weights(self.model, quantization, self.experts)
        return other

    def without_tracing(self) -> "Estimator":
        """Return a copy that takes activations from the rough formula."""
        other = copy.copy(self)
        other.peaks = Peaks(self.model, None)
        return other

    def not_modelled(self, settings: RunSettings) -> list[str]:
        """List what may make the run need less than its estimate, or more. Ask after estimating."""
        gaps = list(settings.not_modelled)
        if settings.compiles:
            gaps.append("torch.compile")
        if not optimizer_family(settings.argument("optim")):
            gaps.append(f"the optimizer {settings.argument('optim')}")
        if settings.checkpointing_keywords.get("offload"):
            gaps.append("offloaded activations")
        if settings.argument("use_liger_kernel") and not self.liger_applies:
            gaps.append("Liger on this architecture")
        if self.peaks.failure:
            gaps.append(f"this model's activations, which could not be traced ({self.peaks.failure})")
        if self.quantization is not None and packed_size(self.quantization) is None:
            gaps.append(f"{method_of(self.quantization)} quantization")
        return gaps

    def select(self, n: int) -> Selection:
        """Return what is frozen and what trains with `n` layers frozen."""
        return self._selections(self.options.also, n, self.options.train_every)

    def choices(self) -> list[int]:
        """List every n that leaves something to train."""
        return [n for n in range(self.selector.stack.depth) if self.select(n).trainable]

    def fits(self, settings: RunSettings, n: int, limit: float) -> bool:
        """Whether the run needs at most `limit` bytes on each device."""
        if self.without_activations(settings, n).total > limit:
            return False  # with no need for a trace
        return self.estimate(settings, n).total <= limit

    def fits_host(self, settings: RunSettings, host: int | None, n: int) -> bool:
        """Whether a host of so many bytes, if that is known, can hold what the run offloads or trains there."""
        if not host:
            return True
        if self.without_activations(settings, n).host_bytes > host:
            return False  # with no need for a trace
        return not self.options.stream_weights or self.estimate(settings, n).host_bytes <= host

    def estimate(self, settings: RunSettings, n: int) -> Estimate:
        """Estimate the run's memory."""
        return self._estimate(settings, n, self.storage(settings, n))

    def work(self, settings: RunSettings, n: int) -> Work:
        """Return the operations of one micro-batch, from the trace that the estimate has."""
        selection, storage = self.select(n), self.storage(settings, n)
        step = self._step(settings, storage)
        dtypes = self._compute_dtypes(_weight_dtypes(self.loaded, settings, selection, storage), selection)
        traced = self.peaks.work(step, selection, dtypes)
        return traced or rough_work(self.model, self.selector, self.experts, selection, step, step.item_size(dtypes))

    def _compute_dtypes(self, dtypes: "_Dtypes", selection: Selection) -> dict[str, torch.dtype]:
        """Return the dtype that each weight is traced with."""
        return dtypes.computed | dict.fromkeys(self.packed.keys() - selection.trainable, PACKED)

    def without_activations(self, settings: RunSettings, n: int) -> Estimate:
        """Estimate a lower bound that needs no trace, by leaving out activations and logits."""
        resident = self._smallest_storage(settings, n)
        estimate = self._estimate(settings, n, resident, _NO_PEAK)
        if not self._may_stream_trained(settings, n, resident):
            return estimate
        streamed = self._estimate(settings, n, self._with_trained_on_host(resident, n, 0), _NO_PEAK)
        # The least that the host takes is for what the device cannot hold even now.
        on_host = max(0, estimate.total - (self.limit or 0)) / (1 + ALLOCATOR_SHARE)
        return replace(min(estimate, streamed, key=attrgetter("total")), host_bytes=int(on_host))

    def with_all_trained_on_device(self, settings: RunSettings, n: int) -> Estimate:
        """Estimate the run as it would be if only frozen weights could be streamed."""
        return self._estimate(settings, n, self._smallest_storage(settings, n))

    def room_to_spare(self, settings: RunSettings, n: int) -> float:
        """Return the bytes left for more tensors on the device, with all frozen layers streamed. May be negative."""
        smallest = self._smallest_storage(settings, n)
        room = self._room_beside(settings, n, smallest)
        # With all layers kept there is no sweep. And one that is narrowed could not go back, should sweeps end.
        is_narrowed = bool(self.loaded.narrowable) and settings.precision is not None and self.options.store_16bit
        if room > 0 and settings.is_swept and (is_narrowed or not smallest.stream.keeping(room).crossed):
            return max(0, self.room_to_spare(replace(settings, is_admitted=False), n))
        return room

    def _room_beside(self, settings: RunSettings, n: int, storage: StoragePlan, peak: Peak | None = None) -> float:
        needed = self._estimate(settings, n, storage, peak).total
        return (streaming_limit(settings, self.limit or 0) - needed) / (1 + ALLOCATOR_SHARE)

    def trained_layers_kept(self, settings: RunSettings, n: int, set_aside: Callable[[], float] = float) -> int | None:
        """Return how many trainable layers stay on the device, or None if all that trains does, with all its state.

        `set_aside` gives the bytes that layers must leave free, if not all fit.
        """
        resident = self._smallest_storage(settings, n)
        if not self._may_stream_trained(settings, n, resident):
            return None
        if self._room_beside(settings, n, resident, _NO_PEAK) >= 0 and self._room_beside(settings, n, resident) >= 0:
            return None
        streamed = self._with_trained_on_host(resident, n, 0)
        if not streamed.stream.trained or self._room_beside(settings, n, streamed, _NO_PEAK) <= 0:
            return 0
        # A layer cannot leave in mid-run with its state, so there has to be room even if sweeps end.
        room = self._room_beside(replace(settings, is_admitted=False), n, streamed) - set_aside()
        largest = self._trainable(max(streamed.stream.trained, key=attrgetter("n_bytes")).names, streamed)
        cost = training_bytes(largest, settings.argument("optim"))
        if not streamed.rounded:
            cost += int(step_temporaries(settings, largest))
        return max(0, int(room // cost))

    def host_training(self, settings: RunSettings, n: int, trained_kept: int | None) -> HostTraining:
        """Return what is on the host of all that trains, with so many trainable layers on the device."""
        return self._on_host(settings, self._with_trained_on_host(self._smallest_storage(settings, n), n, trained_kept))

    def _may_stream_trained(self, settings: RunSettings, n: int, resident: StoragePlan) -> bool:
        if not (self.options.stream_weights and self.limit) or why_trained_layers_stay(settings):
            return False
        movable = self._on_host(settings, self._with_trained_on_host(resident, n, 0))
        return movable.n_bytes > LEAST_SHARE_TO_MOVE * self.limit

    def _with_trained_on_host(self, storage: StoragePlan, n: int, trained_kept: int | None) -> StoragePlan:
        return with_trained_on_host(storage, self.loaded, self.select(n), trained_kept)

    def _on_host(self, settings: RunSettings, storage: StoragePlan) -> HostTraining:
        weights = self._trainable(storage.stream.trained_names, storage)
        return HostTraining(weights, self._trainable(storage.stream.waiting_state, storage), settings.argument("optim"))

    def _trainable(self, names: Iterable[str], storage: StoragePlan) -> list[Weight]:
        return [self._weight(name, storage.dtypes.get(name, self.loaded.dtypes[name]).itemsize, True) for name in names]

    def more_to_evaluate(self, settings: RunSettings, n: int, tokens: int) -> float:
        """Return the bytes that an evaluation batch of `tokens` tokens needs beyond a training step.

        Only logits are compared. Evaluation is taken to build them all, even if training uses a fused loss.
        """
        training_tokens = self.seq_len * settings.sequences_per_batch
        without_fused_loss = replace(settings.with_arguments(use_liger_kernel=False), chunked_loss=False)
        full_logits = self.estimate(without_fused_loss, n).parts["logits"]
        training_logits = self.estimate(settings, n).parts["logits"]
        return max(0, full_logits * tokens / training_tokens - training_logits)

    def storage(self, settings: RunSettings, n: int) -> StoragePlan:
        """Return how the weights are stored with `n` layers frozen: in which dtypes, and which are streamed."""
        smallest = self._smallest_storage(settings, n)
        if (trained_kept := self.trained_layers_kept(settings, n)) is not None:
            return self._with_trained_on_host(smallest, n, trained_kept)
        if smallest.stream.crossed and self.limit:
            # A streamed layer that backward passes through is copied twice a step, so spare VRAM goes to keeping those.
            spare_bytes = self.room_to_spare(settings, n)
            return plan_storage(self.loaded, self.select(n), self.options, settings, spare_bytes)
        return smallest

    def _smallest_storage(self, settings: RunSettings, n: int) -> StoragePlan:
        """Plan the weights' storage with no frozen layer kept on the device that could be streamed."""
        return plan_storage(self.loaded, self.select(n), self.options, settings)

    def _estimate(self, settings: RunSettings, n: int, storage: StoragePlan, peak: Peak | None = None) -> Estimate:
        """Estimate the run's memory under this storage plan. The step's `peak` is worked out unless it is given."""
        selection = self.select(n)
        dtypes = _weight_dtypes(self.loaded, settings, selection, storage)
        trainable = set(selection.trainable)
        # Only frozen weights are packed: a layer that trains has to be loaded whole.
        packed = {name: item_size for name, item_size in self.packed.items() if name not in trainable}
        weights = []
        for name, dtype in dtypes.stored.items():
            weights.append(self._weight(name, packed.get(name, dtype.itemsize), name in trainable))

        hidden_size = getattr(text_config(self.model), "hidden_size", 0)
        states = model_states(weights, settings, hidden_size, selection.first_crossed)
        on_host = self._on_host(settings, storage)
        if storage.rounded:
            rounded = self._trainable(storage.rounded, storage)
            states.optimizer_step = stepping_in_parts_bytes(settings, rounded, on_host.part_size)
        elif on_host.n_bytes:
            as_usual = trainable.difference(storage.stream.trained_names, storage.stream.waiting_state)
            states.optimizer_step = step_temporaries(settings, self._trainable(as_usual, storage))
        if on_host.n_bytes:
            move_to_host(states, on_host)
            # The layers in transit have left by then.
            states.optimizer_step += round_trip_bytes(settings, on_host)
            states.optimizer_step = max(0, states.optimizer_step - storage.stream.in_transit)
        states.frozen_weights -= storage.stream.n_bytes
        states.gathered_layers += storage.stream.in_transit
        states.reference_model = reference_bytes(self.loaded, self.loading, settings, selection.trainable)
        if peak is None:
            step, compute_dtypes = self._step(settings, storage), self._compute_dtypes(dtypes, selection)
            if storage.stream.is_swept_backward(settings):
                states.gradient_share = 0  # the earlier micro-batches of each layer have made them
                peak = self.peaks.peak_in_sweep(step, selection, compute_dtypes)
            else:
                peak = self.peaks.peak(step, selection, compute_dtypes, states.gradient_share)

        loading_bytes = 0
        if loads_onto_gpu(self.loading, settings) and not self.options.stream_weights:
            held_bytes = states.frozen_weights + states.trainable_weights
            loading_bytes = bytes_while_loading(self.loaded, self.loading, settings, self._layer_of, held_bytes)
        tensor_bytes = max(loading_bytes, self._peak_tensor_bytes(states, peak))
        overhead = 0 if settings.argument("use_cpu") else int(CONTEXT_BYTES + ALLOCATOR_SHARE * tensor_bytes)
        slim = self.options.slim_checkpoints and not why_not_slim(self.model, settings)
        return Estimate(
            n=n,
            train_every=selection.train_every,
            parts={**states.parts_on_device(), "activations": peak.activations, "logits": peak.logits},
            peak_tensor_bytes=tensor_bytes,
            overhead_bytes=overhead,
            host_bytes=host_bytes(states, settings),
            checkpoint_bytes=checkpoint_bytes(weights, settings, trainable_only=slim or has_adapters(self.model)),
            trainable_parameters=selection.trainable_parameters,
            streamed_bytes=storage.stream.n_bytes + on_host.weight_bytes,
            visit_tokens=tokens_to_hide_copy(self.model, self.loaded, self.experts, storage.stream, self.stored_bytes),
            loading_bytes=loading_bytes,
        )

    def _describe_weight(self, name: str, item_size: float, trainable: bool) -> Weight:
        weight = self.selector.weights[name]
        return Weight(
            full_shape(weight), item_size, trainable, self._layer_of.get(name), id(weight) in self._embedding_ids
        )

    def _peak_tensor_bytes(self, states: StateBytes, peak: Peak) -> int:
        """Return the most bytes of tensors on the device at once: in the backward pass, or in the optimizer's step."""
        always_on_device = sum(states.parts_on_device().values()) - states.gradients - states.optimizer_step
        in_backward: float = peak.total
        # A trace counts gradients as backward creates them. With a share of 0 they exist before it starts.
        peak_includes_gradients = states.gradient_share > 0 and self.peaks.are_traced
        if not peak_includes_gradients:
            in_backward += states.gradients
        in_optimizer_step = states.gradients + states.optimizer_step
        return int(always_on_device + max(in_backward, in_optimizer_step))

    def _step(self, settings: RunSettings, storage: StoragePlan) -> Step:
        """Describe one micro-batch of this run, for tracing."""
        engine = engine_name(settings)
        trainers_autocast = None if engine.startswith("ZeRO") else AUTOCAST.get(settings.precision or "")
        batch_size = settings.sequences_per_batch
        uses_liger = settings.argument("use_liger_kernel") and self.liger_applies
        needs_mask = self.loading.attention in (None, "sdpa", "eager")  # the other kernels take the samples' lengths
        return Step(
            batch_size=batch_size,
            seq_len=self.seq_len,
            autocast=trainers_autocast or storage.autocast,
            recast_by_us=engine in _ENGINES_THAT_KEEP_DTYPES,
            checkpointed=settings.checkpoint_pattern,
            on_gpu=not settings.argument("use_cpu"),
            has_flash_attention=not (settings.old_gpu and needs_mask),
            padded=settings.padded and batch_size > 1 and needs_mask,
            fused_loss=settings.fused_loss if uses_liger or settings.chunked_loss else None,
            liger_layers=uses_liger,
        )


class _Dtypes(NamedTuple):
    """The dtype that each weight is stored in, and the one that it is computed with."""

    stored: dict[str, torch.dtype]
    computed: dict[str, torch.dtype]


def _weight_dtypes(loaded: LoadedWeights, settings: RunSettings, selection: Selection, storage: StoragePlan) -> _Dtypes:
    """Return the weights' dtypes once the storage plan, and then the engine's mixed precision, have cast them."""
    planned = loaded.dtypes | storage.dtypes | dict.fromkeys(storage.masters, torch.float32)
    half_dtype = AUTOCAST.get(settings.precision or "")
    engine = engine_name(settings)
    if half_dtype is None or engine in _ENGINES_THAT_KEEP_DTYPES:
        return _Dtypes(stored=planned, computed=planned)
    in_half = dict(planned)
    for name, dtype in planned.items():
        if dtype.is_floating_point:
            in_half[name] = half_dtype
    if engine == "FSDP":
        return _Dtypes(stored=planned | dict.fromkeys(selection.trainable, torch.float32), computed=in_half)
    return _Dtypes(stored=in_half, computed=in_half)
