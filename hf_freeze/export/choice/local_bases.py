"""Where an export's base is on this machine. That is kept in the user's cache, and not shared."""

import json
from contextlib import suppress
from pathlib import Path

import xxhash
from huggingface_hub import constants

from ...checkpoints.records.record import Record

_FORMAT = "bases-1"  # a file for each export, which holds the path


def remember(export: Record, base: Path) -> None:
    """Note an export's base. Without the note, a later command only has to ask for it."""
    with suppress(OSError):
        _note_of(export).parent.mkdir(parents=True, exist_ok=True)
        _note_of(export).write_text(str(base.resolve()), "utf-8")


def recall(export: Record) -> str | None:
    """Return the path of an export's base, if this user has made the export on this machine."""
    with suppress(OSError, ValueError):
        return _note_of(export).read_text("utf-8")
    return None


def _note_of(export: Record) -> Path:
    contents = json.dumps([export.digests, export.base.get("samples")], sort_keys=True)
    return Path(constants.HF_ASSETS_CACHE, "hf_freeze", _FORMAT, xxhash.xxh3_128_hexdigest(contents.encode()))
