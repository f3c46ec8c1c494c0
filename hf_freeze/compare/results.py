"""What a comparison finds."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from ..findings import Finding

# In nats a token: the model is then 1.65 times as perplexed as its base.
_FAR_WORSE = 0.5


@dataclass(frozen=True)
class Shown:
    """One prompt, and how it was answered."""

    prompt: str
    answer: str
    base_answer: str


@dataclass(frozen=True)
class Result:
    """One model on one file. A loss is the mean over the scored tokens, in nats."""

    model: str
    data: str
    base: str
    step: int | None
    samples: int
    loss: float
    base_loss: float
    change: float
    standard_error: float | None  # of the change
    kl: float | None  # KL(base, model) for each scored token
    stopped: int | None  # of the answers that were generated
    generated: int | None
    shown: Shown | None

    @property
    def is_far_worse(self) -> bool:
        if not math.isfinite(self.loss):
            return True
        return self.change > max(_FAR_WORSE, 2 * (self.standard_error or 0))


@dataclass
class Comparison:
    results: list[Result] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """Return it as JSON takes it, which has no NaN."""
        return asdict(self, dict_factory=lambda items: {name: _finite_or_none(value) for name, value in items})


def _finite_or_none(value: object) -> object:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def table_rows(results: list[Result]) -> list[list[str]]:
    """Return the headings, and the cells of each result."""
    rows = [["Model", "Data", "Loss", "Base", "Change", "KL", "Stopped"]]
    for result in results:
        error = "" if result.standard_error is None else f" ± {result.standard_error:.3f}"
        rows.append(
            [
                result.model,
                result.data,
                f"{result.loss:.3f}",
                f"{result.base_loss:.3f}",
                f"{result.change:+.3f}{error}",
                "-" if result.kl is None else f"{max(result.kl, 0):.3f}",
                "-" if result.stopped is None else f"{result.stopped} of {result.generated}",
            ]
        )
    return rows
