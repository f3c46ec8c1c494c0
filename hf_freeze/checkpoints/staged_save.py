"""Saving a model over an older one, so that the folder loads as one of the two wherever the process is killed.

from_pretrained takes a single weights file if there is one, and else the shards that the index names. So the new files
are written apart, and moved in under names that nothing reads yet. One rename or one deletion then switches over.
"""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..engines import ranks


class WeightFiles:
    """The names that one call of save_pretrained may give its weights, in shards or not."""

    def __init__(self, is_safetensors: bool, variant: str | None) -> None:
        self._stem, suffix = ("model", "safetensors") if is_safetensors else ("pytorch_model", "bin")
        tag = f".{variant}" if variant else ""
        self.single = f"{self._stem}{tag}.{suffix}"
        self.index = f"{self._stem}.{suffix}.index{tag}.json"
        self._shard = re.compile(rf"{self._stem}(-\w+)?{re.escape(tag)}-\d{{5}}-of-\d{{5}}\.{suffix}")

    def present_in(self, folder: Path) -> set[str]:
        names = (path.name for path in folder.glob("*"))
        return {name for name in names if name in (self.single, self.index) or self._shard.fullmatch(name)}

    def spare_names(self, shards: list[str], taken: set[str]) -> dict[str, str]:
        """For each shard another name, which is not taken and which a later save will clean away."""
        attempt = 0
        while True:
            spare = {name: name.replace(self._stem, f"{self._stem}-new{attempt or ''}", 1) for name in shards}
            if taken.isdisjoint(spare.values()):
                return spare
            attempt += 1


@contextmanager
def staged_over(folder: Path, files: WeightFiles) -> Iterator[Path]:
    """Yield the folder to save into. What is saved there replaces the model in `folder` when the block has finished."""
    if not files.present_in(folder):
        yield folder
        return
    # On transformers 4 every rank may be saving. The name tells Trainer not to push it.
    staging_root = folder / f"_saving-{ranks.rank()}"
    shutil.rmtree(staging_root, ignore_errors=True)  # of a save that was killed
    # A push names its repository after the folder.
    staging = staging_root / folder.resolve().name
    staging.mkdir(parents=True)
    try:
        yield staging
    except BaseException:
        shutil.rmtree(staging_root, ignore_errors=True)
        raise
    _move_in(staging, folder, files)
    shutil.rmtree(staging_root)


def _move_in(staging: Path, folder: Path, files: WeightFiles) -> None:
    old, new = files.present_in(folder), files.present_in(staging)
    shards = sorted(new - {files.single, files.index})
    is_name_taken = not old.isdisjoint(shards)
    names = files.spare_names(shards, old) if is_name_taken else {name: name for name in shards}
    for shard, name in names.items():
        _move(staging / shard, folder / name)
    for path in list(staging.iterdir()):
        if path.name not in new:
            _move(path, folder / path.name)  # the config, at the last moment before the weights that it describes

    if files.single in new:
        _move(staging / files.single, folder / files.single)
        _delete(folder, old - new)
    elif files.index in new:
        _put_index(staging / files.index, folder, names)
        # First the single file, which hides the index.
        _delete(folder, old & {files.single})
        _delete(folder, old - {files.index})
        if is_name_taken:
            _return_to_usual_names(staging / files.index, folder, names)


def _return_to_usual_names(index: Path, folder: Path, names: dict[str, str]) -> None:
    """Through links, since the index must name files that exist. A disk without links keeps the spare names."""
    try:
        for usual, spare in names.items():
            os.link(folder / spare, folder / usual)
    except OSError:
        return
    _put_index(index, folder, {usual: usual for usual in names})
    _delete(folder, set(names.values()))


def _put_index(index: Path, folder: Path, names: dict[str, str]) -> None:
    """Put the index into the folder in one step, with each shard called as `names` says."""
    content = json.loads(index.read_bytes())
    content["weight_map"] = {key: names[shard] for key, shard in content["weight_map"].items()}
    draft = index.with_name("index-draft")
    draft.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")
    _move(draft, folder / index.name)


def _move(source: Path, target: Path) -> None:
    """Never writes through the target, which streamed weights may be read from: an open file outlives its name."""
    try:
        source.replace(target)
    except OSError:  # some disks have no rename
        target.unlink(missing_ok=True)
        shutil.move(source, target)


def _delete(folder: Path, names: set[str]) -> None:
    for name in names:
        (folder / name).unlink(missing_ok=True)
