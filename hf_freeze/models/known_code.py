"""Whose code a function or a module runs. Batches are reordered only where all of it is on our list."""

import gc
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType

from torch import nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .meta import attention_of
from .torch_internals import gradient_hook_tables, hook_tables

_KNOWN = frozenset(
    """hf_freeze torch transformers accelerate peft trl bitsandbytes deepspeed kernels liger_kernel cut_cross_entropy
    flash_attn fla mamba_ssm causal_conv1d triton einops typing_extensions llamafactory axolotl swift""".split()
)
# A model's own code, which transformers imports under this name. The control pass decides on it.
PUBLISHED = "transformers_modules"
_MOST_OBJECTS = 20_000


def is_known(name: str) -> bool:
    """Whether a dotted name belongs to a library on our list, to Python itself, or to a published model or kernel."""
    package = name.partition(".")[0]
    if package in _KNOWN or package == PUBLISHED or package in sys.stdlib_module_names:
        return True
    # A kernel from the Hub is imported under a name of its own, from the Hub's cache.
    return "/kernels--" in str(getattr(sys.modules.get(package), "__file__", "")).replace("\\", "/")


def code_behind(function: object, seen: frozenset[int] = frozenset()) -> Iterator[str]:
    """Yield the dotted name of a callable's code, and of all that it wraps. functools.wraps does not hide any."""
    if not callable(function) or isinstance(function, nn.Module) or id(function) in seen:
        return
    held: list[object] = []
    if isinstance(function, partial):
        held = [function.func, *function.args, *function.keywords.values()]
    elif inspect.ismethod(function):
        held = [function.__func__]
    elif inspect.isfunction(function):
        yield f"{function.__globals__.get('__name__')}.{function.__code__.co_name}"
        held = _closed_over(function)
    else:
        kind = function if isinstance(function, type) else type(function)
        yield f"{kind.__module__}.{kind.__qualname__}"
    for inner in held:
        yield from code_behind(inner, seen | {id(function)})


def unknown_code(functions: Iterable[object]) -> str | None:
    """The name of the first piece of code behind these callables that is not known, or None."""
    return next((name for function in functions for name in code_behind(function) if not is_known(name)), None)


def unknown_code_in(modules: Sequence[nn.Module]) -> str | None:
    """Like `unknown_code`, for these modules' classes, their hooks and the functions that were put on them."""
    functions: list[object] = []
    for kind in dict.fromkeys(type(module) for module in modules):
        functions += [*kind.__mro__, kind.forward, kind.__call__, *_functions_named_by(kind.forward)]
    for module in modules:
        # The loss function is given only the logits and the labels.
        functions += [value for name, value in vars(module).items() if name != "_loss_function"]
        functions += _registered_functions(vars(module).get("config"))
        functions += [hook for table in hook_tables(module, in_calls=True) for hook in table.values()]
    return unknown_code(functions)


def _functions_named_by(forward: Callable[..., object]) -> list[object]:
    """The functions of its module that a forward calls, any of which may have been replaced there."""
    function = inspect.unwrap(forward)
    if not inspect.isfunction(function):
        return []
    return list(filter(inspect.isfunction, map(function.__globals__.get, _names_in(function.__code__))))


def _registered_functions(config: object) -> list[object]:
    """The functions for attention and for its mask that a config chooses by name."""
    name = attention_of(config)
    return [ALL_ATTENTION_FUNCTIONS.get(name), ALL_MASK_ATTENTION_FUNCTIONS.get(name)] if isinstance(name, str) else []


def unknown_hook_on(weights: Iterable[nn.Parameter]) -> str | None:
    """Like `unknown_code`, for the hooks that see these weights' gradients."""
    return unknown_code(hook for weight in weights for table in gradient_hook_tables(weight) for hook in table.values())


def can_reach(start: object, is_target: Callable[[object], bool]) -> bool:
    """Whether a callable may get at a target through what it holds or names. True if it holds too much to tell."""
    pending = [start]
    seen: set[int] = set()
    while pending and len(seen) < _MOST_OBJECTS:
        item = pending.pop()
        if id(item) not in seen:
            seen.add(id(item))
            if is_target(item):
                return True
            pending += _within_reach_of(item)
    return bool(pending)


def _within_reach_of(item: object) -> list[object]:
    if inspect.ismodule(item) or (isinstance(item, type) and is_known(item.__module__)):
        return []
    if not inspect.isfunction(item):
        return gc.get_referents(item)
    if is_known(item.__globals__.get("__name__", "")):
        return _closed_over(item)
    names = set(_names_in(item.__code__))
    named = [item.__globals__[name] for name in names if name in item.__globals__]
    own_modules = [value for value in named if inspect.ismodule(value) and not is_known(value.__name__)]
    return [*_closed_over(item), *named, *(vars(module).get(name) for module in own_modules for name in names)]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _closed_over(function: FunctionType) -> list[object]:
    """The values that a function carries with it."""
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it has no value yet
            values.append(cell.cell_contents)
    return values
