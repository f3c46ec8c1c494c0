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
    for item in (item for item in messages if item not in errors and _rank() == 0):
        with _clear_of_progress_bars():
            if isinstance(item, str) or item.severity == "note":
                _print(str(item))
            else:
                _warn(str(item))
    if errors:
        raise FreezeError("\n".join([heading, *map(str, errors)]).strip())


def must_stop_the_run(error: BaseException) -> bool:
    """Whether this is a verdict, and no failure of ours. A warning is raised only if the user asked for that."""
    return isinstance(error, (FreezeError, Warning))


@contextmanager
def tolerating_failure(of: str, is_shared: bool = False) -> Iterator[None]:
    """Around a check or an optimization: if our own code fails in it, that is one line, and the run goes on.

    The block must change no weight and must not communicate; `ranks.tolerating_together` is for one that does.
    A rank reports its own failure, unless that `is_shared` with the main process.
    """
    try:
        yield
    except Exception as error:
        if must_stop_the_run(error):
            raise
        where = f" on rank {_rank()}" if _rank() else ""
        note = Finding("not-checked", "note", f"{of} failed{where}, and the run goes on without it ({cause(error)})")
        if _rank() == 0 or not is_shared:
            with _clear_of_progress_bars():
                _print(str(note))


def _print(text: str) -> None:
    print(f"hf_freeze: {printable(text, keep=chr(10))}", file=sys.stderr, flush=True)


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


def _rank() -> int:
    # A hand-written loop may freeze before it joins the process group.
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        return int(dist.get_rank())
    rank = os.environ.get("RANK", "0")
    return int(rank) if rank.isdecimal() else 0
