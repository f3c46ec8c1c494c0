"""Saving a model over an older one, so that the folder loads as one of the two wherever the process is killed.

from_pretrained takes a single weights file if there is one, and else the shards that the index names. So the new files
are written apart, and moved in under names that nothing reads yet. One rename or one deletion then switches over.

On transformers 4 every rank may be saving the same model into the same folder. No rank deletes a name that the new
model has, so they may do these steps in any order.
"""

import json
import re
import shutil
from pathlib import Path

from ...engines import ranks
from .slim_saves import link_or_copy


class WeightFiles:
    """The names that one call of save_pretrained may give its weights, in shards or not."""

    def __init__(self, is_safetensors: bool, variant: str | None) -> None:
        self._stem, suffix = ("model", "safetensors") if is_safetensors else ("pytorch_model", "bin")
        tag = f".{variant}" if variant else ""
        self.single = f"{self._stem}{tag}.{suffix}"
        self.index = f"{self._stem}.{suffix}.index{tag}.json"
        self._shard = re.compile(rf"{self._stem}(-\w+)?{re.escape(tag)}-\d{{5}}-of-\d{{5}}\.{suffix}")

    def present_in(self, folder: Path) -> set[str]:
        """Return the names of the weight files and the index that a folder holds now."""
        names = (path.name for path in folder.glob("*"))
        return {name for name in names if name in (self.single, self.index) or self._shard.fullmatch(name)}

    def spare_names(self, shards: list[str], taken: set[str]) -> dict[str, str]:
        """Map each shard's name to a temporary one that is not in `taken`.

        The names hold the rank, so ranks do not collide. They still look like shards, so a later save deletes any left.
        """
        attempt = 0
        while True:
            stem = f"{self._stem}-new{ranks.rank()}_{attempt}"
            spare = {name: name.replace(self._stem, stem, 1) for name in shards}
            if taken.isdisjoint(spare.values()):
                return spare
            attempt += 1


class StagedSave:
    """A context that gives the folder to save into. What is saved there replaces the model in `folder` on leaving."""

    def __init__(self, folder: Path, files: WeightFiles) -> None:
        self.folder, self.files = folder, files
        self.is_written = False  # set it to keep the save even if the block goes on to fail
        self._old = files.present_in(folder)
        # The underscore tells Trainer not to push it. save_pretrained names a repository after the inner folder.
        self._staging = folder / f"_saving-{ranks.rank()}" / folder.resolve().name

    def __enter__(self) -> Path:
        if not self._old:
            return self.folder
        shutil.rmtree(self._staging.parent, ignore_errors=True)  # of a save that was killed
        self._staging.mkdir(parents=True)
        return self._staging

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if not self._old:
            return
        if error_type is None or self.is_written:
            self._move_in()
        shutil.rmtree(self._staging.parent, ignore_errors=True)

    def _move_in(self) -> None:
        """Move the staged files into the folder and delete the old weights, keeping the folder loadable throughout."""
        files, new = self.files, self.files.present_in(self._staging)
        shards = sorted(new - {files.single, files.index})
        final_names = {name: name for name in shards}
        # Overwriting shards that the old index names would mix two models, so the new ones first get spare names.
        spare = {} if self._old.isdisjoint(shards) else files.spare_names(shards, self._old)
        for shard, name in spare.items():
            link_or_copy(self._staging / shard, self.folder / name)
        if not spare:
            self._move(shards)

        # Move the config and other files now, just before the switch to the weights that they describe.
        self._move([path.name for path in self._staging.iterdir() if path.name not in new])
        if files.single in new:
            self._move([files.single])
        elif spare:
            self._switch_to_shards(spare)
            self._move(shards)
            self._switch_to_shards(final_names)
        elif shards:
            self._switch_to_shards(final_names)
        else:
            return  # a subclass has written no weights
        for name in (self._old - new).union(spare.values()):
            (self.folder / name).unlink(missing_ok=True)

    def _switch_to_shards(self, names: dict[str, str]) -> None:
        """Put in the new index, with each shard called as `names` says, and delete the single file that hides it."""
        content = json.loads((self._staging / self.files.index).read_bytes())
        content["weight_map"] = {key: names[shard] for key, shard in content["weight_map"].items()}
        draft = self._staging / "index-draft"
        draft.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")
        _replace(draft, self.folder / self.files.index)
        (self.folder / self.files.single).unlink(missing_ok=True)

    def _move(self, names: list[str]) -> None:
        for name in names:
            _replace(self._staging / name, self.folder / name)


def _replace(source: Path, target: Path) -> None:
    """Move a file without writing through the target, which streamed weights may be read from."""
    try:
        source.replace(target)
    except OSError:  # some disks have no rename
        target.unlink(missing_ok=True)
        shutil.move(source, target)
