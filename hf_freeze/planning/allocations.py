"""Running a model without its weights, and logging every allocation and release on the way.

Whatever touches a weight is a fake tensor, which has a size and no data. Small tensors that do not (token ids, masks,
routing) are computed for real, because models branch on them.
"""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

_LARGEST_REAL_BYTES = 2**25
_aten = torch.ops.aten
_CHOOSERS = (_aten.topk, _aten.sort, _aten.max, _aten.argmax)
_FORMULAS_FOR_GROUPED_MATMUL = ("aten._grouped_mm.default", "transformers.grouped_mm_fallback.default")
_DEVICE = torch.ops.prim.device.default
_CPU = torch.device("cpu")
_Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
_layouts: dict[tuple[Any, ...], _Layout] = {}
_views: dict[tuple[Any, ...], tuple[_Layout, int]] = {}  # with how far each starts from its source


@dataclass
class Event:
    n_bytes: int  # positive for an allocation, negative for a release
    segment: Any  # where in the step it happened
    born_in: Any
    to_gradients: bool = False  # no release: a finished gradient moves to the other account


class AllocationLog(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.fake = FakeTensorMode(allow_non_fake_inputs=True)
        self.events: list[Event] = []
        self.segment: Any = None
        self._live: dict[int, tuple[int, Any]] = {}

    def like(self, tensor: torch.Tensor) -> torch.Tensor:
        """A stand-in that exists before the step, and so is not counted."""
        with self.fake:
            return torch.empty(tensor.shape, dtype=tensor.dtype)

    def disown(self, tensor: torch.Tensor | None) -> None:
        """It no longer counts as born in the segment that made it."""
        if tensor is not None and (key := id(tensor.untyped_storage())) in self._live:
            self._live[key] = self._live[key][0], None

    def finish_gradient(self, weight: torch.Tensor) -> None:
        if weight.grad is not None and (known := self._live.pop(id(weight.grad.untyped_storage()), None)):
            self.events.append(Event(-known[0], self.segment, known[1], to_gradients=True))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _DEVICE and isinstance(args[0], FakeTensor):
            return args[0].fake_device  # most calls are this one
        if func.namespace == "prim":
            return func(*args, **kwargs or {})
        inputs = [leaf for leaf in _leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        result = self._run(func, args, kwargs or {}, any(isinstance(tensor, FakeTensor) for tensor in inputs))
        given = {id(tensor.untyped_storage()) for tensor in inputs}
        for storage in (leaf.untyped_storage() for leaf in _leaves(result) if isinstance(leaf, torch.Tensor)):
            if id(storage) not in given and id(storage) not in self._live:
                self._live[id(storage)] = (storage.nbytes(), self.segment)
                self.events.append(Event(storage.nbytes(), self.segment, self.segment))
                weakref.finalize(storage, self._release, id(storage))
        return result

    def _release(self, key: int) -> None:
        if known := self._live.pop(key, None):
            self.events.append(Event(-known[0], self.segment, known[1]))

    def _run(self, func: Any, args: Any, kwargs: Any, has_fakes: bool) -> Any:
        in_place = func._schema.is_mutable and bool(args) and isinstance(args[0], torch.Tensor)
        if not has_fakes and (in_place or func.is_view or self._is_small(func, args, kwargs)):
            return func(*args, **kwargs)
        if in_place and torch.Tag.inplace_view not in func.tags:
            return args[0]
        if func is _aten._local_scalar_dense.default:
            return False if args[0].dtype == torch.bool else 0
        if func is _aten.index.Tensor:
            args = (args[0], [part for index in args[1] for part in _positions(index)])
        if str(func) in _FORMULAS_FOR_GROUPED_MATMUL:
            with self.fake:
                return _grouped_matmul(*args[:3], **kwargs)
        result = self._faked(func, args, kwargs)
        is_choice = func.overloadpacket in _CHOOSERS
        return tree_map(lambda part: _even_choice(part, args, func), result) if is_choice else result

    def _faked(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Layers and experts repeat the same calls, and a remembered layout costs far less than torch's own cache."""
        leaves = _leaves((args, kwargs))
        call = (func, *kwargs, *(_layout(leaf) if isinstance(leaf, torch.Tensor) else repr(leaf) for leaf in leaves))
        if call in _layouts:
            shape, strides, dtype = _layouts[call]
            return FakeTensor(self.fake, torch.empty_strided(shape, strides, dtype=dtype, device="meta"), _CPU)
        if call in _views and isinstance(source := args[0], FakeTensor):
            (shape, strides, dtype), offset = _views[call]
            view = torch.empty(0, dtype=dtype, device="meta")
            view.set_(source.untyped_storage(), source.storage_offset() + offset, shape, strides)
            return FakeTensor(self.fake, view, _CPU)
        with self.fake:
            result = func(*args, **kwargs)
        given = {id(leaf.untyped_storage()) for leaf in leaves if isinstance(leaf, torch.Tensor)}
        is_new = isinstance(result, FakeTensor) and not func.is_view and id(result.untyped_storage()) not in given
        if is_new and result.device == _CPU and result.untyped_storage().nbytes() == result.nbytes:
            _layouts[call] = _layout(result)
        elif (
            isinstance(result, FakeTensor)
            and len(given) == 1
            and id(result.untyped_storage()) in given
            and not func._schema.is_mutable
        ):
            _views[call] = _layout(result), result.storage_offset() - args[0].storage_offset()
        return result

    def _is_small(self, func: Any, args: Any, kwargs: Any) -> bool:
        def on_meta(leaf: Any) -> Any:
            return leaf.to("meta") if isinstance(leaf, torch.Tensor) else leaf

        try:
            placed = {**kwargs, "device": "meta"} if "device" in kwargs else kwargs
            sketch = func(*tree_map(on_meta, args), **tree_map(on_meta, placed))
        except (RuntimeError, NotImplementedError):
            return True  # Its result depends on the data.
        return all(t.nbytes <= _LARGEST_REAL_BYTES for t in _leaves(sketch) if isinstance(t, torch.Tensor))


def _leaves(value: Any) -> list[Any]:
    """Far quicker than torch's tree_leaves, and operators take nothing but lists."""
    if isinstance(value, (tuple, list, dict)):
        return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in _leaves(item)]
    return [value]


def _layout(tensor: torch.Tensor) -> _Layout:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype


def _positions(index: torch.Tensor | None) -> list[torch.Tensor | None]:
    """A real mask as positions, which give the result a known size."""
    is_mask = index is not None and index.dtype == torch.bool and not isinstance(index, FakeTensor)
    return list(index.nonzero().unbind(1)) if index is not None and is_mask else [index]


def _even_choice(part: torch.Tensor, args: Any, func: Any) -> torch.Tensor:
    """A router's choice among fake scores: tokens are dealt out evenly."""
    if part.dtype != torch.int64 or part.nbytes > _LARGEST_REAL_BYTES or not args[0].ndim:
        return part
    return (torch.arange(part.numel()) % args[0].shape[-1]).view(part.shape)


def _grouped_matmul(left: torch.Tensor, right: torch.Tensor, offs: Any = None, **_: Any) -> torch.Tensor:
    """The fake kernel knows bf16 on a GPU only."""
    if left.ndim == right.ndim == 2:
        return left.new_empty(len(offs), left.shape[0], right.shape[1])
    rows = left.shape[:-1] if left.ndim == right.ndim else left.shape[-2:-1]
    return left.new_empty(*rows, right.shape[-1])
