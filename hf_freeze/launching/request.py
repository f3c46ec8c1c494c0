"""How the flags reach a command's processes, and how those say that they froze a model."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..config.flags import FreezeFlags, options_from
from ..config.options import Options
from ..findings import FreezeError, tell
from . import startup

VARIABLE = "HF_FREEZE_REQUEST"
_VERSION = 1


class Request:
    """Its temporary folder holds the start-up hook, copies of job files, and the mark that a process leaves."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.mark, self.copies = folder, folder / "frozen", list[Path]()

    def add_copy(self, name: str, text: str) -> Path:
        self.copies.append(path := self.folder / f"job{len(self.copies)}" / name)
        path.parent.mkdir()
        path.write_text(text, "utf-8", "surrogateescape")
        return path

    def environment(self, flags: Any) -> dict[str, str]:
        """What to add to a command's."""
        hook = self.folder / "startup"
        hook.mkdir()
        shutil.copyfile(startup.__file__, hook / "sitecustomize.py")
        return {
            "PYTHONPATH": os.pathsep.join(filter(None, (str(hook), os.environ.get("PYTHONPATH")))),
            VARIABLE: json.dumps({"version": _VERSION, "flags": asdict(flags), "mark": str(self.mark)}),
        }

    def remove(self) -> None:
        """Only what is ours: a script may have put its output beside what it took for its job file."""
        shutil.rmtree(self.folder / "startup", ignore_errors=True)
        for file in (self.mark, *self.copies):
            file.unlink(missing_ok=True)
        for folder in (*(copy.parent for copy in self.copies), self.folder):
            with suppress(OSError):
                folder.rmdir()
        if self.folder.exists():
            tell(f"The command wrote files beside the copy of its job file. They are in {self.folder}; move them.")


@contextmanager
def new_request() -> Iterator[Request]:
    request = Request(Path(tempfile.mkdtemp(prefix="hf-freeze-")))
    try:
        yield request
    finally:
        request.remove()


def _received() -> dict[str, Any] | None:
    request: dict[str, Any] | None = json.loads(os.environ.get(VARIABLE) or "null")
    if request and request["version"] != _VERSION:
        raise FreezeError("`hf-freeze run` is of another release than this process's hf_freeze. Install the same.")
    return request


def requested_options() -> list[Options]:
    """For every Trainer in this process. None unless `hf-freeze run` started it."""
    return options_from(FreezeFlags(**request["flags"])) if (request := _received()) else []


def mark_as_frozen() -> None:
    if request := _received():
        with suppress(OSError):  # this process has outlived the command
            Path(request["mark"]).touch()
