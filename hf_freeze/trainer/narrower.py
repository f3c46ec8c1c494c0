"""Frozen weights in 16 bits, under Trainer."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..engines import ranks
from ..findings import Finding, say
from ..freezing import narrowing
from ..models.patching import around
from ..models.tree import pretrained_models
from ..text import size
from .context import Context, show


def narrow_frozen(context: Context, undo: ExitStack) -> None:
    handle, memory = context.handle, context.memory
    dtype = narrowing.AUTOCAST.get(handle.accelerator.mixed_precision)
    if dtype is None or memory.selection is None or not handle.engine.can_narrow_frozen:
        return
    weights = narrowing.candidates(handle.model, memory.selection.frozen if memory.frozen_by_us else ())
    if not weights:
        return
    name = str(dtype).removeprefix("torch.")
    if handle.is_compiled:
        return show([Finding("narrowed", "note", f"frozen weights stay in fp32, not {name}, under torch.compile")])
    # Rank 0 decides, since the others may hold placeholders until the engine sends them its weights.
    exact = [key for key, weight in weights.items() if ranks.rank() == 0 and narrowing.is_lossless(weight, dtype)]
    exact = ranks.gather(exact)[0]
    narrowed = [weights[key] for key in exact]
    said = [
        f"{len(exact)} frozen matrices are held in {name}, which saves {size(2 * sum(w.numel() for w in narrowed))}"
    ]
    said = said if exact else []
    if len(exact) < len(weights):
        said.append(f"{len(weights) - len(exact)} frozen matrices stay in fp32, as {name} would change their values")
    show([Finding("narrowed", "note", "; ".join(said))])
    narrowing.convert(narrowed, dtype)
    memory.narrowed = bool(narrowed)
    undo.enter_context(saving_as_fp32(context))

    if handle.engine.shards_weights:
        return None  # FSDP2 computes in the narrow dtype however a weight is stored, during training and after.
    hooks = narrowing.keep_exact(handle.model, narrowed)

    def widen_thawed(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        narrowing.convert((weight for weight in narrowed if weight.requires_grad), torch.float32)
        return step(*args, **kwargs)

    def widen() -> None:
        try:
            narrowing.convert(narrowed, torch.float32)
        except torch.OutOfMemoryError:
            narrowing.convert(narrowed, dtype)
            return say(f"no room to widen the frozen weights again; they stay in {name}, and are widened on use")
        memory.narrowed = False
        for hook in hooks:
            hook.remove()
        return None

    undo.enter_context(handle.around("training_step", widen_thawed))
    undo.callback(widen)
    return None


@contextmanager
def saving_as_fp32(context: Context) -> Iterator[None]:
    """save_pretrained writes its first weight's dtype into the config, and loading would round all others to it."""

    def save(model: Any, original: Callable[..., None], folder: Any, *args: Any, **kwargs: Any) -> None:
        original(folder, *args, **kwargs)
        model.config.dtype = torch.float32
        path = Path(folder, "config.json")
        if context.handle.args.should_save and path.exists():
            path.write_text(json.dumps({**json.loads(path.read_bytes()), "dtype": "float32"}, indent=2) + "\n")

    with ExitStack() as undo:
        for model in pretrained_models(context.handle.model).values() if context.memory.narrowed else ():
            undo.enter_context(around(model, "save_pretrained", partial(save, model)))
        yield
