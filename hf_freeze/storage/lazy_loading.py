"""`lazy_weights()`: from_pretrained leaves in their files the weights that it would convert."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from transformers import modeling_utils

from ..findings import tolerating_failure
from ..models.lazy_weight import LazyWeight
from ..models.patching import active_patches, around, around_every
from ..versions import is_transformers_4
from .conversions import Conversion, Converted, Stored
from .weight_sources import Sources


@contextmanager
def lazy_weights() -> Iterator[None]:
    """Around `from_pretrained`: leave in their files the weights that loading would convert, until they are needed.

    Those are stacked experts, split or transposed matrices, casts, and FP8 or MXFP4 weights that are unpacked. With
    `stream_weights=True`, the frozen ones never enter CPU RAM in that form. On transformers 4 it does nothing.
    """
    is_nested = any(patch.code is _load_lazily for patch in active_patches())
    with ExitStack() as undo:
        if not (is_transformers_4() or is_nested):
            undo.enter_context(around(modeling_utils, "convert_and_load_state_dict_in_model", _load_lazily))
            undo.enter_context(around(modeling_utils, "get_hf_quantizer", _without_adding_a_device_map))
        yield


def _without_adding_a_device_map(
    get_quantizer: Callable[..., Any], config: Any, quantization: Any, device_map: Any, *args: Any, **kwargs: Any
) -> Any:
    """Wraps the choice of a quantizer. Given no device map, bitsandbytes' would put the whole model on the GPU."""
    quantizer, config, chosen_map = get_quantizer(config, quantization, device_map, *args, **kwargs)
    is_4bit = getattr(getattr(quantizer, "quantization_config", None), "load_in_4bit", False)
    return quantizer, config, None if is_4bit and device_map is None else chosen_map


def _load_lazily(load: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Wraps transformers' loading of a state dict into a model."""
    from transformers import core_model_loading

    lazy = None
    if all(weight.is_meta for weight in model.parameters()):  # it is new, and not one that is getting an adapter
        with tolerating_failure("Leaving the weights in their files"):
            lazy = _LazyLoad(model)
    if lazy is None:
        return load(model, *args, **kwargs)
    with ExitStack() as undo:
        undo.enter_context(around(core_model_loading, "spawn_materialize", lazy.postpone_reading))
        for kind in (core_model_loading.WeightConverter, core_model_loading.WeightRenaming):
            undo.enter_context(around_every(kind, "convert", lazy.convert))
        result = load(model, *args, **kwargs)
    lazy.sources.find(lazy.stored, are_private=True)
    return result


class _LazyLoad:
    """The loading of one model."""

    def __init__(self, model: nn.Module) -> None:
        self.stored: list[torch.Tensor] = []  # the checkpoint's tensors that lazy weights are made from
        self.sources = Sources()
        self._model = model
        # Some operations ask the model for a weight's dtype, and by then PEFT may have moved that weight.
        shared_with_skeleton = {id(weight): weight for weight in model.parameters()}  # loading replaces them
        self._skeleton = copy.deepcopy(model, shared_with_skeleton)

    def postpone_reading(
        self, spawn: Callable[..., Any], pool: object, tensor: Any, device: Any = None, dtype: Any = None, **kwargs: Any
    ) -> Any:
        """Wraps the start of reading one tensor. One that is bound for the host is only mapped, and not yet cast."""
        is_for_host = device is None or torch.device(device).type == "cpu"
        if not is_for_host or kwargs.get("sharding_op") is not None:
            return spawn(pool, tensor, device, dtype, **kwargs)
        return Stored(tensor[...], dtype)

    def convert(self, original: Callable[..., Any], transform: Any, name: str, **kwargs: Any) -> Any:
        """Wraps a conversion: return lazy weights if it would make new matrices, and else run it."""
        conversion = None
        if kwargs.get("model") is self._model and self._can_wait(transform, kwargs.get("hf_quantizer")):
            with tolerating_failure(f"Leaving {name} in its file"):
                conversion = Conversion(
                    transform, name, dict(transform.collected_tensors), self._skeleton, self.sources
                )
        if conversion is None or not conversion.makes_copies or not all(map(self._may_be_lazy, conversion.outlines)):
            return original(name, **kwargs)
        self.stored += conversion.stored
        outlines = conversion.outlines.items()
        return {name: LazyWeight.like(outline, Converted(conversion, name), True) for name, outline in outlines}

    def _can_wait(self, transform: Any, quantizer: Any) -> bool:
        """Whether the conversion only makes tensors, from inputs that have not been read."""
        inputs = [item for items in transform.collected_tensors.values() for item in items]
        if transform.quantization_operation is not None or not all(isinstance(item, Stored) for item in inputs):
            return False
        if not all(item.tensor.is_contiguous() and item.tensor.numel() for item in inputs):
            return False
        operations = getattr(transform, "operations", ())
        if not operations:
            return any(item.dtype not in (None, item.tensor.dtype) for item in inputs)
        # A quantizer's own operation sets its modules up too, unless it just unpacks.
        is_quantizers = any(hasattr(operation, "hf_quantizer") for operation in operations)
        return not is_quantizers or getattr(quantizer.quantization_config, "dequantize", False)

    def _may_be_lazy(self, name: str) -> bool:
        """Whether the model has a matrix of this name. An embedding's rows are looked up on the host, so it is none."""
        path, _, attribute = name.rpartition(".")
        owner = self._skeleton.get_submodule(path)
        weight = getattr(owner, attribute, None)
        if weight is None or type(weight) is not nn.Parameter or isinstance(owner, nn.Embedding):
            return False
        return weight.ndim > 1 and weight.is_floating_point()
