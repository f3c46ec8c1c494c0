"""What loading would do to some tensors of a checkpoint, kept so that it can be done later, on any device.

The operations are transformers' own. We only choose how to run them with little memory:

- *in place*, if they just lay the stored tensors end to end, as when experts are stacked. Each is then copied straight
  to its place in the weight, and nothing runs.
- *in slices* of a few experts, if each expert's result depends on that expert alone, as in unpacking FP8 or MXFP4.
- or else all at once.
"""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import nn

from ..models.tensor_bytes import shaped_like
from .weight_sources import Run, Sources

_SLICES = 8
_STACKING = ("MergeModulelist", "Concatenate")
_BY_EXPERT = (*_STACKING, "Fp8Dequantize", "Mxfp4Dequantize")
Filling = tuple[torch.Tensor, Run]  # a tensor of bytes to fill, and the stored tensors to fill it from
Allocate = Callable[[int], torch.Tensor]  # makes a tensor of so many bytes


class Stored(NamedTuple):
    """A tensor as the checkpoint has it, and the dtype that loading casts it to first."""

    tensor: torch.Tensor
    dtype: torch.dtype | None

    def __call__(self) -> torch.Tensor:
        """The tensor after that cast. transformers takes such a callable for a tensor that is yet to be loaded."""
        return self.tensor.to(dtype=self.dtype)


Inputs = dict[str, list[Stored]]  # by the pattern of their keys


class Conversion:
    """One of transformers' conversions with its inputs. It makes one weight, or a few."""

    def __init__(self, transform: Any, name: str, inputs: Inputs, skeleton: nn.Module, sources: Sources) -> None:
        """`name` is that of the first weight. `skeleton` is the model on the meta device, for the operations to ask."""
        self._transform, self._name, self._inputs, self._skeleton = transform, name, inputs, skeleton
        self.sources = sources
        self._operations = [type(operation).__name__ for operation in getattr(transform, "operations", ())]
        self.stored = [item.tensor for items in inputs.values() for item in items]

        on_meta = self._inputs_on_meta()
        self.outlines = self._run(on_meta)  # each weight's shape and dtype, by its name
        storages = {id(item.tensor.untyped_storage()) for items in on_meta.values() for item in items}
        self.makes_copies = any(id(outline.untyped_storage()) not in storages for outline in self.outlines.values())

    def only_moves_values_of(self, dtype: torch.dtype) -> bool:
        """Whether every value of the result is a stored value of this dtype."""
        is_computed = not set(self._operations) <= {*_STACKING, "Chunk", "Split", "Transpose", "Interleave"}
        return not is_computed and all(tensor.dtype == dtype for tensor in self.stored)

    @cached_property
    def runs(self) -> list[Run]:
        """The stored tensors as they are copied: as the weight itself if it only stacks them, and else each alone."""
        if self.order_in_place:
            return [Run([self.stored[index] for index in self.order_in_place])]
        return [Run([tensor]) for tensor in self.stored]

    def prepare(self, allocate: Allocate) -> tuple[list[Filling], Callable[[], dict[str, torch.Tensor]]]:
        """Return the copies to make, and a function that gives the weights by name once those are done."""
        buffers = [allocate(run.n_bytes) for run in self.runs]
        copies = list(zip(buffers, self.runs, strict=True))
        if self.order_in_place:
            ((name, outline),) = self.outlines.items()
            return copies, lambda: {name: shaped_like(outline, buffers[0])}
        convert = self._run_in_slices if self._can_run_in_slices else self._run
        return copies, lambda: convert(self._inputs_with(list(map(shaped_like, self.stored, buffers))))

    @cached_property
    def order_in_place(self) -> list[int] | None:
        """The indices of the stored tensors as they lie in the weight, or None if they do not lie there end to end."""
        outline = next(iter(self.outlines.values()))
        is_stacking = set(self._operations) <= set(_STACKING) and len(self.outlines) == 1
        if not (is_stacking and all(tensor.dtype == outline.dtype for tensor in self.stored)):
            return None
        # A small stand-in for each, filled with its index, shows where the operations put it.
        shapes = [[min(length, 2) for length in tensor.shape] for tensor in self.stored]
        marked = iter(torch.full(shape, index) for index, shape in enumerate(shapes))
        inputs = {pattern: [Stored(next(marked), None) for _ in items] for pattern, items in self._inputs.items()}
        (result,) = self._run(inputs).values()
        order = result.flatten().unique_consecutive().tolist()
        return order if sorted(order) == list(range(len(self.stored))) else None

    @cached_property
    def _can_run_in_slices(self) -> bool:
        outline = next(iter(self.outlines.values()))
        if len(self.outlines) > 1 or outline.ndim < 3 or not set(self._operations) <= set(_BY_EXPERT):
            return False
        on_meta = self._inputs_on_meta()
        counts = {len(items) if len(items) > 1 else len(items[0].tensor) for items in on_meta.values()}
        if counts != {len(outline)}:
            return False
        (first,) = self._run(_of_experts(on_meta, slice(1))).values()
        return first.shape == outline[:1].shape

    def _run_in_slices(self, inputs: Inputs) -> dict[str, torch.Tensor]:
        ((name, outline),) = self.outlines.items()
        device = next(iter(inputs.values()))[0].tensor.device
        weight = torch.empty(outline.shape, dtype=outline.dtype, device=device)
        at_once = math.ceil(len(weight) / _SLICES)
        for start in range(0, len(weight), at_once):
            experts = slice(start, start + at_once)
            weight[experts] = self._run(_of_experts(inputs, experts))[name]
        return {name: weight}

    def _inputs_on_meta(self) -> Inputs:
        return self._inputs_with([torch.empty_like(tensor, device="meta") for tensor in self.stored])

    def _inputs_with(self, tensors: Sequence[torch.Tensor]) -> Inputs:
        """The inputs with these tensors in place of the stored ones."""
        remaining = iter(tensors)
        return {key: [Stored(next(remaining), item.dtype) for item in items] for key, items in self._inputs.items()}

    def _run(self, inputs: Inputs) -> dict[str, torch.Tensor]:
        """Have transformers convert these inputs, and return the weights by name."""
        transform = copy.copy(self._transform)
        transform.collected_tensors = dict(inputs)
        device = next(iter(inputs.values()))[0].tensor.device
        with torch.no_grad(), torch.autocast("cpu" if device.type == "meta" else device.type, enabled=False):
            results = transform.convert(self._name, model=self._skeleton, config=self._skeleton.config)
        return {name: (result[0] if isinstance(result, list) else result).detach() for name, result in results.items()}


@dataclass(frozen=True)
class Converted:
    """One of the weights that a conversion makes. It is the maker of a LazyWeight."""

    conversion: Conversion
    name: str

    def value(self) -> torch.Tensor:
        """Read the stored tensors, and convert them on the host."""
        copies, finish = self.conversion.prepare(lambda n_bytes: torch.empty(n_bytes, dtype=torch.uint8, device="cpu"))
        for target, run in copies:
            self.conversion.sources.read_run(run, 0, target)
        return finish()[self.name]


def _of_experts(inputs: Inputs, experts: slice) -> Inputs:
    """The inputs of some experts, whether each has a tensor of its own or all are in one."""
    sliced = {}
    for pattern, items in inputs.items():
        sliced[pattern] = items[experts] if len(items) > 1 else [Stored(items[0].tensor[experts], items[0].dtype)]
    return sliced
