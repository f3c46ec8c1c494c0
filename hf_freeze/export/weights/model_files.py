"""A saved model, whose weights can be read one at a time: by their keys on disk, or by their names in the model."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

from ...checkpoints.files.folder_survey import saved_tensors
from ...checkpoints.files.key_map import KeyGroup, KeyMap, State
from ...checkpoints.files.stored_tensors import StoredTensor
from ...checkpoints.files.tensor_reader import FLOATS, file_dtype, torch_dtype
from ...checkpoints.verifying.expected_weights import heads_that_files_untie
from ...findings import FreezeError
from ...models.lazy_weight import is_lazy, value_of
from ...models.meta import without_upstream_logs
from ...models.quantizers import UNPACKING_CONFIGS, is_unpacked_for_training, method_of, own_quantization
from ...storage.lazy_loading import lazy_weights
from ...storage.process_memory import evicting_pages_after
from ...versions import is_transformers_4
from ..config.blueprint import Blueprint
from .four_bit_values import packed_weights
from .values import InFile, InMemory, Values


class Slot(NamedTuple):
    """One key of a saved model."""

    dtype: str
    shape: tuple[int, ...]
    stored: StoredTensor | None  # None if the files hold it packed


def main_dtype(outlines: Iterable[tuple[str, tuple[int, ...]]]) -> str:
    """Return the floating-point dtype that most elements have, among tensors of these dtypes and shapes."""
    elements: Counter[str] = Counter()
    for dtype, shape in outlines:
        if dtype in FLOATS:
            elements[dtype] += prod(shape)
    return max(elements, key=elements.__getitem__, default="BF16")


class ModelFiles:
    """A folder of weights, as the model of a blueprint loads them. What that does not load is in `other_keys`.

    With `unpack`, weights in FP8, MXFP4 or bitsandbytes' 4 bits appear as the plain ones that they give.
    """

    def __init__(self, folder: Path, blueprint: Blueprint, unpack: bool = False) -> None:
        self.folder, self.blueprint, self._unpack = folder, blueprint, unpack
        stored = saved_tensors(folder)
        self._stored_keys = set(stored)
        self.skeleton = self.new_skeleton(blueprint)
        self.config = self.skeleton.config
        self._keys = KeyMap(self.skeleton)
        self._keys.add_saved_buffers()
        self.shapes = self._keys.shapes

        quantization = own_quantization(self.config)
        self.quantizer = method_of(quantization) if quantization else None
        self._is_unpacked_by_loading = unpack and is_unpacked_for_training(quantization) and not is_transformers_4()
        self._in_4_bits = packed_weights(stored) if unpack else {}
        self.slots = self._slots_as_loaded() if self._is_unpacked_by_loading else self._slots_of(stored)
        self.groups = self._keys.groups(self.slots)
        self.group_of = {name: group for group in self.groups for name in group.names}
        # A tied weight is saved under only one of its names.
        by_first_name = {self.first_name(name): group for name, group in self.group_of.items()}
        for name in self.shapes:
            if name not in self.group_of and self.first_name(name) in by_first_name:
                self.group_of[name] = by_first_name[self.first_name(name)]

    @property
    def is_in_4_bits(self) -> bool:
        return bool(self._in_4_bits)

    @property
    def is_unpacked(self) -> bool:
        return self._is_unpacked_by_loading or self.is_in_4_bits

    @property
    def is_packed(self) -> bool:
        """Whether it has quantized weights that cannot be read as plain ones."""
        return self.quantizer is not None and not self.is_unpacked

    def new_skeleton(self, blueprint: Blueprint, dtype: torch.dtype = torch.float32) -> nn.Module:
        """Build a model on the meta device, tied as loading these files leaves it."""
        skeleton = blueprint.build(dtype)
        if heads_that_files_untie(skeleton) & self._stored_keys:
            head: Any = skeleton.lm_head
            head.weight = nn.Parameter(torch.empty_like(head.weight))
        return skeleton

    def read_as(self, blueprint: Blueprint) -> "ModelFiles":
        """Return the same files, as another class reads them."""
        return ModelFiles(self.folder, blueprint, self._unpack)

    @cached_property
    def names(self) -> list[str]:
        """The names of the weights and buffers that a whole save holds, a tied weight's first one only."""
        return [name for name in self.shapes if self.first_name(name) == name]

    def first_name(self, name: str) -> str:
        """Return the first name of a tied weight, and any other name unchanged."""
        return self._keys.first_name.get(name, name)

    @property
    def other_keys(self) -> list[str]:
        """The keys that the model does not load, such as those of a multi-token prediction head."""
        loaded = {key for group in self.groups for key in group.keys}
        return [key for key in self.slots if key not in loaded]

    @cached_property
    def main_dtype(self) -> str:
        """The floating-point dtype that most of its elements have."""
        return main_dtype((slot.dtype, slot.shape) for slot in self.slots.values())

    def dtype_of(self, name: str) -> str:
        """Return the dtype in which a weight is stored."""
        return self.slots[self.group_of[name].keys[0]].dtype

    def stored_as_it_is(self, name: str) -> StoredTensor | None:
        """Return where a weight lies in a file, or None if loading has to make it of something else."""
        group = self.group_of[name]
        return None if group.reshaped else self.slots[group.keys[0]].stored

    def values(self, name: str) -> Values:
        """Return a weight as the model has it. It is read now only if loading has to convert it."""
        group = self.group_of[name]
        if not group.reshaped and self.has_values_at(group.keys[0]):
            return self.values_at(group.keys[0])
        if self.is_in_4_bits:
            raise FreezeError(f"{name} is fused or split in 4 bits. Give the unquantized model with --base.")
        weight = self._lazily_loaded[name]
        if is_lazy(weight):
            return InMemory(value_of(weight))
        with evicting_pages_after(weight):
            return InMemory(weight.clone())

    def has_values_at(self, key: str) -> bool:
        """Whether the tensor of this key can be read by itself."""
        return self.slots[key].stored is not None or key in self._in_4_bits

    def values_at(self, key: str) -> Values:
        """Return the tensor of such a key."""
        stored = self.slots[key].stored
        return InFile(stored) if stored else self._in_4_bits[key].values()

    def as_on_disk(self, group: KeyGroup, state: Mapping[str, torch.Tensor]) -> State:
        """Turn the weights of a group that loading reshapes, by name, into its tensors by key."""
        on_disk = self._keys.to_disk(state)
        if on_disk.keys() != set(group.keys):
            raise FreezeError(f"Cannot lay {group.names[0]} out as {self.folder} has it, in {group.keys[0]}.")
        return on_disk

    def _slots_of(self, stored: dict[str, StoredTensor]) -> dict[str, Slot]:
        slots = {key: Slot(tensor.dtype, tensor.shape, tensor) for key, tensor in stored.items()}
        for key, packed in self._in_4_bits.items():
            slots[key] = Slot(file_dtype(getattr(torch, packed.form.dtype)), packed.shape, None)
            for part in packed.parts.values():
                del slots[part.name]
        return slots

    def _slots_as_loaded(self) -> dict[str, Slot]:
        """The keys that transformers would save the unpacked model under."""
        state = self._lazily_loaded
        on_meta = {name: torch.empty(state[name].shape, dtype=state[name].dtype, device="meta") for name in self.names}
        outlines = self._keys.to_disk(on_meta).items()
        return {key: Slot(file_dtype(outline.dtype), tuple(outline.shape), None) for key, outline in outlines}

    @cached_property
    def _lazily_loaded(self) -> State:
        """The model's state, as transformers converts it. Its weights stay in their files."""
        options: dict[str, Any] = {"dtype": torch.bfloat16}
        if self._is_unpacked_by_loading:
            unpacking_config = getattr(transformers, UNPACKING_CONFIGS[str(self.quantizer)])
            options["quantization_config"] = unpacking_config(dequantize=True)
        else:
            dtypes = {self.slots[group.keys[0]].dtype for group in self.groups if group.reshaped}
            options["dtype"] = torch_dtype(dtypes.pop()) if len(dtypes) == 1 else torch.float32
        with lazy_weights(), without_upstream_logs():
            model = type(self.skeleton).from_pretrained(self.folder, config=self.blueprint.config(), **options)
        state: State = model.state_dict()
        return state
