"""A parameter whose value is not in memory, and is worked out whenever something reads it."""

from collections.abc import Callable
from typing import Any, Protocol, TypeGuard

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

from .placeholder import placeholder_like
from .torch_internals import as_plain_tensors, write_count

# These say nothing of a tensor's values, and give no way to them.
_METADATA = """shape size dim ndim ndimension numel nelement __len__ dtype type element_size itemsize nbytes device
    get_device is_cpu is_cuda is_meta is_xpu is_mps is_xla layout is_sparse is_quantized is_nested is_floating_point
    is_complex is_inference requires_grad requires_grad_ grad grad_fn is_leaf retains_grad _grad _base _version
    __hash__ __dir__ register_hook register_post_accumulate_grad_hook _backward_hooks _post_accumulate_grad_hooks
    _has_compatible_shallow_copy_type""".split()
# Whoever calls these can then write to the tensor's memory out of our sight.
_ESCAPES = ("data_ptr", "untyped_storage", "storage", "_typed_storage", "numpy", "__array__", "__dlpack__")


class Maker(Protocol):
    """How to make a lazy weight's value."""

    def value(self) -> torch.Tensor:
        """A new tensor on the host."""


class LazyWeight(nn.Parameter):
    """A weight that takes no memory until it has to.

    An operation that only reads it gets the true value, which is then dropped. One that writes to it, keeps a view of
    it or needs its gradient turns this very object into a plain nn.Parameter. Code that goes around torch's overrides
    gets its placeholder.
    """

    maker: Maker
    owner: torch.Tensor | None = None  # in what detach() returns, the weight that it was called on

    @classmethod
    def like(cls, outline: torch.Tensor, maker: Maker, requires_grad: bool) -> "LazyWeight":
        """Make one with the shape and dtype of `outline`."""
        with torch.inference_mode(False):
            weight = cls(placeholder_like(outline, maker.value), requires_grad)
        weight.maker = maker
        return weight

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        is_property = function.__name__ in ("__get__", "__set__")
        name = function.__self__.__name__ if is_property else function.__name__  # type: ignore[attr-defined]
        is_cast = name == "type" and (len(args) > 1 or kwargs)
        if name in _METADATA and not is_cast:
            with as_plain_tensors():
                return function(*args, **kwargs)
        if name == "is_contiguous":
            return True
        if name == "detach":
            return args[0].lazy_alias()
        if name == "data" and function.__name__ == "__set__":
            return _set_data(*args)
        if name == "copy_" and _is_copy_of_same_values(*args[:2]):
            return args[0]  # as when a checkpoint is loaded
        return _call_with_values(function, args, kwargs, escapes=name in _ESCAPES)

    def lazy_alias(self) -> torch.Tensor:
        """What detach() returns. It is lazy too, so that a state dict reads nothing."""
        owner = _owner_of(self)
        if not is_lazy(owner):
            return owner.detach()
        alias = LazyWeight.like(self, self.maker, requires_grad=False)
        alias.owner = owner
        return alias

    def __deepcopy__(self, memo: dict[int, object]) -> Any:
        if not is_lazy(self):
            return _owner_of(self).detach().clone()
        return memo.setdefault(id(self), LazyWeight.like(self, self.maker, self.requires_grad))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle holds the true value."""
        return nn.Parameter(value_of(self), self.requires_grad).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyWeight(shape={tuple(self.shape)}, dtype={self.dtype})"


def is_lazy(tensor: object) -> TypeGuard[LazyWeight]:
    """Whether this is a weight, or a detached alias of one, whose value is still not in memory."""
    return isinstance(tensor, LazyWeight) and isinstance(_owner_of(tensor), LazyWeight)


def value_of(tensor: torch.Tensor) -> torch.Tensor:
    """A weight's values as a plain tensor. A lazy weight stays lazy, and the result is then a copy."""
    if is_lazy(tensor):
        return tensor.maker.value()
    return _owner_of(tensor).detach()


def _owner_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.owner if isinstance(tensor, LazyWeight) and tensor.owner is not None else tensor


def _become_real(weight: torch.Tensor, value: torch.Tensor) -> None:
    """Turn a lazy weight into a plain nn.Parameter with this data. An optimizer that holds it still does."""
    del vars(weight)["maker"]
    vars(weight).pop("owner", None)
    weight.__class__ = nn.Parameter
    weight.data = value


def _set_data(weight: LazyWeight, value: torch.Tensor) -> None:
    if value is not weight:
        _become_real(weight, value_of(value))


def _is_copy_of_same_values(target: torch.Tensor, source: object = None) -> bool:
    if not (is_lazy(target) and isinstance(source, torch.Tensor)):
        return False
    return torch.equal(value_of(target), value_of(source).to("cpu", target.dtype))


def _call_with_values(function: Callable[..., Any], args: Any, kwargs: dict[str, Any], escapes: bool) -> Any:
    """Call the function with each lazy weight's value in its place. A weight keeps its value if it now has to."""
    values: dict[torch.Tensor, torch.Tensor] = {}  # by the weight that they belong to

    def with_value(item: object) -> object:
        if not isinstance(item, LazyWeight):
            return item
        owner, needs_gradient = _owner_of(item), item.requires_grad and torch.is_grad_enabled()
        if is_lazy(item) and owner not in values:
            with torch.inference_mode(False):
                values[owner] = value_of(owner)
        if needs_gradient:
            if is_lazy(item):
                _become_real(owner, values.pop(owner))
            if item is not owner:  # nn.Parameter() was called on an alias, and that is what has to get the gradient
                _become_real(item, owner.data)
            return item
        if not is_lazy(item):
            return owner.detach()
        return values[owner]

    args, kwargs = tree_map(with_value, (args, kwargs))
    writes_before = {owner: write_count(value) for owner, value in values.items()}
    result = function(*args, **kwargs)

    plain_results = [item for item in tree_leaves(result) if isinstance(item, torch.Tensor) and not item.is_sparse]
    storages = {id(item.untyped_storage()) for item in plain_results if not is_lazy(item)}
    for owner, value in values.items():
        is_written = write_count(value) != writes_before[owner]
        if is_written or escapes or id(value.untyped_storage()) in storages:
            _become_real(owner, value)
        if is_written:
            torch.autograd.graph.increment_version(owner)
    return result
