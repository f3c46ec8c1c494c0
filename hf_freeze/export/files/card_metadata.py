"""The facts at the head of other model cards: a base's licence, a run's data sets, and an export's base."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.repocard import metadata_load

CARD = "README.md"
_ID_ON_THE_HUB = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_NAME = re.compile(r".*\.(jsonl?|parquet|csv|tsv|txt)", re.IGNORECASE)
_LICENCE_VALUE = {
    "license": re.compile(r"[\w.+-]{1,60}"),
    "license_name": re.compile(r"[\w.+-]{1,60}"),
    "license_link": re.compile(r"https://[\w./%#-]{1,200}|LICENSE[\w.]{0,20}"),
}


def _metadata_in(folder: Path) -> dict[str, Any]:
    with suppress(Exception):  # a card is anybody's text
        return dict(metadata_load(folder / CARD) or {})
    return {}


def licence_of(base: Path, hub_id: str | None, revision: str | None) -> dict[str, str]:
    """Return the keys that name a base's licence, as far as its card has them."""
    if hub_id and not (base / CARD).exists():
        with suppress(Exception):  # it is only for the card
            base = Path(huggingface_hub.hf_hub_download(hub_id, CARD, revision=revision)).parent
    found = _metadata_in(base)
    return {key: found[key] for key, form in _LICENCE_VALUE.items() if form.fullmatch(str(found.get(key) or ""))}


def is_data_on_the_hub(name: str) -> bool:
    return bool(_ID_ON_THE_HUB.fullmatch(name)) and not _FILE_NAME.fullmatch(name) and not Path(name).exists()


def datasets_named_in(folders: Iterable[Path]) -> list[str]:
    """Return the Hub ids of the data that Trainer's or a framework's card names."""
    for folder in folders:
        named = _metadata_in(folder).get("datasets")
        if ids := [
            name for name in map(str, named if isinstance(named, list) else [named]) if is_data_on_the_hub(name)
        ]:
            return ids
    return []


def base_named_in(folder: Path) -> str | None:
    """Return the base that a folder's card names."""
    name = _metadata_in(folder).get("base_model")
    return name if isinstance(name, str) else None
