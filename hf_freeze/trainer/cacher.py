"""The prefix cache under Trainer."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from ..engines import ranks
from ..findings import Finding
from ..freezing.cache_keys import model_fingerprint, why_not_cacheable
from ..freezing.cache_store import CacheStore
from ..freezing.prefix_cache import PrefixCache
from ..models.tree import modules_by_path, text_config
from ..planning.live import sequence_lengths
from ..text import cause, size
from .context import Context, show


def cache_prefix(context: Context, undo: ExitStack) -> None:
    handle, options, selection = context.handle, context.freezing, context.memory.selection
    if options is None or options.cache_dir is None or selection is None:
        return
    reason = why_not_cacheable(handle.model, selection)
    reason = reason or ("the model is compiled" if handle.is_compiled else None)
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
