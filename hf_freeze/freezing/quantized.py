"""A quantized model without adapters, which trains if its quantized layers are all frozen."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from ..findings import FreezeError
from ..models.adapters import has_adapters
from ..models.patching import replaced
from ..models.tree import is_within, parameters_by_name
from ..text import some, spans
from .selection import Selection


def _trainer_would_refuse(model: Any) -> bool:
    quantizer = getattr(model, "hf_quantizer", None) if isinstance(model, nn.Module) else None
    return quantizer is not None and not has_adapters(model) and not getattr(quantizer, "is_qat_trainable", False)


@contextmanager
def passing_as_unquantized(candidates: Iterable[Any]) -> Iterator[None]:
    """Around Trainer.__init__. `check_quantized_are_frozen` takes the place of its check."""
    with ExitStack() as undo:
        for model in filter(_trainer_would_refuse, candidates):
            undo.enter_context(replaced(model, "is_quantized", False))
        yield


def check_quantized_are_frozen(model: Any, selection: Selection) -> None:
    if not _trainer_would_refuse(model):
        return
    stack, requested = selection.stack, set(selection.requested)
    weights = parameters_by_name(model).items()
    packed = [
        name for name, w in weights if type(w) is not nn.Parameter or w.element_size() < 2 or not w.is_floating_point()
    ]
    homes = {
        name: next((i for i, paths in enumerate(stack.layers) if is_within(name, paths[0])), None) for name in packed
    }
    if stuck := {index for name, index in homes.items() if index is not None and name not in requested}:
        names = [stack.layers[index][0] for index in sorted(stuck)]
        raise FreezeError(
            f"Layers {spans(stuck)} are to train, and quantized weights cannot. Load them in full precision, by naming "
            f"{some(names, 2)} and the head in llm_int8_skip_modules (or modules_to_not_convert). Or add LoRA."
        )
    is_crossed = any(index is None or index >= selection.first_crossed for index in homes.values())
    if is_crossed and not model.hf_quantizer.is_trainable:
        raise FreezeError(
            "Backward would cross quantized layers, which this quantizer does not allow. Freeze only a prefix."
        )
