"""The settings, hooks and code of a chain's modules, as text that changes whenever one of them does."""

import inspect
import math
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from ..models.adapters import adapter_switches
from ..models.known_code import code_behind, unknown_code_in
from ..models.torch_internals import HookTable, forward_hook_tables, hook_tables, member_tables
from ..models.tree import map_leaves
from .layer_chain import LayerChain, UnsafeCall

SCALARS = (bool, int, float, str, type(None))
# Attributes that have no bearing on what a module computes.
_BOOKKEEPING = "name_or_path architectures use_cache transformers_version dtype torch_dtype problem_type".split()
_ENGINE_STATE = ("_", "ds_", "applied_", "gradient_checkpointing")
_LIBRARIES = ("hf_freeze.", "accelerate.", "deepspeed.", "peft.", "torch.", "transformers.", "trl.")
# Their hooks in a layer may hold an input of one batch, as those of aLoRA, Poly and mixed adapters do.
_HOOKING_EACH_BATCH = ("peft.", "trl.", "swift.", "axolotl.", "llamafactory.")
_SMALL_ELEMENTS = 256
_REMEMBERED = 4  # training and evaluation, each with adapters on and off


class LayerState:
    """What the chain's modules were like at one moment.

    Describing a thousand modules takes far longer than a small batch does. So this also keeps every object that those
    modules held. While they hold the very same objects, the description is still true.
    """

    def __init__(self, layer_chain: LayerChain) -> None:
        self.modules = layer_chain.modules()
        self.tensors: list[torch.Tensor] = layer_chain.tensors()
        self.users_hooks = users_hooks(self.modules)
        self._hook_of_a_batch = _hook_of_a_batch(layer_chain.layers)
        self.description = ", ".join(repr(_describe(module)) for module in self.modules)
        self.adapters = repr(adapter_switches(layer_chain.layers))
        self.settings = self.description, self.adapters
        self._classes: list[type[nn.Module]] = list(dict.fromkeys(map(type, self.modules)))
        self._containers = [*chain.from_iterable(map(_containers_of, self.modules)), *_buffers_of(layer_chain.parent)]
        self._contents = self._contents_now()

    @cached_property
    def unknown_code(self) -> str | None:
        """The name of some code in the modules that is not on our list. Ask while the state is current."""
        return unknown_code_in(self.modules)

    def check_hooks(self) -> None:
        """Raise UnsafeCall if the layers may depend on more of this batch than the decoder's inputs."""
        if self._hook_of_a_batch:
            raise UnsafeCall(f"a hook gives the layers an input of each batch ({self._hook_of_a_batch})")

    def is_current(self) -> bool:
        """Whether the modules still hold the very same objects, so that the description is still true."""
        contents = self._contents_now()
        return len(contents) == len(self._contents) and all(map(operator.is_, contents, self._contents))

    def _contents_now(self) -> list[object]:
        forwards = [kind.forward for kind in self._classes]
        return [*chain.from_iterable(self._containers), *map(type, self.modules), *forwards]


class LayerStates:
    """Gives the chain's present state. It remembers the last few, since a run goes back and forth between them."""

    def __init__(self, layer_chain: LayerChain) -> None:
        self._chain = layer_chain
        self._recent: deque[LayerState] = deque(maxlen=_REMEMBERED)

    def current(self) -> LayerState:
        for state in self._recent:
            if state.is_current():
                return state
        self._recent.appendleft(LayerState(self._chain))
        return self._recent[0]


def _containers_of(module: nn.Module) -> Iterator[Iterable[object]]:
    """Yield a live view of each collection that the module's description is made from."""
    yield vars(module).values()
    yield from (table.values() for table in member_tables(module))
    yield from (table.values() for table in hook_tables(module, in_calls=True))
    for name, value in vars(module).items():
        if not name.startswith("_") or type(value) is list:
            yield from _nested_containers(value)


def _nested_containers(value: object) -> Iterator[Iterable[object]]:
    """Yield a live view of a plain dict, list or tuple, and of each one inside it."""
    items: Iterable[object]
    if type(value) is dict:
        items = value.values()
    elif type(value) is list or type(value) is tuple:
        items = value
    else:
        return
    yield items
    for item in items:
        yield from _nested_containers(item)


def _buffers_of(module: nn.Module) -> list[Iterable[object]]:
    _parameters, buffers, _children = member_tables(module)
    return [buffers.values()]


def _describe(module: nn.Module) -> tuple[object, ...]:
    """All that a callback may have switched in one module: the code, hooks, dropout, train or eval, a LoRA scale."""
    users_code = [_code_name(table[key]) for table, key in users_hooks([module])]
    users_code += [name for name in code_behind(vars(module).get("forward")) if not name.startswith(_LIBRARIES)]
    return type(module).__name__, _code_name(module.forward), users_code, plain_settings(module)


def plain_settings(owner: object) -> list[tuple[str, object]]:
    """The attributes of a module or a config that are numbers, text, small arrays or collections of those, by name."""
    settings = []
    for name, value in vars(owner).items():
        is_bookkeeping = name.startswith(_ENGINE_STATE) or name in _BOOKKEEPING
        if _is_small_array(value) or (not is_bookkeeping and _is_plain(value)):
            # As lists, since an array's repr drops digits.
            settings.append((name, map_leaves(lambda array: array.tolist(), value, (np.ndarray, torch.Tensor))))
    return sorted(settings)


def _is_plain(value: object) -> bool:
    if type(value) is dict:
        return all(map(_is_plain, value.values()))
    if type(value) is list or type(value) is tuple:
        return all(map(_is_plain, value))
    return isinstance(value, (*SCALARS, Enum, np.generic)) or _is_small_array(value)


def _is_small_array(value: Any) -> bool:
    has_values = type(value) is np.ndarray or (type(value) is torch.Tensor and not value.is_meta)
    return has_values and math.prod(value.shape) <= _SMALL_ELEMENTS


def users_hooks(modules: Iterable[nn.Module]) -> list[tuple[HookTable, int]]:
    """The forward hooks on these modules that come from no library we know, each as its table and its key there."""
    hooks = []
    for module in modules:
        for table in forward_hook_tables(module):
            hooks += [(table, key) for key, hook in table.items() if not _code_name(hook).startswith(_LIBRARIES)]
    return hooks


def _hook_of_a_batch(layers: Iterable[nn.Module]) -> str | None:
    """The name of a hook that may give these layers an input which the decoder does not see, or None."""
    tables = (table for layer in layers for module in layer.modules() for table in forward_hook_tables(module))
    names = (_code_name(hook) for table in tables for hook in table.values())
    return next((name for name in names if name.startswith(_HOOKING_EACH_BATCH)), None)


def _code_name(function: Callable[..., object]) -> str:
    """The dotted name of the function that is behind any decorators and partial()."""
    function = inspect.unwrap(function)
    function = getattr(function, "func", function)
    return f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', type(function).__name__)}"
