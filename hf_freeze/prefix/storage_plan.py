"""How each weight is held. It is decided here alone: the run applies the plan, and the planner adds it up."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cache, cached_property

import torch
from torch import nn

from ..config.options import FreezeOptions
from ..config.settings import RunSettings
from ..engines import engine_for
from ..engines.tensors import full_numel
from ..findings import Finding, FreezeError
from ..freezing.selection import Selection
from ..models.tree import parameters_by_name
from ..text import size
from . import narrowing
from .held_weights import HeldWeights

ExactnessTest = Callable[[str, torch.dtype], bool]


class LoadedWeights:
    """What a plan needs to know of a model's weights, however they are held at the moment."""

    def __init__(self, model: nn.Module, is_exact: ExactnessTest) -> None:
        self.model, self.is_exact = model, cache(is_exact)
        weights, held = parameters_by_name(model), HeldWeights.of(model)
        self.dtypes = {name: held.loaded_dtype(weight) for name, weight in weights.items()}
        self.sizes = {name: full_numel(weight) for name, weight in weights.items()}

    @classmethod
    def in_memory(cls, model: nn.Module, device: torch.device) -> "LoadedWeights":
        weights = parameters_by_name(model)
        return cls(model, lambda name, dtype: narrowing.is_lossless(weights[name], dtype, device))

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


def plan_storage(
    loaded: LoadedWeights, selection: Selection | None, options: FreezeOptions, settings: RunSettings
) -> StoragePlan:
    """With no selection yet, every matrix counts as frozen. That loses nothing, and is the least that any N needs."""
    frozen = loaded.dtypes if selection is None else selection.frozen if selection.requested else ()
    narrowed, notes = _narrowed(loaded, frozen, options, settings)
    plan = StoragePlan(narrowed, tuple(Finding("narrowed", "note", note) for note in notes))
    trainable = selection.trainable if selection and options.trainable_dtype else ()
    masters = {name: loaded.dtypes[name] for name in trainable if loaded.dtypes[name].itemsize == 2}
    return _with_masters(plan, masters, settings) if masters and not engine_for(settings).casts_weights else plan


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
    return StoragePlan(plan.dtypes | ours, (*plan.notes, note), masters, None if settings.precision else dtype)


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
