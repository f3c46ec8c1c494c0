"""The two savings that change no result, under Trainer: frozen weights in 16 bits, and the prefix cache."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..engines import ranks
from ..findings import Finding, say
from ..freezing import narrowing
from ..freezing.cache_keys import model_fingerprint, why_not_cacheable
from ..freezing.cache_store import CacheStore
from ..freezing.prefix_cache import PrefixCache
from ..models.patching import around
from ..models.tree import modules_by_path, pretrained_models, text_config
from ..planning.live import sequence_lengths
from ..text import cause, size
from .context import Context, show

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


def _is_compiled(context: Context) -> bool:
    by_accelerate = context.handle.accelerator.state.dynamo_plugin.backend.value != "NO"
    return by_accelerate or any(name.endswith("_orig_mod") for name, _ in context.handle.model.named_modules())


def narrow_frozen(context: Context, undo: ExitStack) -> None:
    handle, memory = context.handle, context.memory
    dtype = _AUTOCAST.get(handle.accelerator.mixed_precision)
    if dtype is None or memory.selection is None or not handle.engine.can_narrow_frozen:
        return
    weights = narrowing.candidates(handle.model, memory.selection.frozen if memory.frozen_by_us else ())
    if not weights:
        return
    name = str(dtype).removeprefix("torch.")
    if _is_compiled(context):
        return show([Finding("narrowed", "note", f"frozen weights stay in fp32, not {name}, under torch.compile")])
    # Rank 0 decides, since the others may hold placeholders until the engine sends them its weights.
    exact = ranks.gather([key for key, w in weights.items() if ranks.rank() == 0 and narrowing.is_lossless(w, dtype)])[
        0
    ]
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


def cache_prefix(context: Context, undo: ExitStack) -> None:
    handle, options, selection = context.handle, context.freezing, context.memory.selection
    if options is None or options.cache_dir is None or selection is None:
        return
    reason = why_not_cacheable(handle.model, selection)
    reason = reason or ("the model is compiled" if _is_compiled(context) else None)
    reason = reason or ("one process drives several devices" if handle.spans_devices else None)
    try:
        store = None if reason else CacheStore(options.cache_dir, options.cache_size, ranks.world_size())
    except OSError as error:
        store, reason = None, f"{options.cache_dir} cannot be used ({cause(error)})"
    reason = next(filter(None, ranks.gather(reason)), None)
    if reason or store is None:
        return show([Finding("cache", "warning", f"The prefix cache is off: {reason}. The result is not affected.")])
    sharded = handle.engine.shards_weights
    cache = PrefixCache(handle.model, selection, store, model_fingerprint(handle.model, selection, sharded), sharded)

    def compute_loss(original: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with cache.active(inputs.get("labels") if isinstance(inputs, Mapping) else None):
            return original(model, inputs, *args, **kwargs)

    def summarize() -> None:
        message = f"the prefix was skipped in {cache.skipped} batches, and run in {cache.computed}"
        show([Finding("cache", "note", f"{message} (to fill the cache, or to check it)")])

    undo.enter_context(handle.around("compute_loss", compute_loss))
    undo.callback(summarize)
    show([Finding("cache", "note", _cache_estimate(context, options.cache_size))])
    return None


def _cache_estimate(context: Context, cap: int) -> str:
    handle, selection = context.handle, context.memory.selection
    assert selection is not None
    config = text_config(modules_by_path(handle.model)[selection.stack.model_path])
    item_size = next(weight for weight in handle.model.parameters() if weight.requires_grad).element_size()
    per_token = getattr(config, "hidden_size", 0) * item_size
    lengths = sequence_lengths(handle.dataset, most=200)
    total = f", about {size(per_token * sum(lengths) / len(lengths) * len(handle.dataset))} in all" if lengths else ""
    return f"the prefix cache takes {size(per_token)} a token{total}; its cap is {size(cap)}"
