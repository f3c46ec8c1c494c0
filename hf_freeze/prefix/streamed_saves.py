"""save_pretrained for a model that is larger than memory, perhaps into the folder that it is read from."""

import inspect
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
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
        if getattr(model, "should_save_on_this_rank", bool)(given.get("is_main_process", True)):
            undo.enter_context(_out_of_the_way(sources, Path(given["save_directory"]), _file_names(given)))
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


def _file_names(given: dict[str, Any]) -> re.Pattern[str]:
    """Those that a save with these arguments may have, in shards or not."""
    stem, suffix = ("model", "safetensors") if given.get("safe_serialization", True) else ("pytorch_model", "bin")
    variant = re.escape(f".{given['variant']}") if given.get("variant") else ""
    return re.compile(rf"{stem}({variant}(-\d{{5}}-of-\d{{5}})?\.{suffix}|\.{suffix}\.index{variant}\.json)")


@contextmanager
def _out_of_the_way(sources: set[SourceFile], folder: Path, names: re.Pattern[str]) -> Iterator[None]:
    """An old single file would be loaded in place of the new shards, and a source must not be written through.

    A source stays readable while it is open, even once deleted.
    """

    def present() -> list[Path]:
        return [path for path in folder.glob("*") if names.fullmatch(path.name)]

    parked, is_replaced = {}, False
    try:
        for path in present():
            # Some disks have no rename, and another rank may be at the same work.
            with suppress(*() if any(source.is_at(path) for source in sources) else [OSError]):
                parked[path] = path.rename(path.with_name(f"_replaced-{path.name}"))
        yield
        is_replaced = bool(present())  # an adapter's save writes none
    finally:
        for path, aside in parked.items():
            if is_replaced:
                aside.unlink(missing_ok=True)
            else:
                aside.replace(path)
