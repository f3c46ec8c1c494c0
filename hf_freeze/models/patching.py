"""Temporary changes to objects that are not ours, each with its undoing."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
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


def wrapped(original: Callable[..., Any], wrapper: Callable[..., Any], *first: Any) -> Callable[..., Any]:
    """Calls `wrapper(*first, original, *args, **kwargs)`. The original's signature stays visible."""
    return update_wrapper(partial(wrapper, *first, original), original)


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    return replaced(owner, name, wrapped(getattr(owner, name), wrapper))
