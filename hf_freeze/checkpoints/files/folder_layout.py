"""The files that were found in one saved folder, and the problems with them."""

import errno
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from ...findings import Finding
from ...models.adapters import ADAPTER_FILES
from ...text import cause, some
from .stored_tensors import Damaged, NotChecked, TensorFile

T = TypeVar("T")
GO_BACK = "Go back to an earlier checkpoint, or save again."
INTERRUPTED = "Likely an interrupted save or copy, or a full disk."


def never(_path: Path) -> bool:
    return False


@dataclass
class Layout:
    """The files of one saved folder, and the problems found in them so far."""

    folder: Path
    weights: list[Path] = field(default_factory=list)  # what from_pretrained would load
    # The files that only a resume needs, each with the function that reads its table of contents.
    state: dict[Path, Callable[[], TensorFile]] = field(default_factory=dict)
    weight_map: dict[str, str] | None = None  # from the index of a sharded save
    standard_names: bool = True  # the weights are in files that from_pretrained looks for
    is_later_node: bool = False  # its share of a multi-node save, which has no weights
    consolidation: str | None = None  # the command that turns the engine's shards into weights
    findings: list[Finding] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)  # what was not checked, and why
    unread: list[str] = field(default_factory=list)  # of those, the files that we could not read
    unknown_forms: list[Path] = field(default_factory=list)  # files in a form that we do not know
    is_foreign: Callable[[Path], bool] = never  # whether another run left a file there

    def own(self, pattern: str) -> list[Path]:
        """Return the paths that match a glob pattern, without those that another run left."""
        return sorted(path for path in self.folder.glob(pattern) if not self.is_foreign(path))

    @property
    def is_adapter(self) -> bool:
        """Whether the weights are those of a PEFT adapter."""
        return any(path.name in ADAPTER_FILES for path in self.weights)

    def _note_unread(self, what: str) -> None:
        self.unchecked.append(what)
        self.unread.append(what)

    def error(self, code: str, path: Path, message: str, fix: str = GO_BACK) -> None:
        """Add an error about a file to the findings."""
        self.findings.append(Finding(code, "error", message, fix, str(path)))

    def require(self, paths: list[Path], consequence: str) -> None:
        """Add one error for all of `paths` that do not exist."""
        missing = [path for path in paths if not path.exists()]
        if missing:
            names = some(path.relative_to(self.folder) for path in missing)
            self.error("missing-file", missing[0], f"Missing: {names}. {consequence} {INTERRUPTED}")

    def attempt(self, path: Path, read: Callable[[], T]) -> T | None:
        """Return `read()`. If the file cannot be read, note why and return None, so the others are still checked."""
        try:
            return read()
        except NotChecked as reason:
            self._note_unread(f"{path.name}: it {reason}")
            if reason.code == "unknown-form":
                self.unknown_forms.append(path)
        except Damaged as damage:
            self.error(damage.code, path, f"{path.name} {damage}. {INTERRUPTED}")
        except OSError as error:
            if error.errno == errno.EIO:
                self.error("unreadable", path, f"{path.name} cannot be read ({cause(error)}).", "Check the disk.")
            else:
                self._note_unread(f"{path.name}: it cannot be read ({cause(error)})")
        return None
