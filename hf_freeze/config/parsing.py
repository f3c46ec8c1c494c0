"""Parsers of counts, sizes, names and switches, given as Python values or as text.

Each takes the value and the option's name for its error message, and accepts its own result as input.
"""

import math
import numbers
import os
import re
from collections.abc import Iterable
from pathlib import Path

from ..findings import FreezeError
from .cards import CARDS, card_sold_as, named_card

AUTO = "auto"
TRUE_WORDS = ("true", "1", "yes", "y", "t", "on")
FALSE_WORDS = ("false", "0", "no", "n", "f", "off")
# What people write for "none" where a name is expected, and what a YAML file's `false` or `no` becomes.
_OFF_WORDS = ("false", "no", "off", "none", "null")
_ON_WORDS = ("true", "yes", "on")

Amount = int | float | str  # of layers: a count, a share, or "auto"
Patterns = str | Iterable[str] | None

# A number and a unit: "80GB", "79.35 GiB", "2g" or "512b".
_SIZE = re.compile(r"(?P<number>\d{1,20}(?:\.\d+)?)\s*(?:(?P<prefix>[kmgt])(?P<binary>i?)b?|b)", re.IGNORECASE)
_BYTES_BY_PREFIX = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
_DTYPE_ALIASES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16"}


def _is_word(given: object, *words: str) -> bool:
    """Whether `given` is text that spells one of the words, in any case."""
    return isinstance(given, str) and given.strip().lower() in words


def parse_amount(given: object, _option: str = "") -> Amount:
    """Parse how many layers to freeze: a whole number, a share from 0 to 1, or "auto"."""
    if _is_word(given, AUTO):
        return AUTO
    value = to_number(given) if isinstance(given, str) else given
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return int(value)
    if isinstance(value, float) and 0 <= value <= 1:
        return value
    raise FreezeError(
        f"The number of layers to freeze (freeze_top_layers) cannot be {given!r}. Give a count (40), a count to "
        "leave trainable (-8), a share between 0 and 1 (0.5), or 'auto'."
    )


def layer_count(n: Amount, depth: int, layers_path: str) -> int:
    """Convert `n` to the number of layers to freeze, in a model of `depth` layers.

    An int is a count, a negative int the count left trainable, and a float a share, rounded down. "auto" raises.
    `layers_path` only names the list of layers in an error.
    """
    if isinstance(n, str):
        raise FreezeError("'auto' needs a run to plan for: use FreezeTopN('auto'), or take N from plan_memory().")
    if isinstance(n, float):
        return math.floor(n * depth + 1e-9)  # 0.29 * 100 falls just short of 29 in floating point
    if abs(n) > depth:
        request = f"freeze {n} layers" if n > 0 else f"leave {-n} layers trainable (n={n})"
        raise FreezeError(f"Cannot {request}: {layers_path} has {depth}. Give a number from -{depth} to {depth}.")
    return n if n >= 0 else depth + n


def parse_spacing(given: object, option: str) -> int | str:
    """Parse the distance between trainable layers: a whole number above 0, or "auto"."""
    if _is_word(given, AUTO):
        return AUTO
    try:
        return positive_int(given, option)
    except FreezeError:
        raise FreezeError(f"{option} must be a whole number above 0, or 'auto', not {given!r}.") from None


def split_names(given: Patterns, option: str) -> tuple[str, ...]:
    """Parse one name, a list of names, or names that are joined by commas or spaces."""
    if given is None:
        return ()
    is_list = isinstance(given, Iterable) and not isinstance(given, str)
    items = given if is_list else [given]
    names: list[str] = []
    for item in items:
        words = item.replace(",", " ").split() if isinstance(item, str) else []
        if not words:
            raise FreezeError(f"{option} takes names as text, not {item!r}.")
        names += words
    return tuple(names)


def to_number(text: str) -> int | float | None:
    """Read text as an int, or failing that as a float. Return None if it is neither."""
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return None


def positive_int(given: object, option: str) -> int:
    """Parse a whole number above 0."""
    value = to_number(given) if isinstance(given, str) else given
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise FreezeError(f"{option} must be a whole number above 0, not {given!r}.")
    return int(value)


def parse_size(given: object, option: str, *, card: bool = False) -> int:
    """Return the bytes in "80GB", "79.35GiB" or an int. Units are powers of 1024, as memory is sold.

    With `card`, the size is a GPU's: it may be a name such as "T4", and "80GB" means what is usable of a GPU that
    is sold as such.
    """
    if isinstance(given, int) and not isinstance(given, bool) and given > 0:
        return given
    match = None
    if isinstance(given, str):
        if card and (named := named_card(given)):
            return named.usable_bytes
        match = _SIZE.fullmatch(given.strip())
    is_ambiguous_card = card and match and match[0].lower().endswith("ti")  # as a "4060Ti", which has two sizes
    if match is None or float(match["number"]) == 0 or is_ambiguous_card:
        examples = "80GB"
        if card:
            examples += f", or one of {', '.join(CARDS)}"
        raise FreezeError(
            f"{option} cannot be read as a size: {given!r}. Give a number and a unit, such as {examples}."
        )

    amount = float(match["number"])
    prefix = (match["prefix"] or "").lower()
    if card and prefix == "g" and not match["binary"]:  # "GB", not "GiB"
        return card_sold_as(amount)
    return int(amount * _BYTES_BY_PREFIX[prefix])


def parse_speed(given: object, option: str) -> float:
    """Return the bytes a second in "3.5GB/s" or "500MB", in powers of 1000 as drives are sold. A number is in GB/s."""
    text = str(given).strip().lower().removesuffix("/s")
    is_number = to_number(text) is not None
    match = _SIZE.fullmatch(f"{text}gb" if is_number else text)
    if match:
        base = 1024 if match["binary"] else 1000
        speed: float = float(match["number"]) * base ** list(_BYTES_BY_PREFIX).index(match["prefix"] or "")
        if 1e6 <= speed <= 1e11:
            return speed
    raise FreezeError(f"{option} takes a rate from 1MB/s to 100GB/s, such as 500MB/s or 3.5GB/s, not {given!r}.")


def dtype_name(given: object) -> str:
    """Return torch's name for a dtype: "bfloat16" for "bf16". Any other word, such as "auto", is only lower-cased."""
    name = str(given).lower().removeprefix("torch.")
    return _DTYPE_ALIASES.get(name, name)


def switch(given: object, option: str) -> bool:
    """Parse a bool, or a word for one such as "yes" or "0"."""
    word = str(given).strip().lower()
    if word not in TRUE_WORDS + FALSE_WORDS:
        raise FreezeError(f"{option} takes true or false, not {given!r}.")
    return word in TRUE_WORDS


def means_off(given: object) -> bool:
    """Whether this is False, or text such as "off" or "none". A Path object never is, whatever its name."""
    return given is False or _is_word(given, *_OFF_WORDS)


def module_path(given: object, option: str) -> str:
    """Check that a module's dotted path is given as text."""
    if not isinstance(given, str):
        raise FreezeError(f"{option} takes a dotted path such as 'model.layers', not {given!r}.")
    return given


def folder_path(given: object, option: str) -> Path:
    """Parse the path of a folder. A word such as "true" is refused, since it was meant as a switch."""
    if _is_word(given, *_ON_WORDS):
        raise FreezeError(f"{option} takes the path of a folder, not {given!r}. For one of that name, write ./{given}.")
    if not isinstance(given, str | os.PathLike) or given == "":
        raise FreezeError(f"{option} takes the path of a folder, not {given!r}.")
    return Path(given).expanduser()
