"""hf_freeze.json: which run made a save, what was frozen, and a digest of every tensor as it was when verified.

Its keys are `format_version` and the fields of `Record`. Every digest is an xxh3-64:

- `digests` has one of each weight, one of a state file's tensors together, and one of a header or of config.json.
- `stamps` has one for each model or adapter in the folder, of the first 32 elements, in bf16, of up to 512 tensors.
  It shows a later save over them.
- `base` has the `name` that was loaded, its `revision` on the Hub or its `folder` as seen from the save, and
  `is_quantized`. An adapter's also has `samples`: digests of the first 32 elements, in fp32, of up to 64 of the base's
  weights, and of the first column of its embedding and head.
"""

import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from ...findings import Finding, tolerating_failure
from ...models.adapters import ADAPTER_CONFIG
from ...text import some
from ..files.folder_layout import GO_BACK
from ..files.folder_survey import RECORD_NAME, is_optional_for_resume
from ..files.stored_tensors import Damaged, read_json

FORMAT_VERSION = 1
HEADER = ""  # in `digests`, the entry for all of a file that is not a tensor
STATE = "its tensors"  # and the one for all tensors of a file of optimizer or engine state
_BASE_FIELDS = {"name": str, "revision": str, "folder": str, "samples": dict}
Digests = dict[str, dict[str, str]]  # by file, then by tensor


@dataclass
class Run:
    """What a run knew of itself when it saved."""

    id: str  # a resume keeps it
    began: float  # this train() call, in seconds since 1970
    step: int = 0
    earlier: list[str] = field(default_factory=list)  # the marks of the saves of unknown runs that it found there
    found_files: list[str] = field(default_factory=list)  # the digests of the settings files that other runs had left
    written_files: list[str] = field(default_factory=list)  # the names of those that this save wrote
    best: str = ""  # the name of the best checkpoint so far
    model_class: str = ""
    stock_class: str = ""  # that class, or the nearest of transformers' own that it is derived from, if any has layers
    config: dict[str, Any] = field(default_factory=dict)
    generation_config: dict[str, Any] = field(default_factory=dict)
    adapters: dict[str, Any] = field(default_factory=dict)  # the settings of those that trained or were active
    in_4_bits: dict[str, str] = field(default_factory=dict)  # the form of each 4-bit weight of an adapter's base


@dataclass
class Record:
    """The content of a saved folder's hf_freeze.json."""

    frozen: list[str] = field(default_factory=list)  # parameter names, as the live model has them
    frozen_keys: list[str] = field(default_factory=list)  # the same weights, as the files name them
    frozen_layers: int | None = None
    digests: Digests = field(default_factory=dict)  # by file, then by tensor
    train_every: int = 1  # absent from the first release's records
    base: dict[str, Any] = field(default_factory=dict)  # absent from the first two releases' records
    # What trains for the data's tokens, beside what was asked for: "untie_head" and "keep". Absent before version 0.2.
    for_tokens: dict[str, Any] = field(default_factory=dict)
    run: Run | None = None  # likewise
    stamps: dict[str, str] = field(default_factory=dict)  # of the weights that it describes; see `stamps.py`. Likewise

    def write(self, folder: Path) -> None:
        """Write the record into a folder. A failure is tolerated, and leaves no record."""
        path = folder / RECORD_NAME
        with tolerating_failure(f"Writing {RECORD_NAME}"):
            folder.mkdir(parents=True, exist_ok=True)
            content = {"format_version": FORMAT_VERSION, **asdict(self)}
            path.write_text(json.dumps(content, separators=(",", ":")))  # in place, since some disks have no rename
            return
        # The write failed. A save is sound without a record, but not beside half of one, or an earlier save's.
        if path.is_file():
            path.unlink()


def read_record(folder: Path) -> Record | None:
    """Return a folder's record, or None if it has none. Raise Damaged if the record cannot be understood."""
    if not (folder / RECORD_NAME).exists():
        return None
    raw = read_json(folder / RECORD_NAME)
    raw.setdefault("train_every", 1)
    raw.setdefault("base", {})
    raw.setdefault("for_tokens", {})
    raw.setdefault("run", None)
    raw.setdefault("stamps", {})
    if raw.get("format_version") != FORMAT_VERSION:
        raise Damaged("record", f"has format_version {raw.get('format_version')!r:.20}; upgrade hf_freeze to read it")
    names = [item.name for item in fields(Record)]
    if not all(name in raw for name in names) or not _well_formed(raw):
        raise Damaged("record", "is malformed")
    if raw["run"]:
        raw["run"] = Run(**{item.name: raw["run"][item.name] for item in fields(Run)})
    return Record(**{name: raw[name] for name in names})


def usable_record(folder: Path) -> Record | None:
    """Return a folder's record, or None if it is absent, damaged or unreadable."""
    try:
        return read_record(folder)
    except (Damaged, OSError):
        return None


def state_digests(digests: Digests) -> Digests:
    """Return the digests of only the files of optimizer or engine state."""
    return {file: entries for file, entries in digests.items() if STATE in entries}


def _well_formed(raw: dict[str, Any]) -> bool:
    """Return whether the fields of a parsed hf_freeze.json have usable types and values."""
    return (
        _is_list_of_text(raw["frozen"])
        and _is_list_of_text(raw["frozen_keys"])
        and isinstance(raw["frozen_layers"], int | None)
        and type(raw["train_every"]) is int  # isinstance would accept a bool
        and raw["train_every"] > 0
        and isinstance(raw["digests"], dict)
        and all(isinstance(entries, dict) for entries in raw["digests"].values())
        and isinstance(raw["base"], dict)
        and all(isinstance(raw["base"].get(key), kind | None) for key, kind in _BASE_FIELDS.items())
        and isinstance(raw["for_tokens"], dict)
        and _is_list_of_text(raw["for_tokens"].get("keep", []))
        and isinstance(raw["stamps"], dict)
        and (raw["run"] is None or _is_a_run(raw["run"]))
    )


def _is_a_run(raw: object) -> bool:
    """Return whether each field has the type that it has in a Run."""
    example = vars(Run(id="", began=0.0))
    if not isinstance(raw, dict) or not all(type(raw.get(name)) is type(value) for name, value in example.items()):
        return False
    has_settings = all(isinstance(settings, dict) for settings in raw["adapters"].values())
    texts = [*raw["earlier"], *raw["found_files"], *raw["written_files"], *raw["in_4_bits"].values()]
    return has_settings and _is_list_of_text(texts)


def _is_list_of_text(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def check_record(folder: Path, record: Record, digests: Digests) -> Iterator[Finding]:
    """Report the files that have changed or gone since the record was written.

    `digests` covers the files that could be read now; those that could not have a finding already.
    """
    gone_required, gone_optional = [], []
    for file, recorded in record.digests.items():
        path = folder / file
        if file in digests:
            yield from _check_file(file, path, recorded, digests[file])
        elif os.path.lexists(path):
            continue
        elif is_optional_for_resume(path):
            gone_optional.append(file)
        else:
            gone_required.append(file)
    # Two findings, because a resume tells from a finding's path whether it can do without the files.
    for files in (gone_required, gone_optional):
        if files:
            message = f"Gone since the folder was verified: {some(files)}."
            yield Finding("missing-file", "error", message, GO_BACK, str(folder / files[0]))


def _check_file(file: str, path: Path, recorded: dict[str, str], current: dict[str, str]) -> Iterator[Finding]:
    """Report a file whose current digests are not the recorded ones."""
    changed = []
    for name, digest in recorded.items():
        if current.get(name) != digest:
            changed.append("its header" if name == HEADER else name)
    if not changed:
        return
    if file.endswith(".json"):
        message = f"{file} has changed since it was verified."
        yield Finding("changed", "warning", message, "If you did not edit it, restore it.", str(path))
    else:
        message = f"Changed since it was verified: {some(changed)}. Likely a failing disk or a bad copy."
        fix = f"Restore the file from another copy. If you changed it on purpose, delete {RECORD_NAME}."
        yield Finding("changed", "error", message, fix, str(path))


def was_saved_over(folder: Path, record: Record, digests: Digests) -> bool:
    """Return whether another model was saved into the folder after the record, which is not damage.

    A new save rewrites the config, and either most trained tensors or only the sharding. A newer config proves
    nothing by itself: any copy or edit makes one.
    """
    recorded = _weight_digests(record.digests)
    current = _weight_digests(digests)
    if not current or not _has_config_newer_than_record(folder):
        return False
    # An adapter and a model beside it have no tensor in common, and neither replaces the other.
    if all((folder / file).exists() and file not in digests for file in _weight_files(record.digests)):
        return False
    new_files = digests.keys() - record.digests.keys()
    was_resharded = current == recorded and bool(new_files)
    return was_retrained(record, digests) or was_resharded


def was_retrained(record: Record, digests: Digests) -> bool:
    """Return whether most of the weights that trained have other digests now. Damage hits only a few."""
    recorded, current = _weight_digests(record.digests), _weight_digests(digests)
    trained = recorded.keys() - set(record.frozen_keys)
    changed = [key for key in trained if current.get(key) != recorded[key]]
    return len(changed) > len(trained) / 2


def _has_config_newer_than_record(folder: Path) -> bool:
    for config in (folder / "config.json", folder / ADAPTER_CONFIG):
        if config.exists() and config.stat().st_mtime_ns > (folder / RECORD_NAME).stat().st_mtime_ns:
            return True
    return False


def _weight_files(digests: Digests) -> list[str]:
    """Return the files of weights at the top of the folder. Only weights have a digest for each tensor."""
    files = []
    for file, entries in digests.items():
        tensor_names = entries.keys() - {HEADER, STATE}
        if tensor_names and "/" not in file:
            files.append(file)
    return files


def _weight_digests(digests: Digests) -> dict[str, str]:
    """Return the digest of each weight by its key, whichever shard holds it."""
    by_key: dict[str, str] = {}
    for file in _weight_files(digests):
        by_key.update(digests[file])
    by_key.pop(HEADER, None)
    return by_key
