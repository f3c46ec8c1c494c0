"""hf_freeze.json: what was frozen, and a digest of every tensor as it was when the folder was verified."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from ..findings import Finding, tolerating_failure
from ..models.adapters import ADAPTER_CONFIG
from ..text import some
from .layout import GO_BACK, RECORD_NAME, is_optional_for_resume
from .stored import Damaged, read_json

FORMAT_VERSION = 1
HEADER = ""  # in `digests`, the entry for all of a file that is not a tensor
STATE = "its tensors"  # and the one for all tensors of a file of optimizer or engine state
Digests = dict[str, dict[str, str]]


@dataclass
class Record:
    frozen: list[str] = field(default_factory=list)  # parameter names, as the live model has them
    frozen_keys: list[str] = field(default_factory=list)  # the same weights, as the files name them
    frozen_layers: int | None = None
    digests: Digests = field(default_factory=dict)  # by file, then by tensor
    train_every: int = 1  # absent from the first release's records

    def write(self, folder: Path) -> None:
        """Write it in place, since some disks have no rename.

        A save is sound without a record, but not beside half of one, or an earlier save's. So a failure leaves none.
        """
        path = folder / RECORD_NAME
        with tolerating_failure(f"Writing {RECORD_NAME}"):
            folder.mkdir(parents=True, exist_ok=True)
            content = {"format_version": FORMAT_VERSION, **asdict(self)}
            path.write_text(json.dumps(content, separators=(",", ":")))
            return
        if path.is_file():
            path.unlink()


def read_record(folder: Path) -> Record | None:
    if not (folder / RECORD_NAME).exists():
        return None
    raw = {"train_every": 1, **read_json(folder / RECORD_NAME)}
    if raw.get("format_version") != FORMAT_VERSION:
        raise Damaged("record", f"has format_version {raw.get('format_version')!r:.20}; upgrade hf_freeze to read it")
    names = [item.name for item in fields(Record)]
    if not all(name in raw for name in names) or not _well_formed(raw):
        raise Damaged("record", "is malformed")
    return Record(**{name: raw[name] for name in names})


def usable_record(folder: Path) -> Record | None:
    with suppress(Damaged, OSError):
        return read_record(folder)
    return None


def _well_formed(raw: dict[str, Any]) -> bool:
    lists = (raw["frozen"], raw["frozen_keys"])
    return (
        all(isinstance(names, list) and all(isinstance(name, str) for name in names) for names in lists)
        and isinstance(raw["frozen_layers"], int | None)
        and type(raw["train_every"]) is int
        and raw["train_every"] > 0
        and isinstance(raw["digests"], dict)
        and all(isinstance(entries, dict) for entries in raw["digests"].values())
    )


def check_record(folder: Path, record: Record, digests: Digests) -> Iterator[Finding]:
    """`digests` covers the files that could be read; those that could not have a finding already."""
    changed = {
        file: [name or "its header" for name, digest in recorded.items() if digests[file].get(name) != digest]
        for file, recorded in record.digests.items()
        if file in digests
    }
    gone = [file for file in record.digests if file not in digests and not os.path.lexists(folder / file)]
    for file, names in changed.items():
        if names and file.endswith(".json"):
            message = f"{file} has changed since it was verified."
            yield Finding("changed", "warning", message, "If you did not edit it, restore it.", str(folder / file))
        elif names:
            message = f"Changed since it was verified: {some(names)}. Likely a failing disk or a bad copy."
            fix = f"Restore the file from another copy. If you changed it on purpose, delete {RECORD_NAME}."
            yield Finding("changed", "error", message, fix, str(folder / file))
    for optional in (False, True):
        if files := [file for file in gone if is_optional_for_resume(folder / file) == optional]:
            message = f"Gone since the folder was verified: {some(files)}."
            yield Finding("missing-file", "error", message, GO_BACK, str(folder / files[0]))


def was_saved_over(folder: Path, record: Record, digests: Digests) -> bool:
    """A new save rewrites the config, and either most trained tensors or only the sharding.

    A newer config proves nothing by itself: any copy or edit makes one.
    """
    then, now = _weight_digests(record.digests), _weight_digests(digests)
    trained = then.keys() - set(record.frozen_keys)
    retrained = 2 * sum(now.get(key) != then[key] for key in trained) > len(trained)
    resharded = now == then and digests.keys() - record.digests.keys()
    configs = (path for path in (folder / "config.json", folder / ADAPTER_CONFIG) if path.exists())
    newer = any(path.stat().st_mtime_ns > (folder / RECORD_NAME).stat().st_mtime_ns for path in configs)
    # An adapter and a model beside it have no tensor in common, and neither replaces the other.
    side_by_side = all((folder / file).exists() and file not in digests for file in _weight_files(record.digests))
    return bool(now and newer and (retrained or resharded) and not side_by_side)


def _weight_files(digests: Digests) -> list[str]:
    return [file for file, entries in digests.items() if entries.keys() - {HEADER, STATE} and "/" not in file]


def _weight_digests(digests: Digests) -> dict[str, str]:
    return {key: digest for file in _weight_files(digests) for key, digest in digests[file].items() if key != HEADER}
