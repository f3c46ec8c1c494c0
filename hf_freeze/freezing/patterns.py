"""The module paths that `also` and `keep` take."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase

from ..findings import FreezeError
from ..text import suggestion

MAX_PATTERN_LENGTH = 500
_RANGE = re.compile(r"([0-9]+)-([0-9]+)")


def matching(pattern: str, names: Collection[str], layers_path: str, option: str) -> set[str]:
    """The parameter names that contain the pattern as a run of whole dotted parts."""
    parts = _parse(pattern, option)
    stack = layers_path.split(".")
    in_stack, anywhere = set(), set()
    for name in names:
        name_parts = name.split(".")
        starts = [start for start in range(len(name_parts)) if _matches_at(parts, name_parts, start)]
        if starts:
            anywhere.add(name)
        if len(stack) - 1 in starts and name_parts[: len(stack)] == stack:
            in_stack.add(name)
    # "layers.3" means the decoder's layer 3, not a vision tower's as well.
    found = in_stack if parts[0] == stack[-1] and in_stack else anywhere
    if not found:
        split = [name.split(".") for name in names]
        runs = {".".join(name[at : at + len(parts)]) for name in split for at in range(len(name) - len(parts) + 1)}
        hint = suggestion(pattern, runs) or " Paths are those that print(model) shows."
        raise FreezeError(f"{option} pattern {pattern!r} matches no parameter of the model.{hint}")
    return found


def _parse(pattern: str, option: str) -> list[str]:
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise FreezeError(f"A {option} pattern is longer than the limit of {MAX_PATTERN_LENGTH} characters.")
    parts = pattern.split(".")
    if "" in parts:
        raise FreezeError(f"{option} pattern {pattern!r} has an empty part. Write a path such as 'layers.3.mlp'.")
    for part in parts:
        bounds = _RANGE.fullmatch(part)
        if bounds and int(bounds[1]) > int(bounds[2]):
            raise FreezeError(f"{option} pattern {pattern!r} has a backward range. Write {bounds[2]}-{bounds[1]}.")
    return parts


def _matches_at(parts: list[str], name_parts: list[str], start: int) -> bool:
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
    if bounds := _RANGE.fullmatch(part):
        return name_part.isdecimal() and int(bounds[1]) <= int(name_part) <= int(bounds[2])
    return fnmatchcase(name_part, part) if "*" in part else name_part == part
