"""A loaded model's twin on the meta device."""

import copy
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..config.options import FreezeOptions
from ..engines.tensors import full_shape
from ..models.meta import attention_of
from ..models.recipe import ModelRecipe
from ..models.torch_internals import hook_tables
from ..models.tree import parameters_by_name, pretrained_models
from ..storage.held_weights import HeldWeights
from ..storage.storage_plan import LoadedWeights
from . import quantization
from .activations import Trace
from .estimate import Estimator


def estimator_for(
    model: nn.Module, were_trainable: Collection[str], options: FreezeOptions, seq_len: int, trace: Trace
) -> Estimator:
    config = next((inner.config for inner in pretrained_models(model).values()), None)
    described = config and quantization.described(config)
    twin, packed = _unpacked_twin(model, were_trainable) if described else (_copied_twin(model, were_trainable), [])
    loaded = LoadedWeights(twin, lambda *_: False) if described else LoadedWeights.sampled(model, twin)
    estimator = Estimator(twin, loaded, options, seq_len, trace)
    estimator.attention, estimator.quantization = attention_of(config), described
    if described and (size := quantization.packed_size(described)):
        estimator.packed = dict.fromkeys(packed, size)
    return estimator


def _unpacked_twin(model: nn.Module, were_trainable: Collection[str]) -> tuple[nn.Module, list[str]]:
    """A quantizer's modules hide their shapes, so this is built from the config. Also gives the packed weights."""
    twin, held = replace(ModelRecipe.of(model), shapes=None).build(), HeldWeights.of(model)
    live, packed = parameters_by_name(model), []
    for name, weight in parameters_by_name(twin).items():
        own = live.get(name)
        if own is None or full_shape(own) != weight.shape or own.element_size() < 2 or not own.is_floating_point():
            packed.append(name)
            weight.requires_grad_(False)
        else:
            weight.data = weight.data.to(held.loaded_dtype(own))
            weight.requires_grad_(own.requires_grad or name in were_trainable)
    return twin, packed


def _copied_twin(model: nn.Module, were_trainable: Collection[str]) -> nn.Module:
    held = HeldWeights.of(model)
    stand_ins: dict[int, Any] = {}
    for buffer in model.buffers():
        stand_ins[id(buffer)] = torch.empty(buffer.shape, dtype=buffer.dtype, device="meta")
    for name, weight in parameters_by_name(model).items():
        empty = torch.empty(full_shape(weight), dtype=held.loaded_dtype(weight), device="meta")
        stand_ins[id(weight)] = nn.Parameter(empty, requires_grad=weight.requires_grad or name in were_trainable)
    # Hooks, and what was set on an instance to be called, may hold anything at all.
    for module in model.modules():
        stand_ins |= {id(table): type(table)() for table in hook_tables(module)}
        stand_ins |= {id(value): None for value in vars(module).values() if _is_function(value)}
    stand_ins[id(held)] = HeldWeights()
    return copy.deepcopy(model, stand_ins)


def _is_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, nn.Module)
