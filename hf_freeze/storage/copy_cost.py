"""What copying the streamed layers costs, as measured during the run, and the notes that say so."""

import math

from ..config.dialect import python_or_setting
from ..findings import Finding, tell
from ..text import size

# The weight of the newest copy in the running mean of their speeds.
_NEWEST_SHARE = 0.25
_USE_LARGER_BATCHES = "A larger batch shares each copy among more tokens."


class CopyCost:
    """Compares the time of one layer's copy with the time of its computing."""

    def __init__(self) -> None:
        self.timed_layer_bytes = 0
        self.all_layers_bytes = 0
        self.seconds_per_token = 0.0  # in the timed layer
        self._seconds_per_byte = 0.0
        self._told: set[str] = set()

    def add_copy(self, n_bytes: int, seconds: float) -> None:
        """Add one copy's speed to the running mean."""
        newest = seconds / n_bytes
        if self._seconds_per_byte:
            self._seconds_per_byte += _NEWEST_SHARE * (newest - self._seconds_per_byte)
        else:
            self._seconds_per_byte = newest

    @property
    def tokens_to_hide_a_copy(self) -> int:
        """How many tokens a layer must compute to take as long as its copy. 0 until both have been timed."""
        if not (self.timed_layer_bytes and self.seconds_per_token):
            return 0
        return int(self._seconds_per_byte * self.timed_layer_bytes / self.seconds_per_token) + 1

    def explain(self, reason: str, cure: str = "") -> None:
        """Say that each batch pays for its own copies: once for each reason, and not before a pass has been timed."""
        if reason in self._told or not self.tokens_to_hide_a_copy:
            return
        self._told.add(reason)
        seconds = self.all_layers_bytes * self._seconds_per_byte
        message = (
            f"Each frozen layer is loaded as it is called, since {reason}. Each pass moves "
            f"{size(self.all_layers_bytes)} in about {seconds:.2g} s; about {self.tokens_to_hide_a_copy:,} tokens a "
            "pass would hide that."
        )
        tell(Finding("stream", "note", message, cure or _USE_LARGER_BATCHES))

    def advise_on_accumulation(self, tokens_per_batch: int, accumulated: int) -> None:
        """Say how many micro-batches of this size hide a layer's copy, if the run accumulates fewer."""
        needed = math.ceil(self.tokens_to_hide_a_copy / tokens_per_batch)
        if accumulated >= needed:
            return
        more = python_or_setting(f"gradient_accumulation_steps={needed}", gradient_accumulation_steps=needed)
        message = (
            f"Frozen layers are copied for each optimizer step, and its {accumulated * tokens_per_batch:,} tokens are "
            f"too few to hide that. {more} would hide it."
        )
        tell(Finding("stream", "note", message))
