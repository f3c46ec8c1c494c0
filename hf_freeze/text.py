"""Formatting numbers, names and lists for messages."""

import difflib
import re
import unicodedata
from collections.abc import Iterable

_JOINERS = "\u200c\u200d"  # invisible, but part of Persian words and of emoji
_LOCAL_PATH = re.compile(r"(?<![\w./:<>-])(~|/[\w.-]+)/[\w.-]|\b[A-Z]:\\\w")


def size(n_bytes: float) -> str:
    """Format a number of bytes, as in "1.5 GiB"."""
    for unit, scale in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(n_bytes) >= scale:
            return f"{n_bytes / scale:.1f} {unit}"
    return f"{n_bytes:.0f} B"


def count(n: int) -> str:
    """Format a count, as in "7.2 B", "1.5 M" or "12,000"."""
    for unit, scale in (("B", 10**9), ("M", 10**6)):
        if n >= scale:
            return f"{n / scale:.1f} {unit}"
    return f"{n:,}"


def spans(indices: Iterable[int]) -> str:
    """Format indices as ranges: [0, 1, 2, 5] gives "0-2, 5"."""
    runs: list[list[int]] = []  # of consecutive indices
    for index in sorted(indices):
        if runs and index == runs[-1][-1] + 1:
            runs[-1].append(index)
        else:
            runs.append([index])
    return ", ".join(_format_run(run) for run in runs)


def _format_run(run: list[int]) -> str:
    if len(run) == 1:
        return str(run[0])
    return f"{run[0]}-{run[-1]}"


def some(names: Iterable[object], limit: int = 3) -> str:
    """List the first few names and count the rest, as in "a, b, c and 4 more"."""
    listed = [str(name) for name in names]
    text = ", ".join(listed[:limit])
    if len(listed) > limit:
        text += f" and {len(listed) - limit} more"
    return text


def nearest(word: str, known: Iterable[str], limit: int = 3, cutoff: float = 0.6) -> list[str]:
    """Return up to `limit` known words that resemble `word`, best first. A `cutoff` of 1 takes only an exact match."""
    return difflib.get_close_matches(word[:200], sorted(set(known)), n=limit, cutoff=cutoff)


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean 'x'?", to append to a message, or "" if no known word is close."""
    quoted = [repr(match) for match in nearest(word, known)]
    if not quoted:
        return ""
    return f" Did you mean {' or '.join(quoted)}?"


def printable(text: str, keep: str = "") -> str:
    """Escape control characters, except those in `keep`, so a name cannot drive the terminal or forge a line."""
    pieces = []
    for character in text:
        # Wide and no-break spaces (category Zs) and joiners are parts of ordinary paths.
        is_ordinary = character.isprintable() or unicodedata.category(character) == "Zs" or character in _JOINERS
        if is_ordinary or character in keep:
            pieces.append(character)
        else:
            pieces.append(character.encode("unicode_escape").decode())
    return "".join(pieces)


def holds_local_path(text: str) -> bool:
    """Whether a text has an absolute path of two parts or more in it. That of a URL does not count."""
    return bool(_LOCAL_PATH.search(text))


def cause(error: BaseException) -> str:
    """Return an exception's type and the start of its message, short enough to quote in one of ours."""
    lines = str(error).strip().splitlines()
    name = type(error).__name__
    if not lines:
        return name
    return f"{name}: {lines[0][:300]}"
