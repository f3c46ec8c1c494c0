"""Running a model without its weights, and logging every allocation and release on the way.

Whatever touches a weight is a fake tensor, which has a size and no data. Small tensors that do not (token ids, masks,
routing) are computed for real, because models branch on them.
"""

import weakref
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map, tree_map_only

from .operations import Operation, Operations, describe_call

if TYPE_CHECKING:
    from torch._ops import OpOverload

_LARGEST_REAL_BYTES = 2**25
_aten = torch.ops.aten
_OPS_THAT_CHOOSE_INDICES = (_aten.topk, _aten.sort, _aten.max, _aten.argmax)
_GROUPED_MATMUL_OPS = ("aten._grouped_mm.default", "transformers.grouped_mm_fallback.default")
_DEVICE_OP = torch.ops.prim.device.default
_CPU = torch.device("cpu")

# A plain tuple of shape, strides and dtype, since one is made for every tensor that an operator is given.
_Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
# What earlier calls returned, by `_call_key`: a new tensor, or a view with its storage offset from its source's.
_known_results: dict[Hashable, _Layout] = {}
_known_views: dict[Hashable, tuple[_Layout, int]] = {}


@dataclass
class Event:
    """One allocation or release during a traced step."""

    n_bytes: int  # positive for an allocation, negative for a release
    segment: Hashable  # where in the step it happened
    allocated_in: Hashable  # the segment that allocated this memory
    is_finished_gradient: bool = False  # no release: from here on the memory counts as a gradient


class TracedStep(NamedTuple):
    """What a traced step allocated and released, and by segment what it computed."""

    events: list[Event]
    operations: dict[Hashable, Operations]


class _Allocation(NamedTuple):
    """A storage that is still alive."""

    n_bytes: int
    segment: Hashable


class AllocationLog(TorchDispatchMode):
    """A dispatch mode that runs operators on fake tensors, and records what they allocate, release and compute."""

    def __init__(self) -> None:
        super().__init__()
        self.fake = FakeTensorMode(allow_non_fake_inputs=True)
        self.events: list[Event] = []
        self.operations: dict[Hashable, Operations] = defaultdict(Counter)  # by segment
        self.segment: Hashable = None  # the caller sets it as the step goes on
        self._live: dict[int, _Allocation] = {}  # by the storage's id

    def add_operation(self, operation: Operation) -> None:
        """Record a kernel in the current segment."""
        self.operations[self.segment][operation] += 1

    def like(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a fake tensor of this shape and dtype. It exists before the step, and so is not counted."""
        with self.fake:
            return torch.empty(tensor.shape, dtype=tensor.dtype)

    def forget_segment_of(self, tensor: torch.Tensor | None) -> None:
        """Detach a tensor from the segment that allocated it, so its release counts once and not once per layer."""
        if tensor is None:
            return
        key = _storage_id(tensor)
        if key in self._live:
            self._live[key] = _Allocation(self._live[key].n_bytes, segment=None)

    def finish_gradient(self, weight: torch.Tensor) -> None:
        """Record that this weight's gradient is complete, and no longer counts as an activation."""
        if weight.grad is not None:
            self._release(_storage_id(weight.grad), is_finished_gradient=True)

    def __torch_dispatch__(
        self, func: "OpOverload", types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is _DEVICE_OP and isinstance(args[0], FakeTensor):
            return args[0].fake_device  # most calls are this one
        kwargs = kwargs or {}
        if func.namespace == "prim":
            return func(*args, **kwargs)
        inputs = _tensors_in((args, kwargs))
        has_fakes = any(isinstance(tensor, FakeTensor) for tensor in inputs)
        result = self._run(func, args, kwargs, has_fakes)
        input_storages = {_storage_id(tensor) for tensor in inputs}
        outputs = _tensors_in(result)
        if operation := describe_call(func, args, kwargs, inputs, outputs):
            self.add_operation(operation)
        for tensor in outputs:
            storage = tensor.untyped_storage()
            if id(storage) not in input_storages and id(storage) not in self._live:
                self._allocate(storage)
        return result

    def _allocate(self, storage: torch.UntypedStorage) -> None:
        """Record a new storage, and arrange for its release to be recorded."""
        self._live[id(storage)] = _Allocation(storage.nbytes(), self.segment)
        self.events.append(Event(storage.nbytes(), self.segment, allocated_in=self.segment))
        weakref.finalize(storage, self._release, id(storage))

    def _release(self, storage_id: int, is_finished_gradient: bool = False) -> None:
        """Record the end of an allocation, if it is still counted."""
        allocation = self._live.pop(storage_id, None)
        if allocation is not None:
            self.events.append(Event(-allocation.n_bytes, self.segment, allocation.segment, is_finished_gradient))

    def _run(self, func: "OpOverload", args: tuple[Any, ...], kwargs: dict[str, Any], has_fakes: bool) -> Any:
        """Run an operator for real if its inputs are real and it is cheap. Otherwise make up its result."""
        in_place = func._schema.is_mutable and bool(args) and isinstance(args[0], torch.Tensor)
        if not has_fakes and (in_place or func.is_view or _has_small_result(func, args, kwargs)):
            return func(*args, **kwargs)
        if in_place and torch.Tag.inplace_view not in func.tags:
            return args[0]  # only its values would change, and not its shape or strides
        if func is _aten._local_scalar_dense.default:  # tensor.item(), of a tensor that has no value
            return False if args[0].dtype == torch.bool else 0
        if func is _aten.index.Tensor:
            args = (args[0], _masks_as_positions(args[1]))
        if str(func) in _GROUPED_MATMUL_OPS:
            with self.fake:
                return _grouped_matmul(*args[:3], **kwargs)
        result = self._fake_result(func, args, kwargs)
        if func.overloadpacket in _OPS_THAT_CHOOSE_INDICES:
            # A router's choice of experts must be real, as the model branches on it.
            return tree_map(lambda output: _with_even_indices(output, scores=args[0]), result)
        return result

    def _fake_result(self, func: "OpOverload", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return an operator's result as fake tensors."""
        # Layers and experts repeat the same calls, and a remembered layout costs far less than torch's own cache.
        key = _call_key(func, args, kwargs)
        if key in _known_results:
            shape, strides, dtype = _known_results[key]
            return FakeTensor(self.fake, torch.empty_strided(shape, strides, dtype=dtype, device="meta"), _CPU)
        if key in _known_views and isinstance(args[0], FakeTensor):
            source = args[0]
            (shape, strides, dtype), offset = _known_views[key]
            view = torch.empty(0, dtype=dtype, device="meta")
            view.set_(source.untyped_storage(), source.storage_offset() + offset, shape, strides)
            return FakeTensor(self.fake, view, _CPU)
        with self.fake:
            result = func(*args, **kwargs)
        if isinstance(result, FakeTensor):
            _remember_result(key, func, args, kwargs, result)
        return result


def _call_key(func: "OpOverload", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """Return a key that is equal for calls whose results have the same layout."""
    key = [func, *kwargs]
    for leaf in _leaves((args, kwargs)):
        key.append(_layout(leaf) if isinstance(leaf, torch.Tensor) else repr(leaf))
    return tuple(key)


def _remember_result(
    key: Hashable, func: "OpOverload", args: tuple[Any, ...], kwargs: dict[str, Any], result: FakeTensor
) -> None:
    """Store the result's layout, if it is a new tensor that fills its storage, or a view of the only input."""
    input_storages = {_storage_id(tensor) for tensor in _tensors_in((args, kwargs))}
    if _storage_id(result) in input_storages:
        if len(input_storages) == 1 and not func._schema.is_mutable:
            offset = result.storage_offset() - args[0].storage_offset()
            _known_views[key] = (_layout(result), offset)
    elif not func.is_view and result.device == _CPU and result.untyped_storage().nbytes() == result.nbytes:
        _known_results[key] = _layout(result)


def _has_small_result(func: "OpOverload", args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the result is small enough to compute for real, going by a dry run on the meta device."""
    if "device" in kwargs:
        kwargs = {**kwargs, "device": "meta"}
    try:
        meta_args, meta_kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
        result = func(*meta_args, **meta_kwargs)
    except (RuntimeError, NotImplementedError):
        return True  # Its result depends on the data.
    return all(tensor.nbytes <= _LARGEST_REAL_BYTES for tensor in _tensors_in(result))


def _leaves(value: object) -> list[Any]:
    """Flatten nested tuples, lists and dicts. It is far quicker than torch's tree_leaves, and enough for operators."""
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, (tuple, list)):
        return [value]
    leaves = []
    for item in value:
        leaves += _leaves(item)
    return leaves


def _tensors_in(value: object) -> list[torch.Tensor]:
    return [leaf for leaf in _leaves(value) if isinstance(leaf, torch.Tensor)]


def _storage_id(tensor: torch.Tensor) -> int:
    return id(tensor.untyped_storage())


def _layout(tensor: torch.Tensor) -> _Layout:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype


def _masks_as_positions(indices: list[torch.Tensor | None]) -> list[torch.Tensor | None]:
    """Replace each real boolean mask by the positions that it selects, which give the result a known size."""
    positions: list[torch.Tensor | None] = []
    for index in indices:
        if index is not None and index.dtype == torch.bool and not isinstance(index, FakeTensor):
            positions.extend(index.nonzero().unbind(1))
        else:
            positions.append(index)
    return positions


def _with_even_indices(output: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """Replace fake indices into `scores` by real ones, so that a router deals its tokens evenly among the experts."""
    if output.dtype != torch.int64 or output.nbytes > _LARGEST_REAL_BYTES or scores.ndim == 0:
        return output
    return (torch.arange(output.numel()) % scores.shape[-1]).view(output.shape)


def _grouped_matmul(
    left: torch.Tensor, right: torch.Tensor, offs: torch.Tensor | None = None, **_: object
) -> torch.Tensor:
    """Return an empty result of a grouped matrix product. torch's own fake kernel knows only bf16 on a GPU."""
    if left.ndim == right.ndim == 2:
        assert offs is not None  # where each group ends
        return left.new_empty(len(offs), left.shape[0], right.shape[1])
    if left.ndim == right.ndim:
        return left.new_empty(*left.shape[:-1], right.shape[-1])
    return left.new_empty(left.shape[-2], right.shape[-1])
