"""What the caller of a verification knows about a folder."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from .base_comparison import BaseModel
from .parallel_scanner import Scanner
from .value_checks import Fingerprints, StartingWeights

if TYPE_CHECKING:
    from .expected_weights import ExpectedWeights


@dataclass(frozen=True)
class VerifyContext:
    """What the caller knows about a folder, beyond what is in it."""

    base: BaseModel | None = None
    trust_remote_code: bool = False
    in_run: bool = False  # a run has just saved it, or is about to resume from it
    adapter: bool = False  # an adapter is meant, if a model lies there too
    is_standard: bool = True  # it is to hold every weight, as transformers or PEFT names them
    has_weights: bool = True  # if not, any weights that lie there are another save's
    reads_state: bool = True  # if not, what only a resume needs is left unread
    # Tells which files this save did not write. By default, the record tells.
    is_foreign: Callable[[Path], bool] | None = None
    expected: "ExpectedWeights | None" = None  # of the model in memory; by default, config.json tells
    now: Fingerprints = field(default_factory=dict)  # of the model in memory
    start: StartingWeights | None = None
    scanner: Scanner | None = None  # which may have read some of the folder already

    @property
    def is_fresh_save(self) -> bool:
        """Whether a run has just written the folder. Only then does it know which files are its own."""
        return self.in_run and self.is_foreign is not None
