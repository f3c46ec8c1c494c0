"""Reading one value of a config, which may be of any type."""

import math
from collections.abc import Mapping
from typing import Any

from .parsing import TRUE_WORDS, to_number


def truth(value: object) -> bool:
    """Read a config's value as a bool. Text is true only if it is a word such as "true", so "auto" is false."""
    if isinstance(value, str):
        return value.strip().lower() in TRUE_WORDS
    return bool(value)


def number(value: object) -> float | None:
    """Read a config's value as a finite number, or return None. A bool is not a number."""
    if isinstance(value, str):
        value = to_number(value)
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        return None
    is_finite = abs(value) < math.inf  # math.isfinite would overflow on a huge int
    return value if is_finite else None


def lookup(config: object, key: str) -> Any:
    """Return the value at a dotted key in nested dicts, or None if there is none."""
    for part in key.split("."):
        if not isinstance(config, Mapping):
            return None
        config = config.get(part)
    return config


def token_ids(value: object) -> set[int]:
    """Return the tokens that a setting such as `eos_token_id` names: one, a list, or none."""
    return {token for token in (value if isinstance(value, list) else [value]) if isinstance(token, int)}
