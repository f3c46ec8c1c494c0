"""A saved model, whose weights can be read one at a time: by their keys on disk, or by their names in the model."""

from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

from ..checkpoints.expected_weights import ExpectedWeights, KeyGroup, heads_that_files_untie
from ..checkpoints.layout import read_weight_file, survey
from ..checkpoints.stored import StoredTensor
from ..findings import FreezeError
from ..models.lazy_weight import is_lazy, value_of
from ..models.meta import build_on_meta, load_config, without_upstream_logs
from ..models.quantizers import UNPACKING_CONFIGS, is_unpacked_for_training, method_of, own_quantization
from ..storage.lazy_loading import lazy_weights
from ..storage.sources import evicting_pages_after, find_sources
from ..versions import is_transformers_4
from .tensor_files import FILE_DTYPES, FLOATS, main_dtype, read_tensor

State = dict[str, torch.Tensor]


class Slot(NamedTuple):
    """One key of a saved model."""

    dtype: str
    shape: tuple[int, ...]
    stored: StoredTensor | None  # None if the files hold it packed


def stored_tensors(folder: Path, adapter: bool = False) -> dict[str, StoredTensor]:
    """Return by key the tensors that from_pretrained would load from a folder."""
    layout = survey(folder, adapter, is_foreign=lambda _: True)
    files = [layout.attempt(path, partial(read_weight_file, path)) for path in layout.weights]
    if not files or None in files:
        problems = [finding.message for finding in layout.findings] + layout.unchecked
        raise FreezeError(f"Cannot read the weights in {folder}. {problems[0] if problems else ''}")
    return {tensor.name: tensor for contents in files if contents for tensor in contents.tensors}


class ModelFiles:
    """A folder with a config and weights. With `unpack`, FP8 and MXFP4 weights appear as the 16-bit ones they give.

    With `auto_class`, the model is the part that this class of transformers loads, and the rest is in `other_keys`.
    """

    def __init__(
        self, folder: Path, trust_remote_code: bool, unpack: bool = False, auto_class: str | None = None
    ) -> None:
        self.folder, self._trust_remote_code, self.auto_class = folder, trust_remote_code, auto_class
        self.config = load_config(folder, trust_remote_code)
        quantization = own_quantization(self.config)
        self.quantizer = method_of(quantization) if quantization else None
        self.is_unpacked = unpack and is_unpacked_for_training(quantization) and not is_transformers_4()
        stored = stored_tensors(folder)
        self._stored_keys = set(stored)
        self.skeleton = self.new_skeleton()
        self._expected = ExpectedWeights(self.skeleton)
        self._expected.add_saved_buffers(self.skeleton)

        self.slots = {key: Slot(tensor.dtype, tensor.shape, tensor) for key, tensor in stored.items()}
        if self.is_unpacked:
            self.slots = self._unpacked_slots()
        self.groups = self._expected.groups(self.slots)
        self.group_of = {name: group for group in self.groups for name in group.names}
        # A tied weight is saved under only one of its names.
        by_first_name = {self.first_name(name): group for name, group in self.group_of.items()}
        for name in self._expected.shapes:
            if name not in self.group_of and self.first_name(name) in by_first_name:
                self.group_of[name] = by_first_name[self.first_name(name)]

    @property
    def is_packed(self) -> bool:
        """Whether it has quantized weights that cannot be read as plain ones."""
        return self.quantizer is not None and not self.is_unpacked

    def new_skeleton(self, dtype: torch.dtype = torch.float32) -> nn.Module:
        """Build its model on the meta device."""
        config = load_config(self.folder, self._trust_remote_code)
        skeleton = build_on_meta(config, self._trust_remote_code, dtype, self.auto_class)
        if heads_that_files_untie(skeleton) & self._stored_keys:
            head: Any = skeleton.lm_head
            head.weight = nn.Parameter(torch.empty_like(head.weight))
        return skeleton

    def loaded_by(self, auto_class: str) -> "ModelFiles":
        """Return the same files, as another class of transformers reads them."""
        if self.is_unpacked:
            raise FreezeError(f"{self.folder} is quantized, so it can be read only as the class that it names.")
        return ModelFiles(self.folder, self._trust_remote_code, auto_class=auto_class)

    @cached_property
    def names(self) -> list[str]:
        """The names of the weights and buffers that a whole save holds, a tied weight's first one only."""
        return [name for name in self._expected.shapes if self.first_name(name) == name]

    def first_name(self, name: str) -> str:
        """Return the first name of a tied weight, and any other name unchanged."""
        return self._expected.first_name.get(name, name)

    @property
    def other_keys(self) -> list[str]:
        """The keys that transformers does not load, such as those of a multi-token prediction head."""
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

    def read(self, name: str) -> torch.Tensor:
        """Return a weight as the model has it, in memory of its own."""
        stored = self.stored_as_it_is(name)
        if stored:
            return read_tensor(stored)
        weight = self._lazily_loaded[name]
        if is_lazy(weight):
            return value_of(weight)
        with evicting_pages_after(weight):
            return weight.clone()

    def as_on_disk(self, group: KeyGroup, state: Mapping[str, torch.Tensor]) -> State:
        """Turn the weights of one group, by name, into its tensors by key."""
        if not group.reshaped:
            return dict.fromkeys(group.keys, state[group.names[0]])
        on_disk = self._in_saved_form(dict(state))
        if on_disk.keys() != set(group.keys):
            raise FreezeError(f"Cannot lay {group.names[0]} out as {self.folder} has it, in {group.keys[0]}.")
        return on_disk

    def _in_saved_form(self, state: State) -> State:
        from transformers.core_model_loading import revert_weight_conversion

        converted: State = revert_weight_conversion(self.skeleton, state)
        return converted

    def _unpacked_slots(self) -> dict[str, Slot]:
        """The keys that transformers would save the unpacked model under."""
        state = self._lazily_loaded
        on_meta = {name: torch.empty(state[name].shape, dtype=state[name].dtype, device="meta") for name in self.names}
        slots = {}
        for key, outline in self._in_saved_form(on_meta).items():
            slots[key] = Slot(FILE_DTYPES[outline.dtype], tuple(outline.shape), None)
        return slots

    @cached_property
    def _lazily_loaded(self) -> State:
        """The model's state, as transformers converts it. Its weights stay in their files."""
        options: dict[str, Any] = {"dtype": torch.bfloat16}
        if self.is_unpacked:
            options["quantization_config"] = getattr(transformers, UNPACKING_CONFIGS[str(self.quantizer)])(
                dequantize=True
            )
        else:
            dtypes = {self.slots[group.keys[0]].dtype for group in self.groups if group.reshaped}
            options["dtype"] = FLOATS[dtypes.pop()] if len(dtypes) == 1 else torch.float32
        config = load_config(self.folder, self._trust_remote_code)
        if type(config) is not type(self.skeleton.config):
            config = config.get_text_config()
        with lazy_weights(), without_upstream_logs():
            model = type(self.skeleton).from_pretrained(self.folder, config=config, **options)
        state: State = model.state_dict()
        find_sources(state.values())
        return state
