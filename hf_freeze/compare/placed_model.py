"""A model that is loaded for inference: on the device if it fits, and else streamed through it."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..config.options import FreezeOptions
from ..config.settings import RunSettings
from ..findings import FreezeError
from ..models.meta import without_upstream_logs
from ..models.quantizers import UNPACKING_CONFIGS, is_unpacked_for_training, method_of, own_quantization
from ..models.tree import vocabulary_size
from ..planning.hardware import is_old_gpu
from ..storage.choose_storage import LoadedWeights, plan_storage
from ..storage.held_weights import HeldWeights
from ..storage.lazy_loading import lazy_weights
from ..storage.link import link_to
from ..text import cause
from .saved_model import Weights

# Shares of the device's free memory.
_FOR_WEIGHTS = 0.75
_FOR_ACTIVATIONS = 0.1
_MOST_TOKENS = 16_384  # in a batch; about as many as hide a streamed layer's copy


def choose_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def choose_dtype(device: torch.device, *weights: Weights) -> torch.dtype:
    """Return one dtype for a model and its base, so that rounding is no part of their difference."""
    dtypes = {each.dtype for each in weights}
    is_slow_in_bf16 = is_old_gpu(device) and torch.bfloat16 in dtypes
    return torch.float32 if device.type == "cpu" or len(dtypes) > 1 or is_slow_in_bf16 else dtypes.pop()


@dataclass
class PlacedModel:
    module: Any
    device: torch.device
    tokens_per_batch: int  # with padding; a batch has at least one sample
    is_streamed: bool


@contextmanager
def placed(weights: Weights, dtype: torch.dtype, device: torch.device) -> Iterator[PlacedModel]:
    """Load a model for the length of a block, and free it afterwards."""
    room = link_to(device).room(None)
    model = _place(weights, dtype, device, room)
    try:
        with torch.no_grad():
            yield model
    finally:
        HeldWeights.of(model.module).streamer.cancel_loans()
        del model.module
        gc.collect()
        if device.type == "cuda":
            torch.cuda.empty_cache()


def _place(weights: Weights, dtype: torch.dtype, device: torch.device, room: int) -> PlacedModel:
    try:
        with without_upstream_logs():
            module = _load(weights, dtype)
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        raise FreezeError(f"Cannot load {weights.adapter or weights.folder} ({cause(error)}).") from error
    module.eval().requires_grad_(False)
    is_streamed = sum(weight.nbytes for weight in module.parameters()) > _FOR_WEIGHTS * room
    if is_streamed:
        _stream(module, device)
    module.to(device)

    config = module.config.get_text_config()
    width = config.hidden_size
    bytes_per_token = dtype.itemsize * (8 * width + 4 * (getattr(config, "intermediate_size", None) or 4 * width))
    tokens = min(_MOST_TOKENS, int(_FOR_ACTIVATIONS * room / bytes_per_token))
    # A CPU gains nothing from a batch, unless that shares the layers' copies.
    return PlacedModel(module, device, tokens if is_streamed or device.type != "cpu" else 1, is_streamed)


def _load(weights: Weights, dtype: torch.dtype) -> nn.Module:
    """Load it on the host, with whatever can stay in its file left there. An adapter is not merged."""
    import transformers

    blueprint = weights.blueprint
    config, options = blueprint.config(), {}
    quantization = own_quantization(config)
    if quantization and is_unpacked_for_training(quantization):
        options["quantization_config"] = getattr(transformers, UNPACKING_CONFIGS[method_of(quantization)])(
            dequantize=True
        )
    elif weights.in_4_bits:
        options["quantization_config"] = _as_in_training(weights, dtype)
    with lazy_weights():
        module = type(blueprint.build()).from_pretrained(weights.folder, config=config, dtype=dtype, **options)
    if weights.adapter is None:
        return module

    from peft import PeftModel

    if weights.vocabulary_size not in (None, vocabulary_size(module)):
        module.resize_token_embeddings(weights.vocabulary_size, mean_resizing=False)
    return PeftModel.from_pretrained(module, str(weights.adapter), torch_device="cpu")


def _as_in_training(weights: Weights, dtype: torch.dtype) -> Any:
    """Return the quantizer's config that packs the weights which a QLoRA run had in 4 bits, and no others."""
    from transformers import BitsAndBytesConfig

    form = next(iter(weights.in_4_bits.values()))
    linear = [path for path, module in weights.blueprint.build().named_modules() if isinstance(module, nn.Linear)]
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=form.quant_type,
        bnb_4bit_use_double_quant=form.is_nested,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=[path for path in linear if f"{path}.weight" not in weights.in_4_bits],
    )


def _stream(module: nn.Module, device: torch.device) -> None:
    options = FreezeOptions(0, stream_weights=True)
    plan = plan_storage(LoadedWeights.in_memory(module, device), None, options, RunSettings())
    HeldWeights.of(module).apply(module, plan, device=device)
