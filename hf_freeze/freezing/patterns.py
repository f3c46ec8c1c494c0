"""Match the patterns of the `also` and `keep` options against parameter names.

A pattern is a run of whole dotted parts, anywhere in a name. A part may be a literal ("mlp"), a glob ("*_proj"), an
inclusive range of numbers ("4-7"), or "*", which stands for one or more parts.
"""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase

from ..findings import FreezeError
from ..text import suggestion

MAX_PATTERN_LENGTH = 500
_RANGE = re.compile(r"(?P<low>[0-9]+)-(?P<high>[0-9]+)")  # such as "4-7"


def matching(pattern: str, names: Collection[str], layers_path: str, option: str) -> set[str]:
    """Return the names that match the pattern, or raise FreezeError if none does. `option` is named in errors."""
    parts = _parse(pattern, option)
    found = set()
    for name in names:
        name_parts = name.split(".")
        if any(_matches_at(parts, name_parts, start) for start in range(len(name_parts))):
            found.add(name)
    if not found:
        hint = suggestion(pattern, _runs_of_parts(names, len(parts))) or " Paths are those that print(model) shows."
        raise FreezeError(f"{option} pattern {pattern!r} matches no parameter of the model.{hint}")
    # "layers.3" means the decoder's layer 3, not a vision tower's as well.
    return _matches_in_decoder(parts, found, layers_path) or found


def _matches_in_decoder(parts: list[str], names: Collection[str], layers_path: str) -> set[str]:
    """Return the names in which the pattern matches from the decoder's list of layers, if it starts with its name."""
    list_parts = layers_path.split(".")
    if parts[0] != list_parts[-1]:
        return set()
    found = set()
    for name in names:
        name_parts = name.split(".")
        is_in_decoder = name_parts[: len(list_parts)] == list_parts
        if is_in_decoder and _matches_at(parts, name_parts, start=len(list_parts) - 1):
            found.add(name)
    return found


def _runs_of_parts(names: Collection[str], length: int) -> set[str]:
    """Return every run of `length` consecutive parts in these names."""
    runs = set()
    for name in names:
        name_parts = name.split(".")
        for start in range(len(name_parts) - length + 1):
            runs.add(".".join(name_parts[start : start + length]))
    return runs


def _parse(pattern: str, option: str) -> list[str]:
    """Split a pattern into its parts. Raise FreezeError if it is malformed."""
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise FreezeError(f"A {option} pattern is longer than the limit of {MAX_PATTERN_LENGTH} characters.")
    parts = pattern.split(".")
    if "" in parts:
        raise FreezeError(f"{option} pattern {pattern!r} has an empty part. Write a path such as 'layers.3.mlp'.")
    for part in parts:
        bounds = _RANGE.fullmatch(part)
        if bounds and int(bounds["low"]) > int(bounds["high"]):
            corrected = f"{bounds['high']}-{bounds['low']}"
            raise FreezeError(f"{option} pattern {pattern!r} has a backward range. Write {corrected}.")
    return parts


def _matches_at(parts: list[str], name_parts: list[str], start: int) -> bool:
    """Whether the pattern's parts match the name's parts from index `start`. The name may go on after them."""
    # The indices in the name at which the next part may match. A "*" makes them several.
    positions = {start}
    for part in parts:
        if part == "*":
            positions = set(range(min(positions) + 1, len(name_parts) + 1))
        else:
            positions = {at + 1 for at in positions if at < len(name_parts) and _part_matches(part, name_parts[at])}
        if not positions:
            return False
    return True


def _part_matches(part: str, name_part: str) -> bool:
    """Whether one part of a name matches a range, a glob or a literal."""
    bounds = _RANGE.fullmatch(part)
    if bounds:
        return name_part.isdecimal() and int(bounds["low"]) <= int(name_part) <= int(bounds["high"])
    if "*" in part:
        return fnmatchcase(name_part, part)
    return name_part == part
