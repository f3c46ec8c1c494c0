"""The temporary folder and the environment by which the flags reach a command's processes."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..config.request import VARIABLE, VERSION
from ..findings import tell
from . import startup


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
            VARIABLE: json.dumps({"version": VERSION, "flags": asdict(flags), "mark": str(self.mark)}),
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
