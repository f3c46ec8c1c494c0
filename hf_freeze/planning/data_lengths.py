"""The lengths of the user's samples, and what follows from them: the longest sequence, what it cuts, and padding."""

import math
from dataclasses import dataclass
from statistics import fmean

_MARGIN = 32  # tokens, since each framework's template differs a little
_ROUNDED_TO = 64
_LONGEST_TEXT = 2048
_LONGEST = 8192


@dataclass(frozen=True)
class DataLengths:
    """The tokens of some rows, in a random order."""

    tokens: tuple[int, ...]
    n_rows: int | None  # in all the data, if that is known
    is_text: bool  # and the run splits one that is too long, where it would cut any other sample

    def suitable_length(self, models_limit: int | None) -> int:
        """Return a longest sequence that holds them all, or 99% if a few are far longer than the rest."""
        ordered = sorted(self.tokens)
        nearly_all = ordered[int(0.99 * (len(ordered) - 1))]
        longest = ordered[-1] if ordered[-1] <= 2 * nearly_all else nearly_all
        rounded = math.ceil((longest + _MARGIN) / _ROUNDED_TO) * _ROUNDED_TO
        return min(rounded, _LONGEST_TEXT if self.is_text else _LONGEST, models_limit or _LONGEST)

    def share_longer_than(self, seq_len: int) -> float:
        return fmean(length > seq_len for length in self.tokens)

    def what_is_cut(self, seq_len: int) -> str:
        """Words that follow "a length of so many tokens"."""
        share = self.share_longer_than(seq_len)
        if not share:
            return "cuts none of them"
        if self.is_text:
            return f"splits {share:.1%} of them"
        lost = sum(max(0, length - seq_len) for length in self.tokens) / sum(self.tokens)
        return f"cuts {share:.1%} of them, and {lost:.1%} of the tokens"

    def is_packed(self, seq_len: int) -> bool:
        """Whether the rows are joined and split into sequences of the full length."""
        return self.is_text and max(self.tokens) > seq_len

    def samples(self, seq_len: int) -> float | None:
        """Return the samples of an epoch."""
        if self.n_rows is None or not self.is_packed(seq_len):
            return self.n_rows
        return self.n_rows * fmean(self.tokens) / seq_len

    def fill(self, seq_len: int, batch_size: int) -> float:
        """Return the share of the longest sequence that a usual batch has, with its padding."""
        if self.is_packed(seq_len):
            return 1
        starts = range(0, len(self.tokens), batch_size)
        return fmean(min(seq_len, max(self.tokens[start : start + batch_size])) for start in starts) / seq_len
