"""Reading every byte of a saved folder once."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import xxhash
from tqdm import tqdm

from ..findings import Finding
from ..text import some
from .layout import GO_BACK, Layout, read_weight_file
from .record import HEADER, STATE, Digests
from .scan import Scanned
from .scanner import Scanner
from .stored import Contents, Damaged

_PROGRESS_AFTER_SECONDS = 2


class ScannedFolder:
    """What cannot be read goes into the layout's findings, or among what it has not checked."""

    def __init__(self, layout: Layout, scanner: Scanner) -> None:
        self.layout, self.folder, self.scanner = layout, layout.folder, scanner
        self.tensors: dict[str, Scanned] = {}
        self.digests: Digests = {}
        self.readable = bool(layout.weights)
        total = sum(os.path.getsize(path) for path in [*layout.weights, *layout.state] if os.path.isfile(path))
        bar = tqdm(total=total, unit="B", unit_scale=True, delay=_PROGRESS_AFTER_SECONDS, disable=None, leave=False)
        with bar:
            bar.set_description(f"verifying {self.folder.name!r}", refresh=False)
            for path in layout.weights:
                self._read_weights(path, bar.update)
            for path, read in layout.state.items():
                self._read_state(path, read, bar.update)
        for path in layout.own("config.json"):
            with suppress(OSError):
                self.digests[path.name] = {HEADER: xxhash.xxh3_64_hexdigest(path.read_bytes())}

    def name_of(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def _scan_file(
        self, path: Path, read: Callable[[], Contents], is_state: bool, advance: Callable[[int], Any]
    ) -> tuple[Contents, list[Scanned]] | None:
        def scan_all() -> tuple[Contents, list[Scanned]]:
            contents = read()
            scanned = self.scanner.scan(contents.tensors, is_state, advance)
            failed = [item.tensor.name for item in scanned if not item.checksum_ok]
            if failed:
                raise Damaged("bad-checksum", f"fails its own checksum in {some(failed)}")
            return contents, scanned

        result = self.layout.attempt(path, scan_all)
        if result is not None:
            self.digests[self.name_of(path)] = {HEADER: xxhash.xxh3_64_hexdigest(result[0].header)}
        return result

    def _read_weights(self, path: Path, advance: Callable[[int], Any]) -> None:
        result = self._scan_file(path, partial(read_weight_file, path), False, advance)
        if result is None:
            self.readable = False
            return
        contents, scanned = result
        self.tensors.update({item.tensor.name: item for item in scanned})
        self.digests[self.name_of(path)].update({i.tensor.name: i.digest for i in scanned})
        if contents.foreign_code and self.layout.standard_names:
            message = f"Loading {path.name} would run {some(contents.foreign_code)}. It was not run."
            self.layout.error("unsafe-pickle", path, message, "Do not load it. Get the weights as safetensors.")

    def _read_state(self, path: Path, read: Callable[[], Contents], advance: Callable[[int], Any]) -> None:
        result = self._scan_file(path, read, True, advance)
        if result is None:
            return
        everything = "".join(item.digest for item in result[1])
        self.digests[self.name_of(path)][STATE] = xxhash.xxh3_64_hexdigest(everything.encode())
        # A module's own state may hold a mask of infinities; NaN is never sound.
        bad = [
            i.tensor.name for i in result[1] if not i.finite and (i.peak != i.peak or "model" not in self.name_of(path))
        ]
        if bad:
            # Not every DeepSpeed release clears the padding of its partitions, so sound weights outvote them.
            doubtful = path.parent.name.startswith("global_step") and self.readable
            message = f"{path.name} holds NaN or inf in {some(bad)}. Likely a run that diverged."
            self.layout.findings.append(
                Finding("non-finite", "warning" if doubtful else "error", message, GO_BACK, str(path))
            )
