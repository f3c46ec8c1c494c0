"""Where the base of a shared adapter is, if it is not on the Hub. That is kept in the user's cache, and not shared."""

import json
from contextlib import suppress
from pathlib import Path

import xxhash
from huggingface_hub import constants

from ...checkpoints.records.record import Record

_FORMAT = "bases-1"  # a file for each adapter, which holds the path


def remember(adapter: Record, base: Path) -> None:
    """Note an exported adapter's base. Without the note, a later export only has to ask for it."""
    with suppress(OSError):
        _note_of(adapter).parent.mkdir(parents=True, exist_ok=True)
        _note_of(adapter).write_text(str(base.resolve()), "utf-8")


def recall(adapter: Record) -> str | None:
    """Return the path of an adapter's base, if this user has exported the adapter on this machine."""
    with suppress(OSError, ValueError):
        return _note_of(adapter).read_text("utf-8")
    return None


def _note_of(adapter: Record) -> Path:
    contents = json.dumps([adapter.digests, adapter.base.get("samples")], sort_keys=True)
    return Path(constants.HF_ASSETS_CACHE, "hf_freeze", _FORMAT, xxhash.xxh3_128_hexdigest(contents.encode()))
