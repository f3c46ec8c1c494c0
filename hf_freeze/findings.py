"""Reporting to the user: findings, our warning and error classes, and `tell`, which shows or raises them."""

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
        text = printable(f"{place} {self.severity} [{self.code}] {self.message}".lstrip())
        if self.fix:
            text += f"\n    fix: {printable(self.fix)}"
        return text

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as a dict, ready for JSON."""
        return asdict(self)


class FreezeWarning(UserWarning):
    """The run can go on, but something in it is probably not what was meant."""


class FreezeError(ValueError):
    """A request that cannot be met, or a run that must stop."""


def tell(*messages: Finding | str, heading: str = "", stop: bool = True) -> None:
    """Show messages to the user, and raise those that are errors. All output during a run goes through here.

    Text and notes go to standard error, and a warning is a FreezeWarning, both on the main process only. Errors are
    raised together under the heading, on every rank that has them; without `stop` they are shown as warnings are.
    """
    errors = []
    for message in messages:
        if stop and isinstance(message, Finding) and message.severity == "error":
            errors.append(str(message))
        elif _rank() == 0:
            _show(message)
    if errors:
        raise FreezeError("\n".join([heading, *errors]).strip())


def must_stop_the_run(error: BaseException) -> bool:
    """Whether an exception was raised on purpose to stop the run, and is not a failure of our own code."""
    # A warning is raised only if the user has turned warnings into errors.
    return isinstance(error, (FreezeError, Warning))


@contextmanager
def tolerating_failure(of: str, is_shared: bool = False) -> Iterator[None]:
    """Turn a failure of our own code in the block into a one-line note, and let the run go on.

    It goes around a check or an optimization, which `of` names in the note. The block must change no weight and
    must not communicate; `ranks.tolerating_together` is for one that does. Each rank reports its own failure, but
    if all ranks fail alike (`is_shared`), only the main process does.
    """
    try:
        yield
    except Exception as error:
        if must_stop_the_run(error):
            raise
        where = f" on rank {_rank()}" if _rank() else ""
        note = Finding("not-checked", "note", f"{of} failed{where}, and the run goes on without it ({cause(error)})")
        if _rank() == 0 or not is_shared:
            _show(note)


def _show(message: Finding | str) -> None:
    """Print text or a note to standard error, and issue any other finding as a FreezeWarning."""
    with _progress_bars_hidden():
        if isinstance(message, str) or message.severity == "note":
            text = printable(str(message), keep="\n")
            print(f"hf_freeze: {text}", file=sys.stderr, flush=True)
        else:
            _warn(str(message))


def _warn(text: str) -> None:
    """Issue a FreezeWarning that is shown as "hf_freeze: text"."""
    # Python's own format would start with a file and a line, which mean nothing here.
    usual_format = warnings.formatwarning
    warnings.formatwarning = lambda *_, **__: f"hf_freeze: {text}\n"
    try:
        # Without a registry the same text is shown again for the next run in this process.
        warnings.warn_explicit(text, FreezeWarning, "hf_freeze", 0, module="hf_freeze")
    finally:
        warnings.formatwarning = usual_format


def _progress_bars_hidden() -> AbstractContextManager[None]:
    """Return a context that clears tqdm's bars and redraws them afterwards, so that a message has its own line."""
    if "tqdm" not in sys.modules:
        return nullcontext()
    return sys.modules["tqdm"].tqdm.external_write_mode(sys.stderr)


def _rank() -> int:
    """Return this process's rank, without importing torch."""
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        return int(dist.get_rank())
    # A hand-written loop may freeze before it joins the process group.
    rank = os.environ.get("RANK", "0")
    return int(rank) if rank.isdecimal() else 0
