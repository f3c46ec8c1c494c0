"""Temporary changes to objects that are not ours, each with its undoing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any

_ABSENT = object()


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Shadow an attribute on one instance or module."""
    previous = vars(owner).get(name, _ABSENT)
    vars(owner)[name] = value
    try:
        yield
    finally:
        if previous is _ABSENT:
            vars(owner).pop(name, None)
        else:
            vars(owner)[name] = previous


class Wrapping:
    """Routes one object's method through `wrapper(original, *args, **kwargs)`, from now until it is removed.

    The original's signature stays visible. As a context manager, it is removed on leaving.
    """

    def __init__(self, owner: Any, name: str, wrapper: Callable[..., Any], original: Callable[..., Any]) -> None:
        self.owner, self.name = owner, name
        self.wrapper: Callable[..., Any] | None = wrapper
        self._shadowed = vars(owner).get(name)
        self._installed = update_wrapper(partial(_call_through, self, original), original)
        vars(owner)[name] = self._installed

    def remove(self) -> None:
        """Put back what was there. If other code has wrapped or replaced ours since, theirs stays and ours is idle."""
        self.wrapper = None
        attributes = vars(self.owner)
        if attributes.get(self.name) is not self._installed:
            return
        if self._shadowed is None:
            del attributes[self.name]
        else:
            attributes[self.name] = self._shadowed

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.remove()


def _call_through(wrapping: Wrapping, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if wrapping.wrapper is None:
        return original(*args, **kwargs)
    return wrapping.wrapper(original, *args, **kwargs)


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> Wrapping:
    """Wrap a method of one instance, or a function of a module."""
    return Wrapping(owner, name, wrapper, getattr(owner, name))
