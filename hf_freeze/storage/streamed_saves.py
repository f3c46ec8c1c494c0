"""save_pretrained for a model that is larger than memory, perhaps into the folder that it is read from."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from ..checkpoints.files.shard_writer import Piece, ShardWriter, split_by_size
from ..checkpoints.saving.staged_save import StagedSave, WeightFiles
from ..models.patching import around
from ..versions import is_transformers_4
from .piecewise_saves import arguments_of_save, save_through_writer
from .stored_forms import stored_tensors
from .streamer import Streamer

_SMALLEST_SHARD = 2**28


def save_in_small_shards(
    streamer: Streamer, model: PreTrainedModel, save: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Call `save`, the model's save_pretrained, so that it holds only a few layers in memory at a time."""
    # After add_adapter, transformers saves the adapter alone. It holds no streamed weight, and loads only as one file.
    if getattr(model, "_hf_peft_config_loaded", False):
        return save(*args, **kwargs)
    folder, options = arguments_of_save(model, args, kwargs)
    if "max_shard_size" not in options and streamer.layers:
        options["max_shard_size"] = max(_SMALLEST_SHARD, *(layer.n_bytes for layer in streamer.layers.values()))
    streamer.sources.check(stored_tensors(streamer.weights))
    # On transformers 4 every rank writes, unless it is told otherwise.
    is_main_process = options.get("is_main_process", True)
    writes_files = getattr(model, "should_save_on_this_rank", bool)(is_main_process)

    # Only transformers 4 can still write a pickle.
    is_safetensors = options.get("safe_serialization", True) or not is_transformers_4()
    files = WeightFiles(is_safetensors, options.get("variant"))

    with ExitStack() as undo:
        if writes_files:
            staged = StagedSave(Path(folder), files)
            folder = str(undo.enter_context(staged))
            undo.enter_context(around(model, "_upload_modified_files", partial(_upload, staged)))
        write = partial(_write_model, options.get("max_shard_size", _SMALLEST_SHARD), files)
        return save_through_writer(write, model, save, folder, **options)


def _write_model(shard_size: int | str, files: WeightFiles, writer: ShardWriter, pieces: list[Piece]) -> None:
    writer.write_model(split_by_size(pieces, shard_size), files.single.removesuffix(".safetensors"), files.index)


def _upload(staged: StagedSave, upload: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Wraps the upload of a save with push_to_hub: mark the files as written, so that a failed upload keeps them."""
    staged.is_written = True
    return upload(*args, **kwargs)
