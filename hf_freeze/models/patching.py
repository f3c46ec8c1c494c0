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


@contextmanager
def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Route calls of a method through `wrapper(original, *args, **kwargs)`. Its signature stays visible."""
    original = getattr(owner, name)
    with replaced(owner, name, update_wrapper(partial(wrapper, original), original)):
        yield
