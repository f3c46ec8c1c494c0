"""Weights, engine and activations put together: the memory of a run whose weights have their places."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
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
from ...models.tree import modules_by_path, text_config
from ...storage.choose_storage import LoadedWeights
from ...storage.narrowing import AUTOCAST
from ...storage.storage_plan import StoragePlan
from ..times.tokens_per_copy import tokens_to_hide_copy
from ..tracing.fused_kernels import LIGER_MODELS
from ..tracing.operations import Work
from ..tracing.rough_operations import rough_work
from .activation_peak import PACKED, Peak, Peaks, Step, Trace
from .framework_bytes import bytes_while_loading, loads_onto_gpu, reference_bytes, unsharded_bytes
from .model_states import checkpoint_bytes, engine_name, host_bytes, host_bytes_at_a_save, model_states
from .optimizer_bytes import step_temporaries, stepping_in_parts_bytes
from .state_bytes import StateBytes, Weight
from .trained_on_host import HostTraining, move_to_host, round_trip_bytes

# Measured on an H100: the CUDA context, and the median of what the allocator reserved beyond its tensors in 43 runs.
CONTEXT_BYTES = int(0.6 * 2**30)
ALLOCATOR_SHARE = 0.08
_ENGINES_THAT_KEEP_DTYPES = ("one process", "DDP")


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
    _host_bytes_at_a_save: int  # the part of `host_bytes` that is needed only then

    @property
    def total(self) -> int:
        """The peak of the tensors, and the overhead."""
        return self.peak_tensor_bytes + self.overhead_bytes


class RunMemory:
    """Adds up one model's memory for any settings, any number `n` of frozen layers, and a given storage plan.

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
        self._selectors = cache(lambda also, keep: Selector(model, replace(options, also=also, keep=keep)))
        self._selections = cache(lambda selector, n, train_every: selector.select(n, train_every))
        self._weight = cache(self._describe_weight)
        self._storages: dict[Hashable, StoragePlan] = {}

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
        return self._selectors(self.options.also, self.options.keep)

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

    def select(self, n: int) -> Selection:
        """Return what is frozen and what trains with `n` layers frozen."""
        return self._selections(self.selector, n, self.options.train_every)

    def _work(self, settings: RunSettings, n: int, storage: StoragePlan) -> Work:
        """Return the operations of one micro-batch, from the trace that the estimate has."""
        selection = self.select(n)
        step = self._step(settings, storage)
        dtypes = self._compute_dtypes(_weight_dtypes(self.loaded, settings, selection, storage), selection)
        traced = self.peaks.work(step, selection, dtypes)
        return traced or rough_work(self.model, self.selector, self.experts, selection, step, step.item_size(dtypes))

    def _compute_dtypes(self, dtypes: "_Dtypes", selection: Selection) -> dict[str, torch.dtype]:
        """Return the dtype that each weight is traced with."""
        return dtypes.computed | dict.fromkeys(self.packed.keys() - selection.trainable, PACKED)

    def _on_host(self, settings: RunSettings, storage: StoragePlan) -> HostTraining:
        weights = self._trainable(storage.stream.trained_names, storage)
        return HostTraining(weights, self._trainable(storage.stream.waiting_state, storage), settings.argument("optim"))

    def _trainable(self, names: Iterable[str], storage: StoragePlan) -> list[Weight]:
        return [self._weight(name, storage.dtypes.get(name, self.loaded.dtypes[name]).itemsize, True) for name in names]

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
        states.frozen_weights += unsharded_bytes(weights, settings, self.loading)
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
        tensor_bytes = max(loading_bytes, self._peak_tensor_bytes(states, peak, self._evaluation_bytes(settings)))
        overhead = 0 if settings.argument("use_cpu") else int(CONTEXT_BYTES + ALLOCATOR_SHARE * tensor_bytes)
        slim = self.options.slim_checkpoints and not why_not_slim(self.model, settings)
        is_saved_in_pieces = storage.stream.n_bytes or on_host.n_bytes
        at_a_save = 0 if is_saved_in_pieces else host_bytes_at_a_save(weights, settings, has_adapters(self.model))
        return Estimate(
            n=n,
            train_every=selection.train_every,
            parts={**states.parts_on_device(), "activations": peak.activations, "logits": peak.logits},
            peak_tensor_bytes=tensor_bytes,
            overhead_bytes=overhead,
            host_bytes=host_bytes(states, settings) + at_a_save,
            checkpoint_bytes=checkpoint_bytes(weights, settings, trainable_only=slim or has_adapters(self.model)),
            trainable_parameters=selection.trainable_parameters,
            streamed_bytes=storage.stream.n_bytes + on_host.weight_bytes,
            visit_tokens=tokens_to_hide_copy(self.model, self.loaded, self.experts, storage.stream, self.stored_bytes),
            loading_bytes=loading_bytes,
            _host_bytes_at_a_save=at_a_save,
        )

    def _describe_weight(self, name: str, item_size: float, trainable: bool) -> Weight:
        weight = self.selector.weights[name]
        return Weight(
            full_shape(weight), item_size, trainable, self._layer_of.get(name), id(weight) in self._embedding_ids
        )

    def _peak_tensor_bytes(self, states: StateBytes, peak: Peak, in_evaluation: float) -> int:
        """Return the most bytes of tensors on the device at once: in backward, a step or an evaluation."""
        always_on_device = sum(states.parts_on_device().values()) - states.gradients - states.optimizer_step
        in_backward: float = peak.total
        # A trace counts gradients as backward creates them. With a share of 0 they exist before it starts.
        peak_includes_gradients = states.gradient_share > 0 and self.peaks.are_traced
        if not peak_includes_gradients:
            in_backward += states.gradients
        in_optimizer_step = states.gradients + states.optimizer_step
        return int(always_on_device + max(in_backward, in_optimizer_step, in_evaluation))

    def _evaluation_bytes(self, settings: RunSettings) -> float:
        """Return what a batch takes with no graph: its logits with their two copies in fp32, or one layer's states."""
        config = text_config(self.model)
        tokens = settings.eval_batch_size * settings.task.sequences * self.seq_len
        width = getattr(config, "hidden_size", 0)
        item_size = 2 if settings.precision else next(iter(self.loaded.dtypes.values())).itemsize
        in_a_layer = item_size * (4 * width + 3 * (getattr(config, "intermediate_size", None) or 4 * width))
        logit_bytes = 0 if settings.chunked_loss else 8 + item_size % 4
        return tokens * max(in_a_layer, logit_bytes * getattr(config, "vocab_size", 0))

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
