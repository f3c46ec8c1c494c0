"""Counts, sizes, names and switches, as arguments or as text. A parser accepts its own result."""

import math
import numbers
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..findings import FreezeError
from .cards import CARD_NAMES, card_sold_as, named_card

AUTO = "auto"
TRUE_WORDS, FALSE_WORDS = ("true", "1", "yes", "y", "t", "on"), ("false", "0", "no", "n", "f", "off")
# What people write for "none" where a name is expected, and what a YAML file's `false` or `no` becomes.
_OFF_WORDS, _ON_WORDS = ("false", "no", "off", "none", "null"), ("true", "yes", "on")
Amount = int | float | str
Patterns = str | Iterable[str] | None

_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?)\s*(?:([kmgt])(i?)b?|b)", re.IGNORECASE)


def parse_amount(given: Any, _option: str = "") -> Amount:
    value = given
    if isinstance(given, str):
        if given.strip().lower() == AUTO:
            return AUTO
        value = to_number(given)
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return int(value)
    if isinstance(value, float) and 0 <= value <= 1:
        return value
    raise FreezeError(
        f"The number of layers to freeze (freeze_top_layers) cannot be {given!r}. Give a count (40), a count to "
        "leave trainable (-8), a share between 0 and 1 (0.5), or 'auto'."
    )


def layer_count(n: Amount, depth: int, layers_path: str) -> int:
    if isinstance(n, str):
        raise FreezeError("'auto' needs a run to plan for: use FreezeTopN('auto'), or take N from plan_memory().")
    if isinstance(n, float):
        return math.floor(n * depth + 1e-9)
    if abs(n) > depth:
        wish = f"freeze {n} layers" if n > 0 else f"leave {-n} layers trainable (n={n})"
        raise FreezeError(f"Cannot {wish}: {layers_path} has {depth}. Give a number from -{depth} to {depth}.")
    return n if n >= 0 else depth + n


def parse_spacing(given: Any, option: str) -> int | str:
    if isinstance(given, str) and given.strip().lower() == AUTO:
        return AUTO
    try:
        return positive_int(given, option)
    except FreezeError:
        raise FreezeError(f"{option} must be a whole number above 0, or 'auto', not {given!r}.") from None


def split_names(given: Patterns, option: str) -> tuple[str, ...]:
    """One name, several, or several joined by commas."""
    items = [] if given is None else [given] if isinstance(given, str) or not isinstance(given, Iterable) else given
    names: list[str] = []
    for item in items:
        if not isinstance(item, str) or not item.replace(",", " ").split():
            raise FreezeError(f"{option} takes names as text, not {item!r}.")
        names += item.replace(",", " ").split()
    return tuple(names)


def to_number(text: str) -> int | float | None:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return None


def positive_int(given: Any, option: str) -> int:
    value = to_number(given) if isinstance(given, str) else given
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise FreezeError(f"{option} must be a whole number above 0, not {given!r}.")
    return int(value)


def parse_size(given: Any, option: str, *, card: bool = False) -> int:
    """Bytes from "80GB", "79.35GiB" or an int. Units are powers of 1024, as memory is sold."""
    if isinstance(given, int) and not isinstance(given, bool) and given > 0:
        return given
    if card and isinstance(given, str) and (known := named_card(given)):
        return known
    match = _SIZE.fullmatch(given.strip()) if isinstance(given, str) else None
    if match is None or float(match[1]) == 0:
        cards = f", or one of {', '.join(CARD_NAMES)}" if card else ""
        raise FreezeError(
            f"{option} cannot be read as a size: {given!r}. Give a number and a unit, such as 80GB{cards}."
        )
    if card and (match[2] or "").lower() == "g" and not match[3]:
        return card_sold_as(float(match[1]))
    return int(float(match[1]) * 1024 ** ("kmgt".index(match[2].lower()) + 1 if match[2] else 0))


def dtype_name(given: Any) -> str:
    """torch's name for it. Any other word, such as "auto", is only put in lower case."""
    name = str(given).lower().removeprefix("torch.")
    return {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16"}.get(name, name)


def switch(given: Any, option: str) -> bool:
    word = str(given).strip().lower()
    if word not in TRUE_WORDS + FALSE_WORDS:
        raise FreezeError(f"{option} takes true or false, not {given!r}.")
    return word in TRUE_WORDS


def means_off(given: Any) -> bool:
    """Whether this is False or a word for it. A path is never such a word."""
    return isinstance(given, bool | str) and str(given).strip().lower() in _OFF_WORDS


def module_path(given: Any, option: str) -> str:
    if not isinstance(given, str):
        raise FreezeError(f"{option} takes a dotted path such as 'model.layers', not {given!r}.")
    return given


def folder_path(given: Any, option: str) -> Path:
    if isinstance(given, str) and given.strip().lower() in _ON_WORDS:
        raise FreezeError(f"{option} takes the path of a folder, not {given!r}. For one of that name, write ./{given}.")
    if not isinstance(given, str | os.PathLike) or given == "":
        raise FreezeError(f"{option} takes the path of a folder, not {given!r}.")
    return Path(given).expanduser()
