"""save_pretrained with the weights written by our ShardWriter, one at a time. Streamed and slim saves both use it.

transformers still chooses the weights, and writes the other files. It is told to put all of them into one file, as
they are in memory, and its call that would write that file is caught.
"""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, modeling_utils

from ..checkpoints.files.key_map import KeyMap, State
from ..checkpoints.files.shard_writer import Piece, ShardWriter
from ..checkpoints.files.tensor_reader import file_dtype
from ..models.lazy_weight import is_lazy, value_of
from ..models.patching import active_patches, around, replaced
from ..versions import is_transformers_4
from .process_memory import evicting_pages_after

WriteShards = Callable[[ShardWriter, list[Piece]], None]
_ONE_FILE = 2**62
_ELEMENTS_AT_A_TIME = 2**21
_LAYER = re.compile(r".*?\.\d+\.")  # a name up to its first number


def arguments_of_save(model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Return the folder of a call of save_pretrained, and its other arguments by name."""
    # By the base class's signature, since an override may take just *args and **kwargs.
    given = inspect.signature(PreTrainedModel.save_pretrained).bind(model, *args, **kwargs).arguments
    options = {name: value for name, value in given.items() if name not in ("self", "save_directory", "kwargs")}
    return given["save_directory"], options | given.get("kwargs", {})


def save_through_writer(
    write: WriteShards, model: PreTrainedModel, save: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call `save`, the model's save_pretrained, and have `write` make the files of weights."""
    folder, options = arguments_of_save(model, args, kwargs)
    is_pickle = is_transformers_4() and not options.get("safe_serialization", True)
    # A slim save of a streamed model comes here twice.
    is_caught_already = any(getattr(patch.code, "func", None) is _write_instead for patch in active_patches())
    if is_pickle or is_caught_already:
        return save(folder, **options)

    state = model.state_dict() if options.get("state_dict") is None else options["state_dict"]
    lazy = {name: tensor for name, tensor in state.items() if is_lazy(tensor)}
    if lazy:  # transformers would read them all before writing
        options["state_dict"] = state | {name: _on_meta(tensor) for name, tensor in lazy.items()}
    converts = options.get("save_original_format", True) and not is_transformers_4()
    if converts:
        options["save_original_format"] = False
    pieces_of = _Pieces(KeyMap(model).to_disk if converts else dict, lazy).of
    with ExitStack() as undo:
        undo.enter_context(around(modeling_utils, "safe_save_file", partial(_write_instead, write, pieces_of)))
        if not any(tensor.is_meta for tensor in state.values()):
            # With "cpu" in a device map, it would take the meta tensors of ours for offloaded weights.
            undo.enter_context(replaced(model, "hf_device_map", {}))
        return save(folder, **options | {"max_shard_size": _ONE_FILE})


def _write_instead(
    write: WriteShards,
    pieces_of: Callable[[State], list[Piece]],
    _save_file: object,
    state: State,
    path: str,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Wraps safetensors' save_file, and never calls it."""
    write(ShardWriter(Path(path).parent, metadata), pieces_of(state))


class _Pieces:
    """Converts each layer to its form on disk only when it is written.

    transformers 5 splits fused experts, and joins other weights, for the whole model before it writes any of it, which
    takes a second model's memory. No conversion joins the weights of two layers, so a layer can be converted alone.
    """

    def __init__(self, convert: Callable[[State], State], lazy: State) -> None:
        self._convert, self._lazy = convert, lazy
        self._last_converted: State = {}

    def of(self, state: State) -> list[Piece]:
        """Return a piece for each key on disk."""
        layers: dict[str, State] = defaultdict(dict)
        for name, tensor in state.items():
            layer = _LAYER.match(name)
            layers[layer[0] if layer else ""][name] = self._lazy.get(name, tensor)
        return [piece for layer in layers.values() for piece in self._of_layer(layer)]

    def _of_layer(self, layer: State) -> Iterator[Piece]:
        on_meta = {name: _on_meta(tensor) for name, tensor in layer.items()}
        only_renamed = {id(on_meta[name]): tensor for name, tensor in layer.items()}
        for key, outline in self._convert(dict(on_meta)).items():
            if id(outline) in only_renamed:
                source = partial(_read, only_renamed[id(outline)])
            else:
                source = partial(self._read_converted, layer, key)
            yield Piece(key, file_dtype(outline.dtype), tuple(outline.shape), source)

    def _read_converted(self, layer: State, key: str) -> Iterator[torch.Tensor]:
        """Yield the tensor for one key. Its layer is converted, and kept for the later keys."""
        if key not in self._last_converted:
            self._last_converted = {}  # first, to make room
            values = {name: value_of(tensor) for name, tensor in layer.items()}
            if len({tensor.device for tensor in values.values()}) > 1:  # a conversion may join them
                values = {name: tensor.cpu() for name, tensor in values.items()}
            self._last_converted = self._convert(values)
        yield from _read(self._last_converted[key])


def _read(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield a tensor's elements, in copies of a few MiB, so that the pages of a mapped one can go at once."""
    value = value_of(tensor).contiguous()
    with evicting_pages_after(value):
        for block in value.view(-1).split(_ELEMENTS_AT_A_TIME):
            yield block.to("cpu", copy=True)


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
