"""A loaded model's twin: a copy of its structure on the meta device, with no data."""

import copy
from collections.abc import Collection
from dataclasses import replace

import torch
from torch import nn

from ..config.model_loading import Loading
from ..config.options import FreezeOptions
from ..engines.tensors import full_shape
from ..models.meta import attention_of
from ..models.model_description import ModelDescription
from ..models.torch_internals import hook_tables
from ..models.tree import parameters_by_name, pretrained_models
from ..storage.choose_storage import LoadedWeights
from ..storage.held_weights import HeldWeights
from .memory.activation_peak import Trace
from .memory.memory_estimate import Estimator
from .memory.quantized_bytes import packed_size, quantization_config


def estimator_for(
    model: nn.Module, were_trainable: Collection[str], options: FreezeOptions, seq_len: int, trace: Trace
) -> Estimator:
    """Return an estimator for a twin of the model, in which the weights named in `were_trainable` train again."""
    config = next((inner.config for inner in pretrained_models(model).values()), None)
    quantization = quantization_config(config) if config else None
    if quantization:
        twin, packed_names = _twin_from_config(model, were_trainable)
        loaded = LoadedWeights(twin, lambda *_: False)  # no weight counts as exact in 16 bits
        item_size = packed_size(quantization)
        if item_size:
            loaded.packed = dict.fromkeys(packed_names, item_size)
    else:
        twin = _twin_by_copying(model, were_trainable)
        loaded = LoadedWeights.sampled(model, twin)
    estimator = Estimator(twin, loaded, options, seq_len, trace)
    estimator.loading = Loading(attention=attention_of(config))
    estimator.quantization = quantization
    return estimator


def _twin_from_config(model: nn.Module, were_trainable: Collection[str]) -> tuple[nn.Module, list[str]]:
    """Return an unquantized twin of a quantized model, and the names of the weights that are packed in the model."""
    # A quantizer's modules hide their shapes, so those come from the config.
    twin = replace(ModelDescription.of(model), shapes=None).build()
    held = HeldWeights.of(model)
    live_weights = parameters_by_name(model)
    packed = []
    for name, weight in parameters_by_name(twin).items():
        live = live_weights.get(name)
        if live is None or _is_packed(live, weight.shape):
            packed.append(name)
            weight.requires_grad_(False)
        else:
            weight.data = weight.data.to(held.recast.loaded_dtype(live))
            weight.requires_grad_(live.requires_grad or name in were_trainable)
    return twin, packed


def _is_packed(weight: nn.Parameter, unpacked_shape: torch.Size) -> bool:
    """Whether a live weight is quantized: it has another shape than the config gives, or is no float of 16+ bits."""
    return full_shape(weight) != unpacked_shape or weight.element_size() < 2 or not weight.is_floating_point()


def _twin_by_copying(model: nn.Module, were_trainable: Collection[str]) -> nn.Module:
    """Return a deep copy of the model with meta tensors, and without its hooks and patches."""
    held = HeldWeights.of(model)
    # deepcopy's memo: an object whose id is in it is not copied, and the value is used in its place.
    memo: dict[int, object] = {}
    for buffer in model.buffers():
        memo[id(buffer)] = torch.empty(buffer.shape, dtype=buffer.dtype, device="meta")
    for name, weight in parameters_by_name(model).items():
        empty = torch.empty(full_shape(weight), dtype=held.recast.loaded_dtype(weight), device="meta")
        memo[id(weight)] = nn.Parameter(empty, requires_grad=weight.requires_grad or name in were_trainable)
    # Hooks, and what was set on an instance to be called, may hold anything at all.
    for module in model.modules():
        for table in hook_tables(module):
            memo[id(table)] = type(table)()
        for value in vars(module).values():
            if _is_function(value):
                memo[id(value)] = None
    memo[id(held)] = HeldWeights()
    return copy.deepcopy(model, memo)


def _is_function(value: object) -> bool:
    return callable(value) and not isinstance(value, nn.Module)
