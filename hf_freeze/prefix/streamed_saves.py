"""save_pretrained for a model that is larger than memory, perhaps into the folder that it is read from."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from transformers import modeling_utils

from ..models.mapped_files import SourceFile, passing_over, span_of
from ..models.patching import around, replaced
from ..versions import is_transformers_4
from .streamer import Streamer

_SMALLEST_SHARD = 2**28


def save_in_small_shards(streamer: Streamer, model: Any, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(save).bind(*args, **kwargs).arguments
    if "max_shard_size" not in given and streamer.layers:
        kwargs["max_shard_size"] = max(_SMALLEST_SHARD, *(layer.n_bytes for layer in streamer.layers.values()))
    sources = {span.file for span in map(span_of, streamer.weights) if span}
    for source in sources:
        source.check()
    with ExitStack() as undo:
        if given.get("is_main_process", True):
            undo.enter_context(_out_of_the_way(sources, Path(given["save_directory"])))
        if not is_transformers_4() and any(weight.ndim == 3 for weight in streamer.weights):
            # Fused experts are copied to be split. Only for an offloaded model is that done a shard at a time.
            undo.enter_context(replaced(model, "hf_device_map", {"": "cpu"}))
            undo.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "Attempting to save a model with offloaded modules")
        undo.enter_context(around(modeling_utils, "safe_save_file", _write_shard))
        return save(*args, **kwargs)


def _write_shard(write: Callable[..., None], shard: dict[str, Any], *args: Any, **kwargs: Any) -> None:
    with passing_over(*shard.values()):
        write(shard, *args, **kwargs)


def _model_files(folder: Path) -> list[Path]:
    return [*folder.glob("model*.safetensors*"), *folder.glob("pytorch_model*.bin*")]


@contextmanager
def _out_of_the_way(sources: set[SourceFile], folder: Path) -> Iterator[None]:
    """A new file must not be written through an old one. That stays readable while it is open, even once deleted."""
    present = _model_files(folder)
    is_source = any(source.is_at(path) for source in sources for path in present)
    parked = {path: path.rename(path.with_name(f"_replaced-{path.name}")) for path in present if is_source}
    is_replaced = False
    try:
        yield
        is_replaced = bool(_model_files(folder))  # an adapter's save writes none
    finally:
        for path, aside in parked.items():
            if is_replaced:
                aside.unlink()
            else:
                aside.replace(path)
