"""The temporary folder and the environment by which the flags reach a command's processes."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from ..config.dialect import Dialect
from ..config.flags import options_from
from ..config.request_in_environment import VARIABLE, VERSION
from ..findings import tell
from . import janitor, startup


class Request:
    """The temporary folder of one `hf-freeze run`, with the start-up hook and the copies of job files."""

    def __init__(self, folder: Path, janitor_input: IO[str]) -> None:
        self._janitor_input = janitor_input
        self._made: list[str] = []
        self._copies = 0
        self.folder = self._to_remove(folder)
        self.mark = self._to_remove(folder / "frozen")  # a process creates this file once it has frozen a model

    def _to_remove(self, path: Path) -> Path:
        """Note a path that is about to be created, for removal at the end, and return it."""
        self._made.append(str(path))
        print(json.dumps(str(path)), file=self._janitor_input, flush=True)
        return path

    def add_copy(self, name: str, text: str) -> Path:
        """Write the edited copy of a job file, and return its path."""
        folder = self._to_remove(self.folder / f"job{self._copies}")  # a folder each, so that the file keeps its name
        self._copies += 1
        folder.mkdir()
        path = self._to_remove(folder / name)
        path.write_text(text, "utf-8", "surrogateescape")
        return path

    def environment(self, flags: Any, names_device_map: bool, dialect: Dialect) -> dict[str, str]:
        """Write the start-up hook, and return the environment variables that give it and `flags` to a command.

        `flags` is a `FreezeFlags`, a dataclass that is built at run time. `names_device_map` says that the command,
        or its job file, has a device map of the user's.
        """
        hook_folder = self._to_remove(self.folder / "startup")
        hook_folder.mkdir()
        shutil.copyfile(startup.__file__, self._to_remove(hook_folder / "sitecustomize.py"))
        python_path = str(hook_folder)
        if os.environ.get("PYTHONPATH"):
            python_path += os.pathsep + os.environ["PYTHONPATH"]
        request = {"version": VERSION, "flags": asdict(flags), "mark": str(self.mark)}
        request["names_device_map"] = names_device_map
        request["framework"] = dialect.framework.key
        request["has_job_file"] = dialect.has_job_file
        streams = any(getattr(options, "stream_weights", False) for options in options_from(flags))
        return {
            "PYTHONPATH": python_path,
            VARIABLE: json.dumps(request),
            startup.STREAMS_VARIABLE: "1" if streams else "",
        }

    def remove(self) -> None:
        """Delete the files that we wrote, and tell the user of any others that remain."""
        janitor.remove(self._made)  # a script may have put its output beside what it took for its job file
        if self.folder.exists():
            tell(f"The command wrote files beside the copy of its job file. They are in {self.folder}; move them.")


@contextmanager
def new_request() -> Iterator[Request]:
    """Yield a request with a new temporary folder, and remove it afterwards."""
    program = [sys.executable, "-I", "-S", janitor.__file__]
    # In a session of its own, it outlives a signal to our group.
    with subprocess.Popen(program, stdin=subprocess.PIPE, text=True, start_new_session=True) as process:
        assert process.stdin is not None
        request = Request(Path(tempfile.mkdtemp(prefix="hf-freeze-")), process.stdin)
        try:
            yield request
        finally:
            request.remove()
            process.kill()  # a forked worker that is still alive would keep it waiting
