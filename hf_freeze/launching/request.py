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

from ..config.flags import options_from
from ..config.request import VARIABLE, VERSION
from ..findings import tell
from . import startup


class Request:
    """The temporary folder of one `hf-freeze run`, with the start-up hook and the copies of job files."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.mark = folder / "frozen"  # a process creates this file once it has frozen a model
        self.copies: list[Path] = []
        self._hook_folder = folder / "startup"

    def add_copy(self, name: str, text: str) -> Path:
        """Write the edited copy of a job file, and return its path."""
        path = self.folder / f"job{len(self.copies)}" / name  # a folder each, so that the file keeps its name
        self.copies.append(path)
        path.parent.mkdir()
        path.write_text(text, "utf-8", "surrogateescape")
        return path

    def environment(self, flags: Any, names_device_map: bool) -> dict[str, str]:
        """Write the start-up hook, and return the environment variables that give it and `flags` to a command.

        `flags` is a `FreezeFlags`, a dataclass that is built at run time. `names_device_map` says that the command,
        or its job file, has a device map of the user's.
        """
        self._hook_folder.mkdir()
        shutil.copyfile(startup.__file__, self._hook_folder / "sitecustomize.py")
        python_path = str(self._hook_folder)
        if os.environ.get("PYTHONPATH"):
            python_path += os.pathsep + os.environ["PYTHONPATH"]
        request = {"version": VERSION, "flags": asdict(flags), "mark": str(self.mark)}
        request["names_device_map"] = names_device_map
        streams = any(getattr(options, "stream_weights", False) for options in options_from(flags))
        return {
            "PYTHONPATH": python_path,
            VARIABLE: json.dumps(request),
            startup.STREAMS_VARIABLE: "1" if streams else "",
        }

    def remove(self) -> None:
        """Delete the files that we wrote, and tell the user of any others that remain."""
        shutil.rmtree(self._hook_folder, ignore_errors=True)
        for file in (self.mark, *self.copies):
            file.unlink(missing_ok=True)
        # Remove only empty folders: a script may have put its output beside what it took for its job file.
        copy_folders = [copy.parent for copy in self.copies]
        for folder in (*copy_folders, self.folder):
            with suppress(OSError):
                folder.rmdir()
        if self.folder.exists():
            tell(f"The command wrote files beside the copy of its job file. They are in {self.folder}; move them.")


@contextmanager
def new_request() -> Iterator[Request]:
    """Yield a request with a new temporary folder, and remove it afterwards."""
    request = Request(Path(tempfile.mkdtemp(prefix="hf-freeze-")))
    try:
        yield request
    finally:
        request.remove()
