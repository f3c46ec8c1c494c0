"""What every job reports: findings, the warning that carries one, and the error that stops a run."""

import sys
import warnings
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, Literal

from .text import printable

Severity = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong or worth knowing. `code` is stable; the wording is not."""

    code: str
    severity: Severity
    message: str
    fix: str = ""
    file: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        place = "".join(f"{part}:" for part in (self.file, self.line) if part)
        head = printable(f"{place} {self.severity} [{self.code}] {self.message}".lstrip())
        return f"{head}\n    fix: {printable(self.fix)}" if self.fix else head

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


class FreezeWarning(UserWarning):
    """The run can go on, but something in it is probably not what was meant."""


class FreezeError(ValueError):
    """A request that cannot be met, or a run that must stop."""


def has_problems(findings: Iterable[Finding]) -> bool:
    return any(finding.severity != "note" for finding in findings)


def say(message: str) -> None:
    """Status goes to standard error, which leaves standard output to the user's script."""
    print(f"hf_freeze: {printable(message, keep=chr(10))}", file=sys.stderr, flush=True)


def announce(findings: Iterable[Finding]) -> None:
    for finding in findings:
        if finding.severity == "note":
            say(str(finding))
        else:
            # Without a registry the same text is shown again for the next run in this process.
            warnings.warn_explicit(str(finding), FreezeWarning, "hf_freeze", 0, module="hf_freeze")
