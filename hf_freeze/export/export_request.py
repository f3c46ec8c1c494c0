"""What `hf-freeze export` is asked for, and what it answers."""

from dataclasses import dataclass, field
from pathlib import Path

from ..findings import Finding

GIVE_BASE = "Give the model that it was trained on with --base."
# The codes of the findings that say where an export will not load. The model card and the last line repeat them.
LIMITS = ("head-not-served", "other-class")


@dataclass(frozen=True)
class Request:
    """The arguments of `hf-freeze export`."""

    checkpoint: Path
    out: Path
    base: str | None = None
    changes_only: bool = False
    dtype: str | None = None  # as safetensors spells it
    trust_remote_code: bool = False
    rounding: str | None = None  # "stochastic" or "nearest"
    merge_into: str | None = None  # "dequantized" or "original"
    data: tuple[str, ...] = ()  # to compare it on


@dataclass
class Report:
    """What an export did."""

    path: str
    checkpoint: str = ""
    reason: str = ""  # why that one, if there was a choice
    base: str | None = None
    moved: dict[str, float] = field(default_factory=dict)  # by layer, as a share of its changed weights' size
    findings: list[Finding] = field(default_factory=list)

    @property
    def limits(self) -> list[str]:
        """Where the export will not load, in sentences that hold no path."""
        return [finding.message for finding in self.findings if finding.code in LIMITS]
