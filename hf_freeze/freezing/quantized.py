"""Let Trainer train a quantized model without adapters, provided that its quantized layers are all frozen."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from ..findings import FreezeError
from ..models.adapters import has_adapters
from ..models.lazy_weight import is_lazy
from ..models.narrowed_weight import is_plain_parameter
from ..models.patching import replaced
from ..models.tree import is_within, parameters_by_name, pretrained_models
from ..text import some, spans
from .selection import Selection
from .stack import Stack


def _trainer_would_refuse(model: object) -> bool:
    """Whether this is a quantized model with neither adapters nor quantization-aware training."""
    if not isinstance(model, nn.Module):
        return False
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is None or has_adapters(model):
        return False
    return not getattr(quantizer, "is_qat_trainable", False)


@contextmanager
def hiding_quantization(candidates: Iterable[object]) -> Iterator[None]:
    """Hide from Trainer.__init__ that any model among its arguments is quantized, so that it is not refused.

    `check_quantized_are_frozen` takes the place of Trainer's check.
    """
    with ExitStack() as undo:
        for candidate in candidates:
            if _trainer_would_refuse(candidate):
                undo.enter_context(replaced(candidate, "is_quantized", False))
        yield


def check_quantized_are_frozen(model: nn.Module, selection: Selection) -> None:
    """Raise FreezeError if a quantized layer is to train, or backward must cross one and its quantizer cannot."""
    if not _trainer_would_refuse(model):
        return
    stack = selection.stack
    requested = set(selection.requested)
    layers_asked_to_train = set()
    is_crossed = False
    for name, weight in parameters_by_name(model).items():
        if not _is_quantized_weight(weight):
            continue
        layer = _layer_holding(name, stack)
        # A quantized weight takes no gradient anyway, so only the request shows whether it was meant to train.
        if layer is not None and name not in requested:
            layers_asked_to_train.add(layer)
        # A weight outside the layers may come after them, so it counts as crossed.
        if layer is None or layer >= selection.first_crossed:
            is_crossed = True

    if layers_asked_to_train:
        paths = [stack.layers[index][0] for index in sorted(layers_asked_to_train)]
        raise FreezeError(
            f"Layers {spans(layers_asked_to_train)} are to train, and quantized weights cannot. Load them in full "
            f"precision, by naming {some(paths, 2)} and the head in llm_int8_skip_modules (or modules_to_not_convert). "
            "Or add LoRA."
        )
    if is_crossed and not model.hf_quantizer.is_trainable:
        raise FreezeError(
            "Backward would cross quantized layers, which this quantizer does not allow. Freeze only a prefix."
        )


def allow_saving(model: nn.Module) -> None:
    """Let a model that was loaded from a quantized checkpoint be saved again.

    transformers 5 undoes its conversions on saving, and raises at bitsandbytes', which has no reverse. None is needed:
    the modules give their weights and scales in the checkpoint's form.
    """
    for part in pretrained_models(model).values():
        conversions = getattr(part, "_weight_conversions", None)
        if conversions and getattr(part, "hf_quantizer", None):
            part._weight_conversions = list(filter(_is_reversible, conversions))


def _is_reversible(conversion: Any) -> bool:
    return not any(type(step).__name__.startswith("Bnb") for step in getattr(conversion, "operations", ()))


def _is_quantized_weight(weight: nn.Parameter) -> bool:
    """Whether the weight is anything but a plain floating-point parameter of 16 bits or more."""
    is_plain = is_plain_parameter(weight) or is_lazy(weight)
    return not is_plain or weight.element_size() < 2 or not weight.is_floating_point()


def _layer_holding(name: str, stack: Stack) -> int | None:
    """Return the index of the layer in the stack's main list that holds the weight, or None if none does."""
    for index, paths in enumerate(stack.layers):
        if is_within(name, paths[0]):
            return index
    return None
