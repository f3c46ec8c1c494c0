"""Numbers, names and lists as people read them."""

import difflib
import unicodedata
from collections.abc import Iterable
from itertools import groupby


def size(n_bytes: float) -> str:
    for unit, scale in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(n_bytes) >= scale:
            return f"{n_bytes / scale:.1f} {unit}"
    return f"{n_bytes:.0f} B"


def count(n: int) -> str:
    for unit, scale in (("B", 10**9), ("M", 10**6)):
        if n >= scale:
            return f"{n / scale:.1f} {unit}"
    return f"{n:,}"


def spans(indices: Iterable[int]) -> str:
    """[0, 1, 2, 5] reads "0-2, 5"."""
    parts = []
    for _, run in groupby(enumerate(sorted(indices)), key=lambda pair: pair[1] - pair[0]):
        first, *rest = (index for _, index in run)
        parts.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ", ".join(parts)


def some(names: Iterable[object], limit: int = 3) -> str:
    listed = [str(name) for name in names]
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + more


def nearest(word: str, known: Iterable[str], limit: int = 3, cutoff: float = 0.6) -> list[str]:
    return difflib.get_close_matches(word[:200], sorted(set(known)), n=limit, cutoff=cutoff)


def suggestion(word: str, known: Iterable[str]) -> str:
    near = nearest(word, known)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


def printable(text: str, keep: str = "") -> str:
    """Escape control characters, so that a name from a file cannot drive the terminal or forge a line."""

    def is_text(c: str) -> bool:
        # Wide and no-break spaces, and the joiners of Persian and of emoji, are parts of ordinary paths.
        return c.isprintable() or unicodedata.category(c) == "Zs" or c in keep + "\u200c\u200d"

    return "".join(c if is_text(c) else c.encode("unicode_escape").decode() for c in text)


def cause(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
