"""Changes to objects that are not ours. Each wrapper has a name, is listed by `active_patches`, and can be removed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any
from weakref import WeakSet

_ABSENT = object()
_active: "WeakSet[Patch]" = WeakSet()


def active_patches() -> list["Patch"]:
    """Every wrapper of ours that is in place in this process, by name."""
    return sorted(_active, key=lambda patch: patch.name)


class Patch:
    """An attribute that we have put on an object, a class or a module. As a context, it is removed on leaving."""

    def __init__(self, owner: Any, attribute: str, value: Any, code: Callable[..., Any]) -> None:
        """Set `owner.attribute` to `value`, remembering what was there for `remove`.

        `code` is our function behind `value`. It names the patch, and a wrapper calls it until the patch is removed.
        """
        self.owner, self.attribute = owner, attribute
        self.code: Callable[..., Any] | None = code  # None once it is removed
        self._value = value
        self._shadowed = vars(owner).get(attribute)
        self._put(value)
        _active.add(self)

    @property
    def name(self) -> str:
        """A label of the patched attribute and our function that it runs, such as "Trainer.train: _train"."""
        owner_name = getattr(self.owner, "__name__", type(self.owner).__name__)
        function = getattr(self.code, "func", self.code)  # looks inside a functools.partial
        function_name = getattr(function, "__qualname__", type(function).__name__)
        return f"{owner_name}.{self.attribute}: {function_name}"

    def remove(self) -> None:
        """Put back what was there. If other code has wrapped or replaced ours since, theirs stays."""
        self.code = None
        _active.discard(self)
        if vars(self.owner).get(self.attribute) is not self._value:
            return
        if self._shadowed is not None:
            self._put(self._shadowed)
        elif isinstance(self.owner, type):
            delattr(self.owner, self.attribute)
        else:
            del vars(self.owner)[self.attribute]

    def _put(self, value: Any) -> None:
        if isinstance(self.owner, type):
            setattr(self.owner, self.attribute, value)
        else:
            vars(self.owner)[self.attribute] = value  # past a module's __setattr__, which is slow

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy of a model has copies of its patches, which are listed too."""
        vars(self).update(state)
        if self.code is not None:
            _active.add(self)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.remove()


class Wrapping(Patch):
    """Routes one object's method through `wrapper(original, *args, **kwargs)`. Its signature stays visible.

    If it cannot be taken out, because other code has wrapped it in turn, removing it makes it call straight through.
    """

    def __init__(self, owner: Any, method: str, wrapper: Callable[..., Any], original: Callable[..., Any]) -> None:
        routed = update_wrapper(partial(_call_through, self, original), original)
        super().__init__(owner, method, routed, wrapper)


def _call_through(patch: Patch, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if patch.code is None:
        return original(*args, **kwargs)
    return patch.code(original, *args, **kwargs)


def around(owner: Any, method: str, wrapper: Callable[..., Any]) -> Wrapping:
    """Wrap a method of one instance, or a function of a module."""
    return Wrapping(owner, method, wrapper, getattr(owner, method))


def around_every(kind: type, method: str, wrapper: Callable[..., Any]) -> Patch:
    """Route a method of every instance of a class through `wrapper(bound_original, instance, *args, **kwargs)`."""
    original = getattr(kind, method)

    def routed(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call the method through the wrapper, or directly if the patch was removed but is still wrapped by others."""
        if patch.code is None:
            return original(instance, *args, **kwargs)
        return patch.code(partial(original, instance), instance, *args, **kwargs)

    patch = Patch(kind, method, update_wrapper(routed, original), wrapper)
    return patch


def override_property(kind: type, attribute: str, getter: Callable[[Any], Any]) -> None:
    """Give a class this property, unless it has it already."""
    if getattr(vars(kind).get(attribute), "fget", None) is not getter:
        overriding = _Property(getter)
        overriding.patch = Patch(kind, attribute, overriding, getter)


class _Property(property):
    """A property that keeps its patch alive, and so listed."""

    patch: Patch


@contextmanager
def replaced(owner: Any, attribute: str, value: Any) -> Iterator[None]:
    """Give an attribute of one instance or module another value for the length of a block. For code, use `around`."""
    previous = vars(owner).get(attribute, _ABSENT)
    vars(owner)[attribute] = value
    try:
        yield
    finally:
        if previous is _ABSENT:
            vars(owner).pop(attribute, None)
        else:
            vars(owner)[attribute] = previous
