"""A LoRA adapter on a model with no weights, into which one weight at a time is put for peft to merge."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import load_file
from torch import nn

from ..checkpoints.layout import loaded_first
from ..checkpoints.stored import StoredTensor
from ..findings import FreezeError
from ..models.adapters import (
    is_adapter_weight,
    is_spare_copy,
    merging_layers,
    name_after_merge,
    with_adapters,
)
from ..models.meta import on_meta, without_upstream_logs
from ..models.patching import replaced
from ..models.torch_internals import own_parameters
from ..text import cause, some
from .adapter_settings import lora_config
from .bases import GIVE_BASE
from .model_files import ModelFiles, State, stored_tensors
from .tensor_files import FLOATS, read_in_turn, read_tensor

if TYPE_CHECKING:
    from peft import LoraConfig

_TASKS_WITH_A_NEW_HEAD = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")
_FIX_A_MISFIT = f"{GIVE_BASE} Some models also need the major version of transformers that trained them."
_ELEMENTS_IN_A_BLOCK = 2**20
_LEAST_ROWS = 64  # a product of only a few has another kernel, and so other last bits


def fitted_adapter(folder: Path, settings: dict[str, Any], base: ModelFiles) -> "AdapterModel":
    """Put an adapter on its base, or on the part of it that another class loads, such as its language model."""
    config = lora_config(settings)
    try:
        return AdapterModel(folder, deepcopy(config), base)
    except FreezeError as misfit:
        for auto_class in ("AutoModelForCausalLM", "AutoModel"):
            with suppress(FreezeError):
                return AdapterModel(folder, deepcopy(config), base.loaded_by(auto_class))
        if settings.get("task_type") in _TASKS_WITH_A_NEW_HEAD:
            raise FreezeError(
                f"{misfit} If that is the model, it lacks this {settings['task_type']} head: load it as you did for "
                "training, save it with save_pretrained, and give that folder."
            ) from misfit
        raise


class AdapterModel:
    """An adapter on its base. Its weights go by the base model's names, and each name of a tied one is its own."""

    def __init__(self, folder: Path, config: "LoraConfig", base: ModelFiles) -> None:
        self.base = base
        stored = stored_tensors(folder, adapter=True)
        skeleton = base.new_skeleton(FLOATS[base.main_dtype])
        try:
            with on_meta():
                self.vocabulary_size = _resize_as_saved(skeleton, stored)
                self.shapes = {name: tuple(tensor.shape) for name, tensor in skeleton.state_dict().items()}
                self._model = with_adapters(skeleton, {"default": config}, wrapped=True)
            self._saved = self._saved_weights(folder, stored)
        except FreezeError:
            raise
        except Exception as error:
            raise FreezeError(f"The adapter does not fit {base.folder} ({cause(error)}). {GIVE_BASE}") from error

        self._replacements: dict[str, torch.Tensor] = {}  # the placeholders of weights that are saved whole
        for name, placeholder in self._model.state_dict(keep_vars=True).items():
            in_base = name_after_merge(name)
            if id(placeholder) in self._saved and in_base in self.shapes and ".original_module." not in name:
                self._replacements[in_base] = placeholder
        self._layer_of = self._layers_by_weight()
        self._refuse_lost_rows()

    @property
    def changed(self) -> set[str]:
        """The names of the weights that the adapter changes or replaces."""
        return {*self._replacements, *self._layer_of}

    @property
    def merged(self) -> list[str]:
        """The names of those that take arithmetic."""
        return list(self._layer_of)

    def _saved_weights(self, folder: Path, stored: dict[str, StoredTensor]) -> dict[int, StoredTensor | torch.Tensor]:
        """Have peft sort the file's tensors into the model, and return them by the id of their placeholder there."""
        from peft import set_peft_model_state_dict

        path = loaded_first(folder, adapter=True)
        assert path is not None
        # These are mapped from the file and never read, unless peft has to convert one.
        mapped = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        stored_by_id = {id(tensor): stored[key] for key, tensor in mapped.items()}
        # peft renames the keys and then loads them. Only its renaming is wanted, so the load is caught.
        renamed: State = {}
        with (
            without_upstream_logs(),
            replaced(self._model, "load_state_dict", lambda state, **_: renamed.update(state)),
        ):
            set_peft_model_state_dict(self._model, dict(mapped))

        placeholders = self._model.state_dict(keep_vars=True)
        by_name = {name: value for name, value in renamed.items() if name in placeholders or not is_spare_copy(name)}
        misfits = [
            name for name in by_name if name not in placeholders or placeholders[name].shape != by_name[name].shape
        ]
        if misfits:
            names = some(dict.fromkeys(map(name_after_merge, misfits)))
            raise FreezeError(f"{self.base.folder} has no place for the adapter's {names}. {_FIX_A_MISFIT}")
        saved = {id(placeholders[name]): stored_by_id.get(id(tensor), tensor) for name, tensor in by_name.items()}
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
            for attribute in _attributes_changed_by(layer):
                by_weight[name_after_merge(f"{path}.{attribute}")] = layer
        absent = [name for name in by_weight if name not in self.base.group_of]
        if absent:
            raise FreezeError(f"{self.base.folder} lacks {some(absent)}, which the adapter changes. {GIVE_BASE}")
        return by_weight

    def _refuse_lost_rows(self) -> None:
        """Raise if tokens were added, and peft saved only one of the embeddings and the head."""
        for name, shape in self.shapes.items():
            stored = self.base.stored_as_it_is(name) if name in self.base.group_of else None
            if self.vocabulary_size and stored and stored.shape != shape and name not in self._replacements:
                raise FreezeError(
                    f"The model had {self.vocabulary_size} tokens, but the adapter holds no {name} of that size, so "
                    "its added rows are lost. Train with the embeddings and the head in modules_to_save."
                )

    def read(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        """Return a weight as it is after peft's merge into a base that was loaded in `dtype`."""
        layer = self._layer_of.get(name)
        if layer is None:
            return self._before_merge(name, dtype)
        path, _, attribute = name.rpartition(".")
        base_layer = layer.get_base_layer()
        with ExitStack() as undo, torch.no_grad(), without_upstream_logs():
            for module in layer.modules():
                for own_name, placeholder in module.named_parameters(recurse=False):
                    if module is not base_layer and id(placeholder) in self._saved:
                        _put(module, own_name, self._read_saved(placeholder, placeholder.dtype), undo)
            for own_name in _attributes_changed_by(layer):
                _put(base_layer, own_name, self._before_merge(f"{path}.{own_name}", dtype), undo)
            undo.callback(layer.merged_adapters.clear)
            layer.merge()
            return getattr(base_layer, attribute).data

    def merges_by_rows(self, name: str) -> bool:
        """Whether each row of this weight's merge needs only that row of the base's file and of lora_B."""
        from peft.tuners.lora import Linear

        layer: Any = self._layer_of.get(name)
        if type(layer) is not Linear or name in self._replacements:
            return False
        stored = self.base.stored_as_it_is(name)
        if stored is None or not stored.in_order:
            return False
        return not (layer.lora_variant or layer.fan_in_fan_out or _attributes_changed_by(layer) != ["weight"])

    def read_by_rows(self, name: str, dtype: torch.dtype) -> Iterator[torch.Tensor]:
        """Yield what `read` returns, in blocks of rows. They stay in the processor's cache, which is far faster."""
        layer, stored = self._layer_of[name], self.base.stored_as_it_is(name)
        assert stored is not None
        lora_a, lora_b = layer.lora_A["default"], layer.lora_B["default"]
        matrix_a = self._read_saved(lora_a.weight, lora_a.weight.dtype)
        matrix_b = self._read_saved(lora_b.weight, lora_b.weight.dtype)
        rows, columns = stored.shape
        parts_of_b = matrix_b.tensor_split(max(1, min(rows // _LEAST_ROWS, stored.numel // _ELEMENTS_IN_A_BLOCK)))
        parts_of_weight = read_in_turn(stored, [len(part) * columns for part in parts_of_b])
        for rows_of_b, elements in zip(parts_of_b, parts_of_weight, strict=True):
            block = elements.view(-1, columns).to(dtype)
            with ExitStack() as undo, torch.no_grad():
                _put(lora_a, "weight", matrix_a, undo)
                _put(lora_b, "weight", rows_of_b, undo)
                _put(layer.get_base_layer(), "weight", block, undo)
                undo.callback(layer.merged_adapters.clear)
                layer.merge()
                merged = layer.get_base_layer().weight.data
            yield merged

    def _before_merge(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        if name in self._replacements:
            return self._read_saved(self._replacements[name], dtype)
        return self.base.read(name).to(dtype)

    def _read_saved(self, placeholder: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        saved = self._saved[id(placeholder)]
        return read_tensor(saved).to(dtype) if isinstance(saved, StoredTensor) else saved.to(dtype, copy=True)


def _attributes_changed_by(layer: nn.Module) -> list[str]:
    """Name the weights of its base layer that an adapter layer's merge writes to."""
    if hasattr(layer, "parameter_name"):
        return [layer.parameter_name]
    return ["weight", "bias"] if any(getattr(layer, "lora_bias", {}).values()) else ["weight"]


def _put(module: nn.Module, name: str, value: torch.Tensor, undo: ExitStack) -> None:
    """Give a module a real weight in place of its placeholder, until `undo` closes."""
    table = own_parameters(module)
    undo.callback(table.__setitem__, name, table[name])
    table[name] = nn.Parameter(value, requires_grad=False)


def _resize_as_saved(skeleton: nn.Module, stored: dict[str, StoredTensor]) -> int | None:
    """Give the model as many tokens as the adapter's copy of the embeddings has. Return that number, if new."""
    ends = (skeleton.get_input_embeddings(), skeleton.get_output_embeddings())
    names = [f"{path}.weight" for path, module in skeleton.named_modules() if module in ends]
    rows = next((tensor.shape[0] for key, tensor in stored.items() if name_after_merge(key) in names), None)
    if rows is None or rows == ends[0].weight.shape[0]:
        return None
    skeleton.resize_token_embeddings(rows, mean_resizing=False)
    return rows
