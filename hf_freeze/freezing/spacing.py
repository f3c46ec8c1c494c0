"""Where trainable layers should lie, and what the report says of where they do."""

import math
from collections import Counter

from torch import nn

from ..models.adapters import has_adapters
from ..models.tree import modules_by_path, text_config
from ..text import some
from .selection import Selection
from .stack import Stack


def spacing_for(count: int, depth: int) -> tuple[int, int] | None:
    """The N and the k that train `count` layers, of which the first is within the first quarter. None if none do."""
    if count < 2:
        return None
    k = math.ceil((depth - 1 - depth // 4) / (count - 1))
    first = depth - 1 - k * (count - 1)
    return (first, k) if first >= 0 else None


def spacings(depth: int) -> list[tuple[int, int]]:
    """Each N and k worth advising, from the most layers to the fewest."""
    spaced = (spacing_for(count, depth) for count in range(depth - 1, 1, -1))
    return [*filter(None, spaced), (depth - 1, 1)]


def layer_kinds(model: nn.Module, stack: Stack) -> list[str]:
    """By what the config calls each layer, and by the parts that not all of them have."""
    modules = modules_by_path(model)
    config = text_config(modules[stack.model_path])
    lists = (getattr(config, key, None) for key in ("layer_types", "layers_block_type", "attention_layers"))
    named = next((names for names in lists if isinstance(names, list) and len(names) == stack.depth), None)
    parts = [{type(part).__name__ for path in paths for part in modules[path].children()} for paths in stack.layers]
    common = set.intersection(*parts)
    return [
        " ".join([*named[i : i + 1], *sorted(own - common)] if named else sorted(own - common)) or "plain"
        for i, own in enumerate(parts)
    ]


def one_kind_only(model: nn.Module, selection: Selection) -> str | None:
    kinds, depth, k = layer_kinds(model, selection.stack), selection.stack.depth, selection.train_every
    trained, counts = {kinds[index] for index in selection.spaced}, Counter(kinds)
    missed = sorted(kind for kind in set(kinds[selection.n :]) - trained if counts[kind] > 1)
    if len(trained) > 1 or not missed:
        return None
    others = sorted(range(2, depth), key=lambda other: (abs(other - k), -other))
    mixing = next((other for other in others if len(set(kinds[selection.n :][::-other])) > 1), None)
    fix = f"; train_every={mixing} takes in more" if mixing else ""
    return f"train_every={k} picks one kind of layer only ({trained.pop()}), and none of: {some(missed)}{fix}"


def is_short_tail(model: nn.Module, selection: Selection) -> bool:
    """The last quarter or less, of whole layers: adapters are small enough to go on all of them."""
    is_short = 0 < len(selection.spaced) <= selection.stack.depth / 4
    return is_short and selection.train_every == 1 and not has_adapters(model)


def pointer_to_spacing(model: nn.Module, selection: Selection) -> str | None:
    if not is_short_tail(model, selection):
        return None
    depth, count = selection.stack.depth, len(selection.spaced)
    advice = "layers that are spaced through the depth tend to learn more than the last ones, in a slower step"
    if count == 1:
        return f"{advice}: see train_every"
    # Not every count can be spaced evenly. The next lower one takes no more memory.
    n, k = next(filter(None, (spacing_for(fewer, depth) for fewer in range(count, 1, -1))))
    trained = len(range(n, depth, k))
    return f"{advice}: FreezeTopN({n}, train_every={k}) trains {'as many' if trained == count else trained}"
