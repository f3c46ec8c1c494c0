"""What copying the streamed layers costs, as measured during the run, and the notes that say so."""

from ..findings import Finding, tell
from ..text import size

# The weight of the newest copy in the running mean of their speeds.
_NEWEST_SHARE = 0.25


class CopyCost:
    """Compares the time of one layer's copy with the time of its computing."""

    def __init__(self) -> None:
        self.timed_layer_bytes = 0
        self.all_layers_bytes = 0
        self.seconds_per_token = 0.0  # in the timed layer
        self.tokens_in_last_batch = 0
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

    def explain(self, reason: str) -> None:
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
        tell(Finding("stream", "note", message))

    def advice_on_batch_size(self) -> list[Finding]:
        """A note if the last batch had too few tokens to hide a copy."""
        if not 0 < self.tokens_in_last_batch < self.tokens_to_hide_a_copy:
            return []
        message = (
            "The layers that backward crosses are copied twice for each micro-batch, and "
            f"{self.tokens_in_last_batch:,} tokens are too few to hide that. A batch of about "
            f"{self.tokens_to_hide_a_copy:,} tokens would; accumulation does not help."
        )
        return [Finding("stream", "note", message)]
