"""How each weight is held. It is decided here alone: the run applies the plan, and the planner adds it up."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cache, cached_property, partial

import torch
from torch import nn

from ..config.options import FreezeOptions
from ..config.settings import RunSettings
from ..engines import engine_for
from ..engines.tensors import full_numel
from ..findings import Finding, FreezeError
from ..freezing.selection import Selection
from ..freezing.stack import find_stack
from ..models.tree import parameters_by_name
from ..text import cause, size
from . import narrowing
from .held_weights import HeldWeights
from .stream_plan import Streamable, StreamPlan, refuse_run_that_cannot_stream

SAMPLED_ELEMENTS = 2**16  # enough to meet a value that another 16-bit dtype cannot hold
ExactnessTest = Callable[[str, torch.dtype], bool]


class LoadedWeights:
    """What a plan needs to know of a model's weights, however they are held at the moment."""

    def __init__(self, model: nn.Module, is_exact: ExactnessTest) -> None:
        self.model, self.is_exact = model, cache(is_exact)
        weights, held = parameters_by_name(model), HeldWeights.of(model)
        self.dtypes = {name: held.loaded_dtype(weight) for name, weight in weights.items()}
        self.sizes = {name: full_numel(weight) for name, weight in weights.items()}
        self.streamable = cache(partial(Streamable, model))

    @classmethod
    def in_memory(cls, model: nn.Module, device: torch.device) -> "LoadedWeights":
        weights = parameters_by_name(model)
        return cls(model, lambda name, dtype: narrowing.is_lossless(weights[name], dtype, device))

    @classmethod
    def sampled(cls, model: nn.Module, twin: nn.Module) -> "LoadedWeights":
        """Of a twin on the meta device, with what the two ends of each live weight show."""
        live, exact = cls(model, lambda *_: False), set()
        for name, weight in parameters_by_name(model).items():
            if live.dtypes[name] == torch.float32 and name in live.narrowable:
                ends = weight.detach().flatten()
                ends = torch.cat([ends[:SAMPLED_ELEMENTS], ends[-SAMPLED_ELEMENTS:]])
                exact |= {(name, dtype) for dtype in narrowing.AUTOCAST.values() if narrowing.is_lossless(ends, dtype)}
        loaded = cls(twin, lambda name, dtype: (name, dtype) in exact)
        loaded.is_averaged = bool(exact) and live.is_averaged
        return loaded

    @cached_property
    def narrowable(self) -> set[str]:
        return {name for name in narrowing.narrowable(self.model) if self.dtypes[name] == torch.float32}

    @cached_property
    def is_averaged(self) -> bool:
        return narrowing.is_averaged_in_fp32(self.model)


@dataclass(frozen=True)
class StoragePlan:
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)  # where a weight is not held as it was loaded
    notes: tuple[Finding, ...] = ()
    masters: dict[str, torch.dtype] = field(default_factory=dict)  # ours or the engine's; each with its loaded dtype
    autocast: torch.dtype | None = None  # what masters compute in, if the run has no mixed precision of its own
    stream: StreamPlan = StreamPlan()  # all other weights are on the device


def plan_storage(
    loaded: LoadedWeights, selection: Selection | None, options: FreezeOptions, settings: RunSettings, room: float = 0
) -> StoragePlan:
    """With no selection yet, every matrix counts as frozen. That loses nothing, and is the least that any N needs.

    `room` is what the device has to spare for streamed layers that backward crosses.
    """
    frozen = loaded.dtypes if selection is None else selection.frozen if selection.requested else ()
    stream = _streamed(loaded, selection, options, settings).keeping(room) if options.stream_weights else StreamPlan()
    try:
        # Narrowing a weight that is mapped from its file would bring it into memory.
        on_host = stream.names
        narrowed, notes = _narrowed(loaded, [name for name in frozen if name not in on_host], options, settings)
    except Exception as error:
        narrowed, notes = {}, [f"frozen weights stay as they were loaded, as our own check failed ({cause(error)})"]
    plan = StoragePlan(narrowed, tuple(Finding("narrowed", "note", note) for note in notes), stream=stream)
    trainable = selection.trainable if selection and options.trainable_dtype else ()
    masters = {name: loaded.dtypes[name] for name in trainable if loaded.dtypes[name].itemsize == 2}
    return _with_masters(plan, masters, settings) if masters and not engine_for(settings).casts_weights else plan


def _streamed(
    loaded: LoadedWeights, selection: Selection | None, options: FreezeOptions, settings: RunSettings
) -> StreamPlan:
    refuse_run_that_cannot_stream(settings)
    stack = selection.stack if selection else find_stack(loaded.model, options.layers_path)
    if selection is None:
        return loaded.streamable(stack).plan(loaded.dtypes, stack.depth)
    plan = loaded.streamable(stack).plan(selection.frozen, selection.first_crossed)
    # Without checkpointing, autograd would hold on to every layer that it was lent.
    return plan if all(settings.checkpoint_pattern) else plan.keeping(math.inf)


def _with_masters(plan: StoragePlan, masters: dict[str, torch.dtype], settings: RunSettings) -> StoragePlan:
    engine, dtype = engine_for(settings), next(iter(masters.values()))
    if settings.data_parallel:
        raise FreezeError(
            "trainable_dtype does not work under DataParallel, which Trainer uses when it sees several GPUs. Start the "
            "script with torchrun, or set CUDA_VISIBLE_DEVICES to one card."
        )
    # fp16 gradients underflow without a loss scaler, and an engine that shards makes its own masters.
    if settings.precision is None and (dtype == torch.float16 or engine.shards_weights):
        flag = "--fp16" if dtype == torch.float16 else "--bf16"
        raise FreezeError(f"trainable_dtype needs mixed precision in this run. Pass {flag}.")
    note = Finding("masters", "note", f"{len(masters)} trainable tensors have fp32 masters; the final save has none")
    ours = {} if engine.shards_weights else dict.fromkeys(masters, torch.float32)
    autocast = None if settings.precision else dtype
    return StoragePlan(plan.dtypes | ours, (*plan.notes, note), masters, autocast, plan.stream)


def _narrowed(
    loaded: LoadedWeights, frozen: Collection[str], options: FreezeOptions, settings: RunSettings
) -> tuple[dict[str, torch.dtype], list[str]]:
    dtype = narrowing.AUTOCAST.get(settings.precision or "")
    if dtype is None or not options.store_16bit or engine_for(settings).casts_weights:
        return {}, []
    wanted, name = [key for key in frozen if key in loaded.narrowable], str(dtype).removeprefix("torch.")
    if not wanted:
        return {}, []
    obstacle = "DataParallel" if settings.data_parallel else engine_for(settings).why_one_dtype
    obstacle = "torch.compile" if settings.compiles else obstacle
    if obstacle or loaded.is_averaged:
        return {}, [f"frozen weights stay in fp32, not {name}, for the sake of {obstacle or 'an AveragedModel'}"]
    exact = [key for key in wanted if loaded.is_exact(key, dtype)]
    saved = size(2 * sum(loaded.sizes[key] for key in exact))
    notes = [f"{len(exact)} frozen matrices are held in {name}, which saves {saved}"] if exact else []
    if len(exact) < len(wanted):
        notes.append(f"{len(wanted) - len(exact)} frozen matrices stay in fp32, as {name} would change their values")
    return dict.fromkeys(exact, dtype), notes
