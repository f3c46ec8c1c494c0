"""Deciding how each weight is held. It is decided here alone, for the run and for the planner."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cache, cached_property, partial

import torch
from torch import nn

from ..config.dialect import option, setting
from ..config.options import FreezeOptions
from ..config.settings import RunSettings
from ..config.stepping import Stepping
from ..engines import engine_for
from ..engines.tensors import full_numel
from ..findings import Finding, FreezeError
from ..freezing.selection import Selection
from ..freezing.stack import find_stack
from ..models.lazy_weight import is_lazy
from ..models.tree import parameters_by_name
from ..text import cause, size
from . import narrowing
from .held_weights import HeldWeights
from .storage_plan import StoragePlan, StreamPlan
from .streamable import NOT_UNDER_DATA_PARALLEL, Streamable, refuse_run_that_cannot_stream

SAMPLED_ELEMENTS = 2**16  # enough to meet a value that another 16-bit dtype cannot hold
ExactnessTest = Callable[[str, torch.dtype], bool]  # whether this dtype can hold every value of the named weight


class LoadedWeights:
    """What a plan needs to know of a model's weights as they were loaded, however they are held at the moment."""

    def __init__(self, model: nn.Module, is_exact: ExactnessTest) -> None:
        weights, held = parameters_by_name(model), HeldWeights.of(model)
        self.model = model
        self.is_exact = cache(is_exact)
        self.dtypes = {name: held.recast.loaded_dtype(weight) for name, weight in weights.items()}
        self.sizes = {name: full_numel(weight) for name, weight in weights.items()}
        self.packed: Mapping[str, float] = {}  # in a planned model, the bytes per element of each quantized weight
        self.streamable = cache(partial(Streamable, model))

    @classmethod
    def in_memory(cls, model: nn.Module, device: torch.device) -> "LoadedWeights":
        """Describe a real model. `device` tests every value of a weight that might be narrowed."""
        weights = parameters_by_name(model)
        return cls(model, lambda name, dtype: narrowing.is_lossless(weights[name], dtype, device))

    @classmethod
    def sampled(cls, model: nn.Module, twin: nn.Module) -> "LoadedWeights":
        """Describe a model's twin on the meta device. Exactness is judged by the two ends of each real weight."""
        real = cls(model, lambda *_: False)
        exact = set()
        for name, weight in parameters_by_name(model).items():
            if name not in real.narrowable:
                continue
            ends = weight if is_lazy(weight) else _ends_of(weight)  # a lazy one is judged without being read
            for dtype in narrowing.AUTOCAST.values():
                if narrowing.is_lossless(ends, dtype):
                    exact.add((name, dtype))
        loaded = cls(twin, lambda name, dtype: (name, dtype) in exact)
        loaded.is_averaged = bool(exact) and real.is_averaged
        return loaded

    @cached_property
    def narrowable(self) -> set[str]:
        """The names of the fp32 matrices that could be held in 16 bits, if their values allow."""
        in_fp32 = {name for name, dtype in self.dtypes.items() if dtype == torch.float32}
        return in_fp32 & narrowing.narrowable(self.model) if in_fp32 else set()

    @cached_property
    def is_averaged(self) -> bool:
        """Whether an AveragedModel (EMA or SWA) holds an fp32 copy of the model, which rules narrowing out."""
        return narrowing.is_averaged_in_fp32(self.model)


def _ends_of(weight: torch.Tensor) -> torch.Tensor:
    flat = weight.detach().flatten()
    return torch.cat([flat[:SAMPLED_ELEMENTS], flat[-SAMPLED_ELEMENTS:]])


def plan_storage(
    loaded: LoadedWeights, selection: Selection | None, options: FreezeOptions, settings: RunSettings, room: float = 0
) -> StoragePlan:
    """Decide which frozen weights are streamed, which are held in 16 bits, and how those that train keep updates.

    With no selection yet, every matrix counts as frozen. That loses nothing, and is the least that any N needs.
    `room` is what the device has to spare for streamed layers that backward crosses.
    """
    stream = StreamPlan()
    if options.stream_weights:
        stream = _plan_streaming(loaded, selection, options, settings).keeping(room)

    # Narrowing a weight that is mapped from its file would bring it into memory.
    streamed = stream.names
    frozen_on_device = [name for name in _frozen_names(loaded, selection) if name not in streamed]
    try:
        dtypes, messages = _plan_narrowing(loaded, frozen_on_device, options, settings)
    except Exception as error:
        dtypes, messages = {}, [f"frozen weights stay as they were loaded, as our own check failed ({cause(error)})"]
    notes = tuple(Finding("narrowed", "note", message) for message in messages)
    plan = StoragePlan(dtypes, notes, stream=stream)

    if selection is None or engine_for(settings).casts_weights:
        return plan
    trainable = {name: loaded.dtypes[name] for name in selection.trainable}
    if options.trainable_dtype:
        masters = {name: dtype for name, dtype in trainable.items() if dtype.itemsize == 2}
        return _with_masters(plan, masters, settings) if masters else plan
    in_bf16 = {name: dtype for name, dtype in trainable.items() if dtype == torch.bfloat16}
    return _keeping_small_updates(plan, in_bf16, settings) if in_bf16 and options.keeps_small_updates else plan


def with_trained_on_host(
    plan: StoragePlan, loaded: LoadedWeights, selection: Selection, trained_kept: int
) -> StoragePlan:
    """The plan with only the last so many trainable layers on the device, and no state of other matrices."""
    streamable = loaded.streamable(selection.stack)
    parts = streamable.trainable_parts(
        {name: plan.dtypes.get(name, loaded.dtypes[name]) for name in selection.trainable}
    )
    trained = tuple(parts[: max(0, len(parts) - trained_kept)])
    waiting_state = streamable.matrices_outside_layers(selection.trainable)
    stream = replace(plan.stream, trained=trained, waiting_state=waiting_state, is_tight=not trained_kept)
    return replace(plan, stream=stream)


def why_trained_layers_stay(settings: RunSettings) -> str | None:
    """Sentences on what keeps this run's trainable layers from being streamed, and on the cure. None if nothing."""
    if (settings.world_size or 1) > 1:
        return (
            "On several GPUs only frozen layers are streamed. Shard with ZeRO or FSDP in place of stream_weights: "
            f"`hf-freeze plan MODEL --seq_len LENGTH --gpus {settings.world_size}` has the recipe. Or use one GPU."
        )
    if not engine_for(settings).can_step_in_parts(settings.stepping):
        return (
            f"It could be streamed, but {settings.argument('optim')} cannot be stepped a part at a time. Use AdamW, "
            "8-bit AdamW or Adafactor, or freeze more layers."
        )
    if not all(settings.checkpoint_pattern):
        return (
            "It can be streamed only under gradient checkpointing of every layer. Pass "
            f"{setting(gradient_checkpointing=True)}, with no every_n_layers."
        )
    return None


def ways_to_keep_updates() -> str:
    """Word the fix for an optimizer that cannot be stepped in parts."""
    masters = option('trainable_dtype="float32"', freeze_trainable_dtype="float32")
    nearest = option('rounding="nearest"', freeze_rounding="nearest")
    return f"Pass {masters} for fp32 masters, or use AdamW. If the optimizer keeps them by itself, pass {nearest}."


def _keeping_small_updates(plan: StoragePlan, in_bf16: dict[str, torch.dtype], settings: RunSettings) -> StoragePlan:
    """The plan with stochastic rounding for these trainable weights, or with masters if the optimizer needs those."""
    engine = engine_for(settings)
    if settings.has_engines_masters or settings.stepping is Stepping.COMPENSATES:
        return plan
    if engine.can_step_in_parts(settings.stepping):
        return replace(plan, rounded=tuple(in_bf16))
    reason = f"bf16 would round small updates away, and {settings.argument('optim')} cannot be stepped in parts"
    if settings.data_parallel or engine.shards_weights:
        cure = "Start a process for each GPU" if settings.data_parallel else f"Pass {setting(bf16=True)}"
        raise FreezeError(f"{reason} to keep them. {cure}, so that it can have fp32 masters, or use AdamW.")
    note = Finding("rounding", "note", f"{reason}, so it gets fp32 masters")
    return _with_masters(replace(plan, notes=(*plan.notes, note)), in_bf16, settings)


def _frozen_names(loaded: LoadedWeights, selection: Selection | None) -> Collection[str]:
    """The frozen weights to narrow from. Before N is chosen that is all; if the request freezes nothing, none."""
    if selection is None:
        return loaded.dtypes
    return selection.frozen if selection.requested else ()


def _plan_streaming(
    loaded: LoadedWeights, selection: Selection | None, options: FreezeOptions, settings: RunSettings
) -> StreamPlan:
    """Plan to stream every frozen weight that can be. Before N is chosen, every weight counts as frozen."""
    refuse_run_that_cannot_stream(settings)
    if selection is None:
        stack = find_stack(loaded.model, options.layers_path)
        return loaded.streamable(stack).plan(frozen=loaded.dtypes, first_crossed=stack.depth)
    plan = loaded.streamable(selection.stack).plan(selection.frozen, selection.first_crossed, loaded.packed)
    if all(settings.checkpoint_pattern):
        return plan
    # Without checkpointing, autograd would hold on to every crossed layer's copy.
    return plan.keeping(math.inf)


def _plan_narrowing(
    loaded: LoadedWeights, frozen: list[str], options: FreezeOptions, settings: RunSettings
) -> tuple[dict[str, torch.dtype], list[str]]:
    """Choose the frozen fp32 matrices that the autocast dtype holds exactly. Returns their dtypes, and messages."""
    dtype = narrowing.AUTOCAST.get(settings.precision or "")
    if dtype is None or not options.store_16bit or engine_for(settings).casts_weights:
        return {}, []
    wanted = [name for name in frozen if name in loaded.narrowable]
    if not wanted:
        return {}, []
    dtype_name = str(dtype).removeprefix("torch.")
    if obstacle := _obstacle_to_narrowing(loaded, settings):
        return {}, [f"frozen weights stay in fp32, not {dtype_name}, for the sake of {obstacle}"]

    exact = [name for name in wanted if loaded.is_exact(name, dtype)]
    messages = []
    if exact:
        saved = size(2 * sum(loaded.sizes[name] for name in exact))  # 2 bytes less for each element
        messages.append(f"{len(exact)} frozen matrices are held in {dtype_name}, which saves {saved}")
    if inexact := len(wanted) - len(exact):
        messages.append(f"{inexact} frozen matrices stay in fp32, as {dtype_name} would change their values")
    return dict.fromkeys(exact, dtype), messages


def _obstacle_to_narrowing(loaded: LoadedWeights, settings: RunSettings) -> str | None:
    """What, in this run, needs the frozen weights in the dtype of the trainable ones."""
    if settings.compiles:
        return "torch.compile"
    if settings.data_parallel:
        return "DataParallel"
    if reason := engine_for(settings).why_one_dtype:
        return reason
    return "an AveragedModel" if loaded.is_averaged else None


def _with_masters(plan: StoragePlan, masters: dict[str, torch.dtype], settings: RunSettings) -> StoragePlan:
    """The plan with fp32 masters for these weights, each given with the dtype that it was loaded in."""
    engine = engine_for(settings)
    loaded_dtype = next(iter(masters.values()))
    if settings.data_parallel:
        raise FreezeError(f"trainable_dtype {NOT_UNDER_DATA_PARALLEL}")
    # fp16 gradients underflow without a loss scaler, and an engine that shards makes masters only in mixed precision.
    if settings.precision is None and (loaded_dtype == torch.float16 or engine.shards_weights):
        flag = setting(fp16=True) if loaded_dtype == torch.float16 else setting(bf16=True)
        raise FreezeError(f"trainable_dtype needs mixed precision in this run. Pass {flag}.")

    dtypes = dict(plan.dtypes)
    if not engine.shards_weights:
        dtypes |= dict.fromkeys(masters, torch.float32)
    note = Finding("masters", "note", f"{len(masters)} trainable tensors have fp32 masters; the final save has none")
    autocast = None if settings.precision else loaded_dtype
    return replace(plan, dtypes=dtypes, notes=(*plan.notes, note), masters=masters, autocast=autocast)
