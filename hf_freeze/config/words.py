"""A run's settings in the form of flags: converting values and words to it, and parsing a flag's value."""

import json
from collections.abc import Mapping
from typing import Any

from ..findings import FreezeError
from .flag_names import our_name
from .parsing import positive_int, split_names, switch

Flags = Mapping[str, list[str]]  # each flag's name and the words after it, as `split_flags` gives them
OFF_WORDS = ("false", "none", "null", "no", "0", "off")


def as_flags(values: Mapping[Any, Any]) -> dict[str, list[str]]:
    """Convert a job's file, or keywords, to the flags that would be typed for them. Empty values are left out."""
    flags = {}
    for key, value in values.items():
        if value is None or value in ([], ()):
            continue
        items = value if isinstance(value, (list, tuple)) else [value]
        flags[str(key).replace("-", "_")] = [_as_word(item) for item in items]
    return flags


def _as_word(value: object) -> str:
    """Write a value as on a command line: a dict as JSON, and an enum as its value."""
    if isinstance(value, Mapping):
        return json.dumps(value, default=str)
    return str(getattr(value, "value", value))


def as_words(flags: Flags) -> list[str]:
    """Convert flags to the words of a command line."""
    words = []
    for name, values in flags.items():
        if len(values) == 1:
            words.append(f"--{name}={values[0]}")
        else:
            words += [f"--{name}", *values]
    return words


class FlagReader:
    """Parses a command's flags, looked up by our name for each. Of two spellings of one flag, the later wins."""

    def __init__(self, flags: Flags) -> None:
        self.flags = flags
        self.spelling = {our_name(name): name for name in flags}

    def __contains__(self, name: str) -> bool:
        return name in self.spelling

    def text(self, name: str, default: str | None = None) -> str | None:
        """Return the flag's first value, or the default if the flag is absent."""
        if name not in self:
            return default
        return self._required_values(name)[0]

    def count(self, name: str) -> int | None:
        """Return the flag's value as a whole number above 0, or None if the flag is absent."""
        if name not in self:
            return None
        return positive_int(self.text(name), self.as_typed(name))

    def names(self, name: str) -> tuple[str, ...]:
        """Return all the names that the flag lists, with commas or spaces between them."""
        if name not in self:
            return ()
        return split_names(self._required_values(name), self.as_typed(name))

    def words(self, name: str) -> list[str]:
        """Return the words after the flag as they are, or none if it is absent."""
        return self.flags[self.spelling[name]] if name in self else []

    def is_on(self, name: str, default: bool = False) -> bool:
        """Return the value of a true-or-false flag. With no value after it, it is on."""
        if name not in self:
            return default
        values = self.flags[self.spelling[name]]
        return not values or switch(values[0], self.as_typed(name))

    def as_typed(self, name: str) -> str:
        """Return the flag as the user spelt it, for a message."""
        return f"--{self.spelling[name]}"

    def _required_values(self, name: str) -> list[str]:
        """Return the words after the flag, and raise if there are none."""
        values = self.flags[self.spelling[name]]
        if not values:
            raise FreezeError(f"{self.as_typed(name)} needs a value.")
        return values
