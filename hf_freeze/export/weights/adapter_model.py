"""A LoRA adapter on a model with no weights: which of the base's weights it changes, and to what."""

from collections.abc import Mapping
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from torch import nn

from ...checkpoints.files.folder_survey import loaded_first, saved_tensors
from ...checkpoints.files.key_map import State
from ...checkpoints.files.stored_tensors import StoredTensor
from ...checkpoints.files.tensor_reader import file_dtype, mapped_tensors, torch_dtype
from ...checkpoints.records.base_samples import evenly_picked
from ...checkpoints.records.four_bit_form import FourBitForm
from ...findings import FreezeError
from ...models.adapters import (
    is_adapter_weight,
    is_spare_copy,
    key_in_memory,
    merging_layers,
    name_after_merge,
    with_adapters,
)
from ...models.meta import on_meta, without_upstream_logs
from ...models.patching import replaced
from ...models.tree import token_embedding
from ...text import cause, some
from ..config.blueprint import Blueprint
from ..export_request import GIVE_BASE
from .four_bit_values import through_4_bits
from .merging import attributes_changed_by, merged
from .model_files import ModelFiles
from .trained_weights import TrainedWeights
from .updates import Update
from .values import InFile, InMemory, Resized, Values

if TYPE_CHECKING:
    from peft import LoraConfig

_FIX_A_MISFIT = f"{GIVE_BASE} Some models also need the major version of transformers that trained them."
_SAVE_THEM = "Train with them in modules_to_save."


class AdapterModel(TrainedWeights):
    """An adapter on its base. Each name of a tied weight is its own here, since an adapter may change only one.

    `base` is as the class of `blueprint`, the model that trained, reads it. `in_4_bits` has the weights to take as
    a QLoRA run saw them.
    """

    def __init__(
        self, folder: Path, config: "LoraConfig", base: ModelFiles, blueprint: Blueprint, in_4_bits: Mapping[str, str]
    ) -> None:
        self.base = base
        self._in_4_bits = {name: FourBitForm.parse(form) for name, form in in_4_bits.items()}
        stored = saved_tensors(folder, adapter=True)
        skeleton = base.new_skeleton(blueprint, torch_dtype(base.main_dtype))
        try:
            with on_meta():
                _resize_as_saved(skeleton, stored, config)
                super().__init__(skeleton)
                self._optional = set(getattr(skeleton, "_keys_to_ignore_on_save", None) or ())
                self._buffers = {name for name, _ in skeleton.named_buffers(remove_duplicate=False)}
                self._model = with_adapters(skeleton, {"default": deepcopy(config)}, wrapped=True)
            self._saved = self._saved_weights(folder, stored)
        except FreezeError:
            raise
        except Exception as error:
            raise FreezeError(f"The adapter does not fit {base.folder} ({cause(error)}). {GIVE_BASE}") from error

        self._replacements: dict[str, Values] = {}  # the weights that are saved whole
        for name, placeholder in self._model.state_dict(keep_vars=True).items():
            in_base = name_after_merge(name)
            if id(placeholder) in self._saved and in_base in self.shapes and ".original_module." not in name:
                self._replacements[in_base] = self._saved[id(placeholder)]
        self._layer_of = self._layers_by_weight()

    @property
    def changed(self) -> list[str]:
        """The names of the weights that the adapter changes or replaces."""
        return list(dict.fromkeys([*self._replacements, *self._layer_of]))

    @property
    def taken_from_base(self) -> list[str]:
        """The names of the weights whose values before any merge are just the base's."""
        return [name for name in self.shapes if name not in self._replacements and not self._is_resized(name)]

    def has(self, name: str) -> bool:
        is_changed = name in self._replacements or name in self._layer_of
        return is_changed or name in self._in_4_bits or self._is_resized(name)

    def update(self, name: str, dtype: str) -> Update:
        path, _, attribute = name.rpartition(".")
        unadapted = cache(self._without_adapter)
        before = unadapted(name) if name in self.base.group_of else None

        def start_of(attribute: str) -> Values:
            sibling = f"{path}.{attribute}".lstrip(".")
            return self._replacements.get(sibling) or unadapted(sibling)

        layer = self._layer_of.get(name)
        if layer is None:
            return Update(start_of(attribute), before)
        return Update(merged(layer, self._weights_of(layer), attribute, start_of, dtype), before)

    def dtype_of(self, name: str) -> str | None:
        return self._replacements[name].dtype if name in self._replacements else None

    def some_merges(self, most: int) -> list[str]:
        """Name a few of the weights that take arithmetic, from all through the model."""
        return evenly_picked(list(self._layer_of), most)

    def _without_adapter(self, name: str) -> Values:
        """A weight of the base, as the run had it."""
        values = self.base.values(name)
        if name in self._in_4_bits:
            return through_4_bits(values, self._in_4_bits[name])
        return Resized(values, self.shapes[name]) if self._is_resized(name) else values

    def _is_resized(self, name: str) -> bool:
        return name in self.base.group_of and self.base.shapes[name] != self.shapes[name]

    def _weights_of(self, layer: nn.Module) -> State:
        """Read an adapter layer's own weights, by their names in it."""
        of_base = set(layer.get_base_layer().parameters())
        own = {name: weight for name, weight in layer.named_parameters() if weight not in of_base}
        saved = {name: weight for name, weight in own.items() if id(weight) in self._saved}
        return {name: self._saved[id(weight)].whole(file_dtype(weight.dtype)) for name, weight in saved.items()}

    def _saved_weights(self, folder: Path, stored: dict[str, StoredTensor]) -> dict[int, Values]:
        """Have peft sort the file's tensors into the model, and return them by the id of their placeholder there."""
        from peft import set_peft_model_state_dict

        path = loaded_first(folder, adapter=True)
        assert path is not None
        mapped = mapped_tensors(path)  # and never read, unless peft has to convert one
        in_file: dict[int, Values] = {id(tensor): InFile(stored[key]) for key, tensor in mapped.items()}
        # peft renames the keys and then loads them. Only its renaming is wanted, so the load is caught.
        renamed: State = {}
        with (
            without_upstream_logs(),
            replaced(self._model, "load_state_dict", lambda state, **_: renamed.update(state)),
        ):
            state = {key_in_memory(self.base.skeleton, key): tensor for key, tensor in mapped.items()}
            set_peft_model_state_dict(self._model, state)

        placeholders = self._model.state_dict(keep_vars=True)
        by_name = {name: value for name, value in renamed.items() if name in placeholders or not is_spare_copy(name)}
        misfits = [
            name for name in by_name if name not in placeholders or placeholders[name].shape != by_name[name].shape
        ]
        if misfits:
            names = some(dict.fromkeys(map(name_after_merge, misfits)))
            raise FreezeError(f"{self.base.folder} has no place for the adapter's {names}. {_FIX_A_MISFIT}")
        saved = {id(placeholders[name]): in_file.get(id(value)) or InMemory(value) for name, value in by_name.items()}
        weights = self._model.named_parameters()
        missing = [name for name, weight in weights if is_adapter_weight(name) and id(weight) not in saved]
        missing = [name for name in missing if "trainable_tokens_original" not in name]
        if missing:
            raise FreezeError(f"On {self.base.folder} the adapter lacks {some(missing)}. {_FIX_A_MISFIT}")
        return saved

    def _layers_by_weight(self) -> dict[str, nn.Module]:
        """Return the adapter layer that merges into each weight."""
        layers = set(merging_layers(self._model))
        by_weight = {}
        for path, layer in self._model.named_modules():
            if layer not in layers:
                continue
            if isinstance(layer.get_base_layer(), nn.MultiheadAttention):
                raise FreezeError(f"LoRA on the nn.MultiheadAttention {name_after_merge(path)} cannot be exported.")
            for attribute in attributes_changed_by(layer):
                by_weight[name_after_merge(f"{path}.{attribute}")] = layer
        absent = [name for name in by_weight if name not in self.base.group_of and name not in self._replacements]
        if absent:
            raise FreezeError(f"{self.base.folder} lacks {some(absent)}, which the adapter changes. {GIVE_BASE}")
        return by_weight

    def refuse_lost_weights(self, is_config_the_runs: bool) -> None:
        """Raise if the model trained with values that are neither in the base nor in the adapter."""
        unsaved = [name for name in self.shapes if name not in self._replacements and name not in self._buffers]
        with_lost_rows = [name for name in unsaved if self._is_resized(name) and not self._has_all_its_rows(name)]
        if with_lost_rows:
            raise FreezeError(
                f"The model had a larger {some(with_lost_rows)} than its base, and the adapter does not hold that, so "
                f"the added rows are lost. {_SAVE_THEM}"
            )
        new = [name for name in unsaved if name not in self._optional and not self._is_in_base(name)]
        if new and is_config_the_runs:
            raise FreezeError(f"{some(new)} began at random, and the adapter does not hold those values. {_SAVE_THEM}")

    def _is_in_base(self, name: str) -> bool:
        """Whether loading the base fills a weight. It does not fill a head that only the run's config unties."""
        is_untied_by_run = self.base.first_name(name) != name and self.first_name[name] == name
        return name in self.base.group_of and not is_untied_by_run

    def _has_all_its_rows(self, name: str) -> bool:
        """Whether a resized weight has only lost rows, or has gained only those of trainable tokens."""
        before, after = self.base.shapes[name], self.shapes[name]
        tokens = getattr(self._layer_of.get(name), "token_indices", {}).get("default", ())
        return before[1:] == after[1:] and set(range(before[0], after[0])) <= set(tokens)


def _resize_as_saved(skeleton: nn.Module, stored: dict[str, StoredTensor], config: "LoraConfig") -> None:
    """Give the model as many tokens as the adapter has: in its copy of the embeddings, or among its trainable ones."""
    embedding = token_embedding(skeleton)
    if not isinstance(embedding, nn.Embedding):
        return
    ends = (embedding, skeleton.get_output_embeddings())
    names = [f"{path}.weight" for path, module in skeleton.named_modules() if module in ends]
    rows = next((tensor.shape[0] for key, tensor in stored.items() if name_after_merge(key) in names), None)
    if rows is None:
        tokens = config.trainable_token_indices or []
        tokens = [token for listed in tokens.values() for token in listed] if isinstance(tokens, dict) else tokens
        rows = max([len(embedding.weight), *(token + 1 for token in tokens)])
    if rows != len(embedding.weight):
        skeleton.resize_token_embeddings(rows, mean_resizing=False)
