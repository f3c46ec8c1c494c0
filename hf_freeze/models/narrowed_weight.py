"""A frozen fp32 weight that is held in 16 bits, and never lets that round a write to it."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from ..config.dialect import option
from ..findings import FreezeError
from .torch_internals import as_plain_tensors, write_count

_WRITES_BEFORE = "_hf_freeze_writes_before"
_WANT_ONE_DTYPE = (torch.lerp, torch.Tensor.lerp, torch.Tensor.lerp_)
_METHODS_THAT_READ = "__add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ add sub mul div".split()
_METHODS_THAT_WRITE = """__iadd__ __isub__ __imul__ __itruediv__ __ipow__ add_ addcdiv_ addcmul_ addmm_ clamp_ clip_
    div_ fill_ index_add_ index_fill_ lerp_ masked_fill_ mul_ neg_ normal_ sub_ uniform_ zero_""".split()


class _WritingInFp32:
    """A tensor's arithmetic in fp32. A method that writes first returns the tensor's weight to that."""

    def _widen(self) -> None:
        raise NotImplementedError

    def copy_(self: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
        if _has_same_values(self, source):
            return self  # as when an average of all weights is swapped in, which must cost no memory
        _refuse_if_in_16_bits(source)
        self._widen()
        return torch.Tensor.copy_(self, source, *args, **kwargs)

    def clone(self: Any, **options: Any) -> torch.Tensor:
        """A copy is in fp32, as it would be without us: it may be an average in the making."""
        return self.to(torch.float32, copy=True, **options)

    def __setitem__(self: Any, index: Any, source: Any) -> None:
        if not (isinstance(source, torch.Tensor) and _share_memory(self, source)):  # one of its own rows is exact
            _refuse_if_in_16_bits(source)
        self._widen()
        torch.Tensor.__setitem__(self, index, source)


def _widening_first(name: str) -> Callable[..., Any]:
    def write(self: _WritingInFp32, *args: Any, **kwargs: Any) -> Any:
        self._widen()
        return getattr(torch.Tensor, name)(self, *args, **kwargs)

    return write


def _reading_in_fp32(name: str) -> Callable[..., Any]:
    def read(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return getattr(torch.Tensor, name)(self.float(), *args, **kwargs)

    return read


for _name in _METHODS_THAT_READ:  # whose results may be written back
    setattr(_WritingInFp32, _name, _reading_in_fp32(_name))
for _name in _METHODS_THAT_WRITE:
    setattr(_WritingInFp32, _name, _widening_first(_name))


class NarrowedWeight(_WritingInFp32, nn.Parameter):
    """It computes as a plain parameter does, and becomes one again when its dtype changes.

    A write by one of its methods, or by one of its `.data`'s, is made in fp32. Any other, as through a view, cannot be
    caught in time: `refuse_if_edited` finds it afterwards.
    """

    def detach(self) -> torch.Tensor:
        return _DataOfWeight.of(self, self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "NarrowedWeight":
        """A copy of the model takes no more memory than the model."""
        return memo.setdefault(id(self), NarrowedWeight(torch.clone(torch.detach(self)), self.requires_grad))

    @property
    def data(self) -> torch.Tensor:
        """Unlike a plain parameter's, it shares the weight's count of writes."""
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        is_alike = (value.dtype, value.device, value.shape) == (self.dtype, self.device, self.shape)
        if is_alike and not _has_same_values(self, value):
            _refuse_if_in_16_bits(value)
        if value.dtype != self.dtype:
            stop_guarding(self)
        torch.Tensor.data.__set__(self, value)

    def _widen(self) -> None:
        refuse_if_edited([self])
        self.data = self.detach().float()


class _DataOfWeight(_WritingInFp32, torch.Tensor):
    """What `.data` and `detach()` give for a narrowed weight. The results of its operators are plain tensors."""

    weight: nn.Parameter

    @classmethod
    def of(cls, tensor: torch.Tensor, weight: nn.Parameter) -> "_DataOfWeight":
        alias = torch.detach(tensor).as_subclass(cls)
        alias.weight = weight
        return alias

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with as_plain_tensors():
            if function in _WANT_ONE_DTYPE and args[0].dtype == torch.float32:
                args = [arg.float() if isinstance(arg, cls) else arg for arg in args]
            return function(*args, **(kwargs or {}))

    def detach(self) -> torch.Tensor:
        return self.of(self, self.weight)

    def _widen(self) -> None:
        """Follow the weight to fp32, unless it has been given other data since."""
        if isinstance(self.weight, NarrowedWeight) and self.data_ptr() == self.weight.data_ptr():
            self.weight._widen()
            self.data = self.weight.detach()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return torch.detach(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return torch.clone(self)


def is_plain_parameter(weight: object) -> bool:
    """Whether this is a parameter that holds its values as they are, and not a quantizer's or a lazy one."""
    return type(weight) in (nn.Parameter, NarrowedWeight)


def guard(weight: nn.Parameter) -> None:
    """Make a plain parameter a NarrowedWeight. Writes that it has had so far do not count as edits."""
    if is_plain_parameter(weight):
        weight.__class__ = NarrowedWeight
        vars(weight)[_WRITES_BEFORE] = write_count(weight)


def stop_guarding(weight: nn.Parameter) -> None:
    if isinstance(weight, NarrowedWeight):
        weight.__dict__.pop(_WRITES_BEFORE, None)
        weight.__class__ = nn.Parameter


def refuse_if_edited(weights: Iterable[torch.Tensor]) -> None:
    """Raise if any of these has been written to while it was in 16 bits."""
    for weight in weights:
        # A copy of a weight has no count to go by. An average of the model writes the same values into it.
        writes_before = vars(weight).get(_WRITES_BEFORE) if isinstance(weight, NarrowedWeight) else None
        if writes_before is not None and write_count(weight) != writes_before:
            raise _rounded_edit()


def _refuse_if_in_16_bits(source: object) -> None:
    """Such values were probably computed from a narrowed weight, and so are rounded already."""
    if isinstance(source, torch.Tensor) and source.is_floating_point() and source.element_size() == 2:
        raise _rounded_edit()


def _rounded_edit() -> FreezeError:
    return FreezeError(
        "A frozen weight that is held in 16 bits was edited in a way that rounds the edit. Edit the model before you "
        f"make the Trainer, or pass {option('store_16bit=False', freeze_store_16bit=False)}."
    )


def _share_memory(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    return bool(tensor.untyped_storage().data_ptr() == other.untyped_storage().data_ptr())


def _has_same_values(weight: torch.Tensor, source: object) -> bool:
    if not isinstance(source, torch.Tensor) or source.shape != weight.shape:
        return False
    return source.data_ptr() == weight.data_ptr() or torch.equal(weight.to(source.device, source.dtype), source)
