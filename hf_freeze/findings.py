"""What every job reports: findings, the warning that carries one, and the error that stops a run."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from typing import Any, Literal

from .text import cause, printable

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


def tell(*messages: Finding | str, heading: str = "", stop: bool = True) -> None:
    """The one way to tell the user anything during a run.

    Text and notes go to standard error, and a warning is a FreezeWarning, both on the main process only. Errors are
    raised together under the heading, on every rank that has them; without `stop` they are shown as warnings are.
    """
    errors = [item for item in messages if stop and isinstance(item, Finding) and item.severity == "error"]
    for item in (item for item in messages if item not in errors and _is_main_process()):
        with _clear_of_progress_bars():
            if isinstance(item, str) or item.severity == "note":
                print(f"hf_freeze: {printable(str(item), keep=chr(10))}", file=sys.stderr, flush=True)
            else:
                _warn(str(item))
    if errors:
        raise FreezeError("\n".join([heading, *map(str, errors)]).strip())


@contextmanager
def tolerating_failure(of: str) -> Iterator[None]:
    """Around a check or an optimization: if our own code fails in it, that is one line, and the run goes on."""
    try:
        yield
    except (FreezeError, Warning):  # a warning is raised only if the user asked for that
        raise
    except Exception as error:
        tell(Finding("not-checked", "note", f"{of} failed, and the run goes on without it ({cause(error)})"))


def _warn(text: str) -> None:
    """Python's own format would start with a file and a line, which mean nothing here."""
    usual, warnings.formatwarning = warnings.formatwarning, lambda *_, **__: f"hf_freeze: {text}\n"
    try:
        # Without a registry the same text is shown again for the next run in this process.
        warnings.warn_explicit(text, FreezeWarning, "hf_freeze", 0, module="hf_freeze")
    finally:
        warnings.formatwarning = usual


def _clear_of_progress_bars() -> AbstractContextManager[Any]:
    return sys.modules["tqdm"].tqdm.external_write_mode(sys.stderr) if "tqdm" in sys.modules else nullcontext()


def _is_main_process() -> bool:
    # A hand-written loop may freeze before it joins the process group.
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        return bool(dist.get_rank() == 0)
    return os.environ.get("RANK", "0") == "0"
