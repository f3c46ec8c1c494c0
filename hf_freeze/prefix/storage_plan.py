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
from ..findings import Finding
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


def plan_storage(
    loaded: LoadedWeights, selection: Selection | None, options: FreezeOptions, settings: RunSettings
) -> StoragePlan:
    """With no selection yet, every matrix counts as frozen. That loses nothing, and is the least that any N needs."""
    frozen = loaded.dtypes if selection is None else selection.frozen if selection.requested else ()
    narrowed, notes = _narrowed(loaded, frozen, options, settings)
    return StoragePlan(narrowed, tuple(Finding("narrowed", "note", note) for note in notes))


def _narrowed(
    loaded: LoadedWeights, frozen: Collection[str], options: FreezeOptions, settings: RunSettings
) -> tuple[dict[str, torch.dtype], list[str]]:
    dtype = narrowing.AUTOCAST.get(settings.precision or "")
    if dtype is None or not options.store_16bit or engine_for(settings).casts_weights:
        return {}, []
    wanted, name = [key for key in frozen if key in loaded.narrowable], str(dtype).removeprefix("torch.")
    if not wanted:
        return {}, []
    obstacle = engine_for(settings).why_one_dtype(settings) or ("torch.compile" if settings.compiles else None)
    if obstacle or loaded.is_averaged:
        return {}, [f"frozen weights stay in fp32, not {name}, for the sake of {obstacle or 'an AveragedModel'}"]
    exact = [key for key in wanted if loaded.is_exact(key, dtype)]
    saved = size(2 * sum(loaded.sizes[key] for key in exact))
    notes = [f"{len(exact)} frozen matrices are held in {name}, which saves {saved}"] if exact else []
    if len(exact) < len(wanted):
        notes.append(f"{len(wanted) - len(exact)} frozen matrices stay in fp32, as {name} would change their values")
    return dict.fromkeys(exact, dtype), notes
