"""save_pretrained for a model that is larger than memory, perhaps into the folder that it is read from."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel, modeling_utils

from ..checkpoints.staged_save import StagedSave, WeightFiles
from ..models.lazy_weight import is_lazy, value_of
from ..models.patching import around, replaced
from ..models.tree import ancestor_paths, modules_by_path
from ..versions import is_transformers_4
from .sources import evicting_pages_after, source_of
from .stored_forms import stored_tensors
from .streamer import Streamer

_SMALLEST_SHARD = 2**28
State = dict[str, torch.Tensor]


def save_in_small_shards(
    streamer: Streamer, model: PreTrainedModel, save: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Call `save`, the model's save_pretrained, so that it holds only a few layers in memory at a time."""
    # After add_adapter, transformers saves the adapter alone. It holds no streamed weight, and loads only as one file.
    if getattr(model, "_hf_peft_config_loaded", False):
        return save(*args, **kwargs)
    # By the base class's signature, since an override may take just *args and **kwargs.
    given = inspect.signature(PreTrainedModel.save_pretrained).bind(model, *args, **kwargs).arguments
    folder = given["save_directory"]
    options = {name: value for name, value in given.items() if name not in ("self", "save_directory", "kwargs")}
    options |= given.get("kwargs", {})
    if "max_shard_size" not in given and streamer.layers:
        options["max_shard_size"] = max(_SMALLEST_SHARD, *(layer.n_bytes for layer in streamer.layers.values()))
    for source in filter(None, map(source_of, stored_tensors(streamer.weights))):
        source.file.check()
    # On transformers 4 every rank writes, unless it is told otherwise.
    is_main_process = given.get("is_main_process", True)
    writes_files = getattr(model, "should_save_on_this_rank", bool)(is_main_process)

    with ExitStack() as undo:
        if writes_files:
            files = WeightFiles(given.get("safe_serialization", True), given.get("variant"))
            staged = StagedSave(Path(folder), files)
            folder = str(undo.enter_context(staged))
            undo.enter_context(around(model, "_upload_modified_files", partial(_upload, staged)))
        writer = _ShardWriter(_layer_paths(model, streamer))
        if any(map(is_lazy, streamer.weights)):
            state = given.get("state_dict")
            options["state_dict"] = writer.without_lazy_weights(model.state_dict() if state is None else state)
        undo.enter_context(around(modeling_utils, "safe_save_file", writer.write_shard))
        if not is_transformers_4():
            undo.enter_context(around(modeling_utils, "revert_weight_conversion", writer.convert_later))
            # With "cpu" in a device map, transformers converts each shard apart, and cuts a fused tensor at its end.
            undo.enter_context(replaced(model, "hf_device_map", {}))
        return save(folder, **options)


def _upload(staged: StagedSave, upload: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Wraps the upload of a save with push_to_hub: mark the files as written, so that a failed upload keeps them."""
    staged.is_written = True
    return upload(*args, **kwargs)


def _layer_paths(model: nn.Module, streamer: Streamer) -> set[str]:
    """The paths of the streamed layers, and of the other layers in their list."""
    modules = modules_by_path(model)
    parents = {path: path.rpartition(".")[0] for path in modules if path}
    lists = {parent for path, parent in parents.items() if modules[path] in streamer.layers}
    return {path for path, parent in parents.items() if parent in lists}


class _ShardWriter:
    """Converts each layer to its form on disk only when its shard is written.

    transformers 5 splits fused experts, and joins other weights, for the whole model before it writes any of it, which
    takes a second model's memory. No conversion joins the weights of two layers, so a layer can be converted alone.
    """

    def __init__(self, layer_paths: set[str]) -> None:
        self._layer_paths = layer_paths
        self._layer_of_key: dict[str, State] = {}  # for each key on disk that waits, the weights that it is made from
        self._last_converted: State = {}
        self._lazy: State = {}  # by name; transformers is given a meta tensor for each

    def without_lazy_weights(self, state: State) -> State:
        """The state dict with a meta tensor for each lazy weight. transformers would read them all before writing."""
        self._lazy = {name: tensor for name, tensor in state.items() if is_lazy(tensor)}
        return state | {name: _on_meta(tensor) for name, tensor in self._lazy.items()}

    def convert_later(self, convert: Callable[[Any, State], State], model: Any, state: State) -> State:
        """Return what `convert` would, with a meta tensor in place of each new tensor of a layer."""
        self._convert = partial(convert, model)
        by_layer: dict[str | None, State] = defaultdict(dict)
        for name, tensor in state.items():
            layer_path = next((path for path in ancestor_paths(name) if path in self._layer_paths), None)
            by_layer[layer_path][name] = tensor
        on_disk = self._convert_for_real(by_layer.pop(None, {}))
        for layer in by_layer.values():
            on_disk |= self._outline(layer)
        return on_disk

    def _outline(self, layer: State) -> State:
        """One layer by its keys on disk. A weight that needs converting is there as a meta tensor."""
        on_meta = {name: _on_meta(tensor) for name, tensor in layer.items()}
        as_they_are = {id(on_meta[name]): tensor for name, tensor in layer.items() if name not in self._lazy}
        outline = self._convert(dict(on_meta))
        for key, tensor in outline.items():
            if id(tensor) in as_they_are:
                outline[key] = as_they_are[id(tensor)]
            else:
                outline[key] = _on_meta(tensor)
                self._layer_of_key[key] = layer
        return outline

    def write_shard(self, write: Callable[..., None], shard: State, *args: Any, **kwargs: Any) -> None:
        """Fill in the shard's meta tensors, and write it."""
        filled = {key: self._real(key) if tensor.is_meta else tensor for key, tensor in shard.items()}
        with evicting_pages_after(*filled.values()):
            write(filled, *args, **kwargs)

    def _real(self, key: str) -> torch.Tensor:
        """The real tensor for a key that got a meta tensor. Its layer is converted, and kept for later keys."""
        if key not in self._layer_of_key:  # the save is not in the original format
            return value_of(self._lazy[key]).contiguous()
        if key not in self._last_converted:
            self._last_converted = {}  # first, to make room
            self._last_converted = self._convert_for_real(self._layer_of_key[key])
        return self._last_converted[key].contiguous()

    def _convert_for_real(self, state: State) -> State:
        values = {name: value_of(self._lazy[name]) for name in state.keys() & self._lazy.keys()}
        return self._convert(_on_one_device(state | values))


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _on_one_device(state: State) -> State:
    """The same tensors, on the host if they are not on one device already. A conversion may join them."""
    if len({tensor.device for tensor in state.values()}) > 1:
        return {name: tensor.cpu() for name, tensor in state.items()}
    return dict(state)
