"""Which files a saved folder should hold, and what each is for."""

import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePosixPath

from ...findings import FreezeError
from ...models.adapters import ADAPTER_CONFIG, ADAPTER_FILES
from .engine_state import find_deepspeed_state, find_distributed_state, lacks_first_rank, ranks_with_files
from .folder_layout import INTERRUPTED, Layout, never
from .stored_tensors import Damaged, StoredTensor, read_json
from .tensor_reader import read_weight_file
from .torch_file import read_state_file

RECORD_NAME = "hf_freeze.json"
TRAINER_STATE = "trainer_state.json"
SAFETENSORS_INDEX = "model.safetensors.index.json"
# In the order in which from_pretrained looks for them.
MODEL_FILES = ("model.safetensors", SAFETENSORS_INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
_STATE_FILES = ("optimizer.pt", "optimizer.bin", "scheduler.pt", "scaler.pt", "rng_state*.pth", "*model_fsdp*.bin")
_CONFIG_FILES = ("config.json", "generation_config.json", "tokenizer_config.json", "preprocessor_config.json")
_JSON_FILES = (*_CONFIG_FILES, ADAPTER_CONFIG, TRAINER_STATE, "tokenizer.json", "special_tokens_map.json", "vocab.json")
# What save_pretrained(variant=...) writes, such as model.fp16.safetensors.
_VARIANTS = ("model.*.safetensors", "model.safetensors.index.*.json", "pytorch_model.*.bin", "*.bin.index.*.json")
_SHARD = re.compile(r"-\d{5}-of-\d{5}")  # as in model-00001-of-00004.safetensors
_CHECKPOINT = re.compile(r"checkpoint-([0-9]+)")  # the group is the step


def readable_tensors(folder: Path, adapter: bool = False) -> dict[str, StoredTensor]:
    """Return by key the tensors that from_pretrained would load from a folder, as far as their files can be read."""
    return _tensors_and_problems(folder, adapter)[0]


def saved_tensors(folder: Path, adapter: bool = False) -> dict[str, StoredTensor]:
    """Return by key all the tensors that from_pretrained would load from a folder, or raise FreezeError."""
    tensors, problems = _tensors_and_problems(folder, adapter)
    if problems:
        raise FreezeError(f"Cannot read the weights in {folder}. {problems[0]}")
    return tensors


def _tensors_and_problems(folder: Path, adapter: bool) -> tuple[dict[str, StoredTensor], list[str]]:
    layout = survey(folder, adapter, is_foreign=lambda _: True)  # which leaves the weights alone to look at
    files = [layout.attempt(path, partial(read_weight_file, path)) for path in layout.weights]
    tensors = {tensor.name: tensor for file in files if file for tensor in file.tensors}
    if files and None not in files:
        return tensors, []
    return tensors, [*(finding.message for finding in layout.findings), *layout.unchecked, "It holds no weights."]


def checkpoints_in(folder: Path) -> list[Path]:
    """Return the checkpoint-N folders inside a folder, oldest first."""
    by_step = []
    for path in folder.glob("checkpoint-*"):
        match = _CHECKPOINT.fullmatch(path.name)
        if path.is_dir() and match:
            by_step.append((int(match[1]), path))
    return [path for _, path in sorted(by_step)]


def set_aside(checkpoint: Path, prefix: str = "_corrupt") -> Path | None:
    """Rename a checkpoint so that resume, rotation and pushes to the Hub ignore it. Return its new path, or None."""
    name = f"{prefix}-{checkpoint.name}"
    try:
        target = checkpoint.with_name(name)
        number = 0
        while target.exists():
            number += 1
            target = checkpoint.with_name(f"{name}.{number}")
        return checkpoint.rename(target)
    except OSError:
        return None  # Another machine that shares the disk was first, or the disk has no rename.


def loaded_first(folder: Path, adapter: bool = False) -> Path | None:
    """Return the file of weights, or the index, that from_pretrained would find first.

    A folder may hold both a model and an adapter. `adapter` says which of them to prefer.
    """
    names = (*ADAPTER_FILES, *MODEL_FILES) if adapter else (*MODEL_FILES, *ADAPTER_FILES)
    for name in names:
        if _is_present(folder / name):
            return folder / name
    for pattern in _VARIANTS:
        for path in sorted(folder.glob(pattern)):
            if not _SHARD.search(path.name) and _is_present(path):
                return path
    return None


def _is_present(path: Path) -> bool:
    return path.exists() or path.is_symlink()  # a broken link counts, so that it is reported as missing


def adapter_folders(layout: Layout) -> list[Path]:
    """Return the subfolders that hold adapters. PEFT gives one to each adapter but the default."""
    return [path.parent for path in layout.own(f"*/{ADAPTER_CONFIG}") if "checkpoint" not in path.parent.name]


def is_checkpoint_name(folder: Path) -> bool:
    """Return whether a folder is named checkpoint-N."""
    return bool(_CHECKPOINT.fullmatch(folder.resolve().name))


def holds_no_part_of_a_save(folder: Path) -> bool:
    """Return whether nothing shows that a model was ever meant to be saved in this folder."""
    patterns = (*_JSON_FILES, RECORD_NAME, "*.safetensors*", "*.bin*", "*.pt", "*.distcp", f"*/{ADAPTER_CONFIG}")
    has_files = any(any(folder.glob(pattern)) for pattern in patterns)
    has_state = any(is_training_state(path) for path in folder.iterdir())
    return not (has_files or has_state or is_checkpoint_name(folder))


def is_training_state(path: Path) -> bool:
    """Return whether Trainer or an engine writes this file or folder only for a resume."""
    patterns = (*_STATE_FILES, TRAINER_STATE, "global_step*", "latest*", "zero_to_*.py", "optimizer_*", "*_fsdp_*")
    return any(path.match(pattern) for pattern in patterns)


def is_optional_for_resume(path: Path) -> bool:
    """Return whether Trainer resumes without this file, with a fresh optimizer or other random numbers."""
    return any(path.match(pattern) for pattern in ("optimizer.pt", "scheduler.pt", "scaler.pt", "rng_state*.pth"))


def survey(
    folder: Path, adapter: bool = False, is_foreign: Callable[[Path], bool] = never, has_weights: bool = True
) -> Layout:
    """List a folder's weights and training state, and report missing files, without reading any tensor.

    The weights are those that from_pretrained would load, whoever wrote them. State that `is_foreign` is left out.
    """
    if folder.is_file():
        return Layout(folder.parent, [folder], standard_names=False)
    os.listdir(folder)  # raises if we may not read the folder, which a glob would take for an empty one
    layout = Layout(folder, is_foreign=is_foreign)
    if has_weights:
        _find_weights(layout, adapter)
    for pattern in _STATE_FILES:
        for path in layout.own(pattern):
            layout.state[path] = partial(read_state_file, path)
    ranks = ranks_with_files(layout)
    find_deepspeed_state(layout, ranks)
    find_distributed_state(layout, ranks)
    if lacks_first_rank(ranks) and (not layout.weights or _holds_placeholders(layout)):
        layout.is_later_node = True
        layout.weights = []
        layout.consolidation = None
        layout.unchecked.append("the weights: this is a later node's share of a multi-node save")
        return layout
    _check_resume_state(layout, ranks)
    _check_json_files(layout)
    if not (layout.weights or layout.consolidation or layout.findings or layout.unchecked or adapter_folders(layout)):
        message = "The folder holds no weights. save_model() writes none under FSDP's SHARDED_STATE_DICT."
        fix = "Check that this is the model's folder. Save with FULL_STATE_DICT, or use a checkpoint-N folder."
        layout.error("no-weights", folder, f"{message} Or the save was interrupted.", fix)
    return layout


def _holds_placeholders(layout: Layout) -> bool:
    """Return whether the weights are the empty tensors that transformers 4 has later nodes write under ZeRO-3."""
    path = layout.weights[0]
    scratch = Layout(layout.folder)  # so that a damaged file is not reported twice
    contents = scratch.attempt(path, partial(read_weight_file, path))
    return contents is not None and any(tensor.shape == (0,) for tensor in contents.tensors)


def _find_weights(layout: Layout, adapter: bool) -> None:
    """Set `layout.weights` from an index, a single file or, failing both, any safetensors files.

    Also report shards that have no index, and a single file that hides a set of shards.
    `adapter` prefers the adapter's weights, if the folder holds a model too.
    """
    folder = layout.folder
    first = loaded_first(folder, adapter)
    if first is None:
        layout.weights = sorted(folder.glob("*.safetensors"))
        layout.standard_names = False
        if any(_SHARD.search(path.name) for path in [*layout.weights, *folder.glob("*.bin")]):
            layout.error("missing-file", folder / SAFETENSORS_INDEX, f"There are shards but no index. {INTERRUPTED}")
    elif first.suffix == ".json":
        layout.weight_map = layout.attempt(first, partial(_read_weight_map, first))
        if layout.weight_map:
            shard_names = set(layout.weight_map.values())
            layout.weights = [folder / name for name in sorted(shard_names)]
    else:
        layout.weights = [first]
        if _hides_complete_shards(first):
            message = f"{first.name} lies beside a complete set of shards, and from_pretrained would load it instead."
            fix = f"Move {first.name} away if the shards are the newer save, as after a save over an older model."
            layout.error("stale-file", first, message, fix)


def _read_weight_map(index: Path) -> dict[str, str]:
    """Return an index's map from keys to file names. Raise Damaged if a name leads out of the folder."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise Damaged("bad-index", "has no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or not name or "\0" in name:
            raise Damaged("bad-index", "has an entry that is no file name")
        parts = name.replace("\\", "/").split("/")
        if PurePosixPath(name).is_absolute() or ".." in parts:
            raise Damaged("bad-index", f"points outside the folder, at {name}, which was not opened")
    return weight_map


def _hides_complete_shards(single_file: Path) -> bool:
    """Return whether an index, and every shard that it names, lie beside a single file of weights."""
    index = single_file.with_name(single_file.name + ".index.json")
    try:
        shard_names = _read_weight_map(index).values()
        # A single file saved over shards deletes them and leaves their index, which does no harm.
        return all(name != single_file.name and (index.parent / name).exists() for name in shard_names)
    except (Damaged, OSError):
        return False


def _check_resume_state(layout: Layout, ranks: set[int]) -> None:
    """Report the files for a resume that are missing, going by those that are present."""
    folder = layout.folder
    # The name alone proves nothing: save_model() may be given any.
    if layout.state and is_checkpoint_name(folder):
        layout.require([folder / TRAINER_STATE], "Training cannot resume from here.")
    needed = []
    if layout.own("rng_state_*"):
        for rank in range(min(ranks, default=0), max(ranks, default=0) + 1):
            needed.append(folder / f"rng_state_{rank}.pth")
    has_optimizer = any(folder.glob("*optimizer*")) or any(folder.glob("global_*"))  # the second is DeepSpeed's
    if layout.own("scheduler.pt") and not has_optimizer:
        needed.append(folder / "optimizer.pt")
    layout.require(needed, "Training cannot resume from here as it left off.")


def _check_json_files(layout: Layout) -> None:
    """Report config, tokenizer and Trainer JSON files that do not parse, and a trainer_state.json with no step."""
    for name in _JSON_FILES:
        for path in layout.own(name):
            content = layout.attempt(path, partial(read_json, path))
            if content is not None and name == TRAINER_STATE and "global_step" not in content:
                message = "trainer_state.json has no global_step, so training cannot resume from it."
                layout.error("bad-json", path, message)
