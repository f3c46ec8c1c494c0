"""The folder that an export goes to. It is written under another name, and gets its own only when it is whole."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from tqdm import tqdm

from ..checkpoints.files.shard_writer import Piece, ShardWriter
from ..findings import FreezeError
from ..models.adapters import ADAPTER_CONFIG
from ..text import size

_UNFINISHED = ".unfinished"
_LOCK = "hf-freeze-export.lock"
_SPARE_BYTES = 2**26  # for the tokenizer and the other small files


class Destination:
    """`files` is where the export is written, and `scratch` is for what is needed only meanwhile."""

    def __init__(self, out: Path) -> None:
        self.out = out
        # A folder that exists may be a mount point, which cannot be replaced and has a disk of its own.
        self._was_there = out.is_dir()
        self._work = out / _UNFINISHED if self._was_there else out.with_name(out.name + _UNFINISHED)
        self.files = self._work / "incomplete"
        self.scratch = self._work / "scratch"
        self._refuse_if_taken()

    def _refuse_if_taken(self) -> None:
        if self.out.is_dir():
            is_taken = any(path != self._work for path in self.out.iterdir())
        else:
            is_taken = self.out.exists() or self.out.is_symlink()
        if is_taken:
            raise FreezeError(f"{self.out} holds something already. Name a new or empty folder.")

    @contextmanager
    def working(self) -> Iterator[None]:
        """Make the folders for a block, in place of those of an export that was killed, and delete them after it."""
        if self._work.exists() and any(self._work.iterdir()) and not (self._work / _LOCK).exists():
            raise FreezeError(f"{self._work} is in the way, and is not an export's. Move it.")
        self._work.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._work / _LOCK)
        try:
            lock.acquire(timeout=0)
        except Timeout as error:
            raise FreezeError(f"Another export to {self.out} is running.") from error
        try:
            for folder in (self.files, self.scratch):
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
            yield
        finally:
            for folder in (self.files, self.scratch):
                shutil.rmtree(folder, ignore_errors=True)
            lock.release()
            shutil.rmtree(self._work, ignore_errors=True)

    def check_room(self, n_bytes: int) -> None:
        """Raise unless the disk can take so much more."""
        free = shutil.disk_usage(self._work).free
        if n_bytes + _SPARE_BYTES > free:
            raise FreezeError(
                f"The export needs {size(n_bytes + _SPARE_BYTES)} on the disk of {self.out}, which has {size(free)}."
            )

    @contextmanager
    def writing(self, pieces: list[Piece]) -> Iterator[ShardWriter]:
        """Give a block the writer for these pieces, with a progress bar, if the disk has room for them."""
        total = sum(piece.n_bytes for piece in pieces)
        self.check_room(total)
        with tqdm(total=total, unit="B", unit_scale=True, desc="writing", leave=False, mininterval=1) as bar:
            yield ShardWriter(self.files, is_durable=True, advance=bar.update)

    def finish(self) -> None:
        """Give the export its name."""
        self._refuse_if_taken()
        if not self._was_there:
            shutil.move(self.files, self.out)
            return
        # Nothing loads without its config, so that comes last.
        for path in sorted(self.files.iterdir(), key=lambda path: path.name in ("config.json", ADAPTER_CONFIG)):
            shutil.move(path, self.out / path.name)
