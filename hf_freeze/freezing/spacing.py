"""Advice on spacing the trainable layers through the model's depth with `train_every`."""

import math
from collections import Counter
from typing import NamedTuple

from torch import nn

from ..config.dialect import python_or_setting
from ..models.adapters import has_adapters
from ..models.tree import modules_by_path, text_config
from ..text import some
from .selection import Selection
from .stack import Stack

# The config keys under which models list the type of each layer.
_LAYER_TYPE_KEYS = ("layer_types", "layers_block_type", "attention_layers")


class Spacing(NamedTuple):
    """Train layer `n`, and every `train_every`-th layer after it."""

    n: int
    train_every: int


def spacing_for(count: int, depth: int) -> Spacing | None:
    """Return the even spacing of `count` layers from the first quarter to the last layer, or None if there is none."""
    if count < 2:
        return None
    last = depth - 1
    latest_start = depth // 4
    gaps = count - 1
    train_every = math.ceil((last - latest_start) / gaps)
    first = last - train_every * gaps
    if first < 0:
        return None
    return Spacing(first, train_every)


def _spacings_of_at_most(count: int, depth: int) -> list[Spacing]:
    """Return the even spacings of `count` layers or fewer, from the most layers down to two."""
    found = []
    for fewer in range(count, 1, -1):
        spacing = spacing_for(fewer, depth)
        if spacing is not None:
            found.append(spacing)
    return found


def spacings(depth: int) -> list[Spacing]:
    """Return each spacing that is worth advising, from the most trainable layers to the fewest."""
    last_layer_only = Spacing(n=depth - 1, train_every=1)
    return [*_spacings_of_at_most(depth - 1, depth), last_layer_only]


def layer_kinds(model: nn.Module, stack: Stack) -> list[str]:
    """Label each layer with its type in the config, and the classes of those children that not all layers have."""
    modules = modules_by_path(model)
    configured_types = _configured_layer_types(modules[stack.model_path], stack.depth)
    classes_by_layer = []
    for paths in stack.layers:
        classes: set[str] = set()
        for path in paths:
            classes.update(type(child).__name__ for child in modules[path].children())
        classes_by_layer.append(classes)
    common_classes = set.intersection(*classes_by_layer)

    kinds = []
    for index, classes in enumerate(classes_by_layer):
        words = sorted(classes - common_classes)
        if configured_types:
            words.insert(0, configured_types[index])
        kinds.append(" ".join(words) or "plain")
    return kinds


def _configured_layer_types(model: nn.Module, depth: int) -> list[str] | None:
    config = text_config(model)
    for key in _LAYER_TYPE_KEYS:
        layer_types = getattr(config, key, None)
        if isinstance(layer_types, list) and len(layer_types) == depth:
            return layer_types
    return None


def single_kind_advice(model: nn.Module, selection: Selection) -> str | None:
    """Return a line for the report if the model has several kinds of layer, and `train_every` picks only one."""
    kinds = layer_kinds(model, selection.stack)
    eligible_kinds = kinds[selection.n :]
    trained_kinds = {kinds[index] for index in selection.spaced}
    layers_of_kind = Counter(kinds)
    # A kind with a single layer, such as a dense first layer, is not worth mentioning.
    missed_kinds = sorted(kind for kind in set(eligible_kinds) - trained_kinds if layers_of_kind[kind] > 1)
    if len(trained_kinds) > 1 or not missed_kinds:
        return None
    line = (
        f"train_every={selection.train_every} picks one kind of layer only ({trained_kinds.pop()}), "
        f"and none of: {some(missed_kinds)}"
    )
    better = _nearest_step_mixing_kinds(eligible_kinds, selection.train_every, selection.stack.depth)
    if better is not None:
        line += f"; {python_or_setting(f'train_every={better}', freeze_train_every=better)} takes in more"
    return line


def _nearest_step_mixing_kinds(kinds: list[str], train_every: int, depth: int) -> int | None:
    """Return the value nearest to `train_every` that picks several of these kinds. Of two as near, the larger."""
    nearest_first = sorted(range(2, depth), key=lambda step: (abs(step - train_every), -step))
    for step in nearest_first:
        picked = kinds[::-step]  # counted down from the last layer
        if len(set(picked)) > 1:
            return step
    return None


def is_short_tail(model: nn.Module, selection: Selection) -> bool:
    """Whether the request trains only consecutive whole layers, in the last quarter of the model."""
    if has_adapters(model):
        return False  # adapters are small enough to go on all layers
    is_short = 0 < len(selection.spaced) <= selection.stack.depth / 4
    return is_short and selection.train_every == 1


def spacing_advice(model: nn.Module, selection: Selection) -> str | None:
    """Return a line for the report that suggests `train_every`, if only the last few layers train."""
    if not is_short_tail(model, selection):
        return None
    depth = selection.stack.depth
    count = len(selection.spaced)
    advice = "layers that are spaced through the depth tend to learn more than the last ones, in a slower step"
    if count == 1:
        return f"{advice}: see train_every"
    # Not every count can be spaced evenly. The next lower one takes no more memory.
    n, train_every = _spacings_of_at_most(count, depth)[0]
    spaced_count = len(range(n, depth, train_every))
    how_many = "as many" if spaced_count == count else spaced_count
    in_python = f"FreezeTopN({n}, train_every={train_every})"
    spaced = python_or_setting(in_python, freeze_top_layers=n, freeze_train_every=train_every)
    return f"{advice}: {spaced} trains {how_many}"
