"""Telling one save's weights from another's by a few of their values, which a copy keeps and file times do not."""

from pathlib import Path

import xxhash

from ...models.adapters import ADAPTER_CONFIG, ADAPTER_FILES
from ..files.folder_survey import is_checkpoint_name, loaded_first, readable_tensors
from ..files.stored_tensors import StoredTensor
from ..files.tensor_reader import FLOATS, read_elements
from .base_samples import SAMPLE_LENGTH, evenly_picked

MODEL, ADAPTER = "model", "adapter"
_MOST_TENSORS = 512
Stamps = dict[str, str]  # by place: MODEL, ADAPTER, or a named adapter's subfolder with a "/" after it


def weight_files_in(folder: Path) -> dict[str, Path]:
    """Return the first file of each set of weights that a saved folder holds, by its place."""
    files = {}
    for place, path in {MODEL: loaded_first(folder), ADAPTER: loaded_first(folder, adapter=True)}.items():
        if path and (path.name in ADAPTER_FILES) == (place == ADAPTER):
            files[place] = path
    for config in sorted(folder.glob(f"*/{ADAPTER_CONFIG}")):
        path = loaded_first(config.parent, adapter=True)
        if path and "checkpoint-" not in config.parent.name and not is_checkpoint_name(config.parent):
            files[f"{config.parent.name}/"] = path
    return files


def stamps_of(folder: Path) -> Stamps:
    """Return a stamp for each set of weights in a folder."""
    files = weight_files_in(folder)
    return {place: _stamp(readable_tensors(path.parent, adapter=place != MODEL)) for place, path in files.items()}


def _stamp(tensors: dict[str, StoredTensor]) -> str:
    """A digest of the tensors' first elements in bf16, so that master weights and their final save have the same."""
    digest = xxhash.xxh3_64()
    for key in evenly_picked(sorted(tensors), _MOST_TENSORS):
        tensor = tensors[key]
        if tensor.dtype in FLOATS and tensor.in_order:
            start = read_elements(tensor, range(min(SAMPLE_LENGTH, tensor.numel)))
            digest.update(start.bfloat16().float().numpy().tobytes())
    return digest.hexdigest()


def agree(first: Stamps, second: Stamps) -> bool:
    """Whether the weights that both have are the same."""
    return all(first[place] == second[place] for place in first.keys() & second.keys())
