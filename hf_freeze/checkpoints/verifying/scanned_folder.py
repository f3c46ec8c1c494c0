"""Reading every byte of a saved folder once."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import xxhash
from tqdm import tqdm

from ...findings import Finding
from ...text import some
from ..files.folder_layout import GO_BACK, Layout
from ..files.stored_tensors import Damaged, TensorFile
from ..files.tensor_reader import read_weight_file
from ..records.record import HEADER, STATE, Digests
from .parallel_scanner import Scanner
from .tensor_pass import Progress, Scanned

_PROGRESS_AFTER_SECONDS = 2


class ScannedFolder:
    """The scans and digests of every file of weights and training state in a folder.

    A file that cannot be read is added to the layout's findings, or to its list of what was not checked.
    """

    def __init__(self, layout: Layout, scanner: Scanner) -> None:
        self.layout = layout
        self.scanner = scanner
        self.tensors: dict[str, Scanned] = {}  # the weights only
        self.digests: Digests = {}
        self.readable = bool(layout.weights)  # there are files of weights, and all of them could be read
        with _progress_bar(layout) as bar:
            bar.set_description(f"verifying {layout.folder.name!r}", refresh=False)
            for path in layout.weights:
                self._read_weights(path, bar.update)
            for path, read in layout.state.items():
                self._read_state(path, read, bar.update)
        for path in layout.own("config.json"):
            with suppress(OSError):
                self.digests[path.name] = {HEADER: xxhash.xxh3_64_hexdigest(path.read_bytes())}

    def name_of(self, path: Path) -> str:
        """Return the name under which `digests` lists a file."""
        return path.relative_to(self.layout.folder).as_posix()

    def _scan_file(
        self, path: Path, read: Callable[[], TensorFile], is_state: bool, advance: Progress
    ) -> tuple[TensorFile, list[Scanned]] | None:
        """Scan a file's tensors and store its header's digest. Return None if it cannot be read."""

        def scan_all() -> tuple[TensorFile, list[Scanned]]:
            contents = read()
            scanned = self.scanner.scan(contents.tensors, is_state, advance)
            failed = [item.tensor.name for item in scanned if not item.checksum_ok]
            if failed:
                raise Damaged("bad-checksum", f"fails its own checksum in {some(failed)}")
            self.digests[self.name_of(path)] = {HEADER: xxhash.xxh3_64_hexdigest(contents.header)}
            return contents, scanned

        return self.layout.attempt(path, scan_all)

    def _read_weights(self, path: Path, advance: Progress) -> None:
        """Scan a file of weights, and store a digest for each tensor."""
        result = self._scan_file(path, partial(read_weight_file, path), is_state=False, advance=advance)
        if result is None:
            self.readable = False
            return
        contents, scanned = result
        digests = self.digests[self.name_of(path)]
        for item in scanned:
            self.tensors[item.tensor.name] = item
            digests[item.tensor.name] = item.digest
        if contents.foreign_code and self.layout.standard_names:
            message = f"Loading {path.name} would run {some(contents.foreign_code)}. It was not run."
            self.layout.error("unsafe-pickle", path, message, "Do not load it. Get the weights as safetensors.")

    def _read_state(self, path: Path, read: Callable[[], TensorFile], advance: Progress) -> None:
        """Scan a file of training state, and store one digest for all of its tensors."""
        result = self._scan_file(path, read, is_state=True, advance=advance)
        if result is None:
            return
        _, scanned = result
        joined_digests = "".join(item.digest for item in scanned)
        self.digests[self.name_of(path)][STATE] = xxhash.xxh3_64_hexdigest(joined_digests.encode())
        self._report_non_finite_state(path, scanned)

    def _report_non_finite_state(self, path: Path, scanned: list[Scanned]) -> None:
        """Report NaN or inf in a file of optimizer or engine state. An engine's copy of the model may hold inf."""
        if "model" in self.name_of(path):
            # A module's own state may hold a mask of infinities; NaN is never sound.
            bad = [item.tensor.name for item in scanned if math.isnan(item.peak or 0)]
        else:
            bad = [item.tensor.name for item in scanned if not item.finite]
        if not bad:
            return
        message = f"{path.name} holds NaN or inf in {some(bad)}. Likely a run that diverged."
        is_deepspeed = path.parent.name.startswith("global_step")
        if is_deepspeed and self.readable:
            # Not every DeepSpeed release clears the padding of its partitions, so the weights decide the verdict.
            self.layout.findings.append(Finding("non-finite", "warning", message, GO_BACK, str(path)))
        else:
            self.layout.error("non-finite", path, message)


def _progress_bar(layout: Layout) -> tqdm:
    """Return a bar over the folder's bytes, which shows only on a terminal and only if reading is slow."""
    paths = [*layout.weights, *layout.state]
    total = sum(os.path.getsize(path) for path in paths if os.path.isfile(path))
    return tqdm(total=total, unit="B", unit_scale=True, delay=_PROGRESS_AFTER_SECONDS, disable=None, leave=False)
