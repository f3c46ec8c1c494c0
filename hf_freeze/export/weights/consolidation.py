"""Joining DeepSpeed's or FSDP's shards into plain files, with those libraries' own tools.

Both tools unpickle the checkpoint. They are held to the classes that the engines write, unless the user trusts it.
"""

import sys
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import merge_fsdp_weights, patch_environment

from ...checkpoints.files.folder_survey import saved_tensors
from ...checkpoints.files.inert_pickle import load_inert
from ...checkpoints.files.shard_writer import Piece, ShardWriter, split_by_size
from ...checkpoints.files.stored_tensors import MAX_INDEX_BYTES
from ...checkpoints.files.tensor_reader import TORCH_NAMES, file_dtype
from ...findings import FreezeError
from ...models.adapters import ADAPTER_FILES, saved_key
from ...models.tree import plain_name
from ...text import cause, some
from ...versions import require_extra

_CLASSES_OF_DEEPSPEED = (
    "deepspeed.runtime.fp16.loss_scaler.LossScaler",
    "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler",
    "deepspeed.runtime.zero.config.ZeroStageEnum",
    "deepspeed.utils.tensor_fragment.fragment_address",
)
_NAMES_IN_AN_INDEX = {
    *(
        f"torch.distributed.checkpoint.metadata.{name}"
        for name in """Metadata MetadataIndex StorageMeta TensorStorageMetadata BytesStorageMetadata
        ChunkStorageMetadata TensorProperties _MEM_FORMAT_ENCODING""".split()
    ),
    "torch.distributed.checkpoint.filesystem._StorageInfo",
    "torch.distributed.checkpoint.planner.SavePlan",
    "torch.serialization._get_layout",
    "torch.Size",
    "pathlib.PosixPath",
    "pathlib._local.PosixPath",
    *(f"torch.{name}" for name in TORCH_NAMES.values()),
}
_IF_TRUSTED = "If you trust the checkpoint, pass --trust_remote_code."


def shards_bytes(checkpoint: Path) -> int:
    """Return the size of the files that hold the weights, which is at least that of the joined ones."""
    files = [*checkpoint.glob("global_step*/*.pt"), *checkpoint.glob("*model*/*.distcp")]
    return sum(path.stat().st_size for path in files)


def consolidate(checkpoint: Path, target: Path, adapter_name: str, is_trusted: bool) -> None:
    """Write the weights in a checkpoint's shards into the empty folder `target`, as a model or as this adapter."""
    sharded_model = next((path.parent for path in checkpoint.glob("*model*/.metadata")), None)
    try:
        with ExitStack() as undo, redirect_stdout(sys.stderr):
            if not is_trusted:
                # This holds even where torch.load is told otherwise.
                variables = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}
                undo.enter_context(patch_environment(**variables))
            pieces = _from_fsdp(sharded_model, target, is_trusted) if sharded_model else _from_deepspeed(checkpoint)
            _write(pieces, adapter_name, target)
    except (FreezeError, OSError):
        raise
    except Exception as error:
        hint = f" {_IF_TRUSTED}" if "weights_only" in str(error).lower().replace(" ", "_") else ""
        raise FreezeError(
            f"The engine's tool cannot join the shards in {checkpoint} ({cause(error)}).{hint}"
        ) from error


def _from_deepspeed(checkpoint: Path) -> list[Piece]:
    require_extra("deepspeed", "Exporting DeepSpeed's shards")
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    with torch.serialization.safe_globals([set, *map(_imported, _CLASSES_OF_DEEPSPEED)]):
        state = get_fp32_state_dict_from_zero_checkpoint(str(checkpoint), lazy_mode=True)
    # Under ZeRO-3, each is gathered only when contiguous() is called.
    return [
        Piece(name, file_dtype(lazy.dtype), tuple(lazy.shape), partial(_joined, lazy)) for name, lazy in state.items()
    ]


def _joined(lazy: Any) -> list[torch.Tensor]:
    return [lazy.contiguous()]


def _imported(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(import_module(module), name)


def _from_fsdp(sharded_model: Path, target: Path, is_trusted: bool) -> list[Piece]:
    with (sharded_model / ".metadata").open("rb") as file:
        unknown = load_inert(file, MAX_INDEX_BYTES).imports - _NAMES_IN_AN_INDEX
    if unknown and not is_trusted:
        raise FreezeError(f"Reading {sharded_model} would run {some(sorted(unknown))}. {_IF_TRUSTED}")
    merge_fsdp_weights(str(sharded_model), str(target / "joined"))
    return [Piece(key, item.dtype, item.shape, item) for key, item in saved_tensors(target / "joined").items()]


def _write(pieces: list[Piece], adapter_name: str, target: Path) -> None:
    """Write the weights under the names that a plain save gives them."""
    pieces = [replace(piece, key=plain_name(piece.key)) for piece in pieces]
    of_adapter = [piece for piece in pieces if saved_key(piece.key, adapter_name) != piece.key]
    if not of_adapter and not any("lora_" in piece.key for piece in pieces):
        ShardWriter(target).write_model(split_by_size(pieces))
        return
    # DeepSpeed's have the adapter's name in them, and the base's weights beside them. FSDP's are as peft saves them.
    renamed = [replace(piece, key=saved_key(piece.key, adapter_name)) for piece in of_adapter]
    ShardWriter(target).write({ADAPTER_FILES[0]: renamed or pieces})
