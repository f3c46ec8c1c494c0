"""What a framework puts on each GPU by itself: the model as it loads it, and a reference model."""

from collections.abc import Collection

from ...config.model_loading import Loading
from ...config.settings import RunSettings
from ...config.values import lookup, truth
from ...models.adapters import has_adapters
from ...storage.choose_storage import LoadedWeights
from .model_states import engine_name
from .sharded_states import fsdp_shards
from .state_bytes import Weight

_ENGINES_THAT_SHARD_WEIGHTS = ("ZeRO-3", "FSDP")


def loads_onto_gpu(loading: Loading, settings: RunSettings) -> bool:
    """Whether the framework has the whole model on the GPU before we can narrow anything, if it is not streamed."""
    engine = engine_name(settings)
    if settings.argument("use_cpu"):
        return False
    if engine in _ENGINES_THAT_SHARD_WEIGHTS:  # bitsandbytes quantizes the whole model on each GPU first
        return bool(loading.bits) and not truth(lookup(settings.fsdp, "cpu_ram_efficient_loading"))
    return loading.onto_gpu == "always" or (loading.onto_gpu == "in one process" and (settings.world_size or 1) == 1)


def unsharded_bytes(weights: list[Weight], settings: RunSettings, loading: Loading) -> float:
    """Return what each rank holds of 4-bit weights beyond its share, under an engine that shards them.

    Their scales are no parameters, so they stay whole. So do the weights themselves, unless they are stored as floats.
    """
    engine = engine_name(settings)
    if engine not in _ENGINES_THAT_SHARD_WEIGHTS:
        return 0
    sharded_item_size = 0 if loading.bits and not loading.packs_into_floats else 0.5
    whole = sum(weight.numel * (weight.item_size - sharded_item_size) for weight in weights if weight.item_size < 1)
    ranks = fsdp_shards(settings) if engine == "FSDP" else settings.world_size or 1
    return whole * (1 - 1 / ranks)


def bytes_while_loading(
    loaded: LoadedWeights, loading: Loading, settings: RunSettings, in_layers: Collection[str], held_bytes: float
) -> int:
    """Return the most that such a framework has on the GPU then.

    `in_layers` names the weights of the layers. `held_bytes` is the model's size once we have narrowed it.
    """
    upcasts_embeddings = loading.upcasts.startswith("embeddings")
    total = 0.0
    for name, elements in loaded.sizes.items():
        item_size = loaded.dtypes[name].itemsize
        # Beside a quantized weight, peft's preparation upcasts all the others.
        if upcasts_embeddings and (loaded.packed or name not in in_layers):
            item_size = 4
        total += elements * loaded.packed.get(name, item_size)
    if loading.upcasts != "nothing":
        total += 2 * max(loaded.sizes.values())  # a cast holds its input beside its result
    reference = _whole_reference_bytes(loaded, loading, settings, loaded.sizes)
    if settings.task.shares_frozen_weights:  # TRL loads its reference model after we have seen the other
        return int(max(total, held_bytes + reference))
    return int(total + reference)


def reference_bytes(
    loaded: LoadedWeights, loading: Loading, settings: RunSettings, trainable: Collection[str]
) -> float:
    """Return what a reference model takes on each GPU during training."""
    engine = engine_name(settings)
    shares = settings.task.shares_frozen_weights and engine in ("one process", "DDP")
    n_bytes = _whole_reference_bytes(loaded, loading, settings, trainable if shares else loaded.sizes)
    if engine == "ZeRO-3":
        return n_bytes / (settings.world_size or 1)
    return n_bytes / fsdp_shards(settings) if engine == "FSDP" else n_bytes


def _whole_reference_bytes(
    loaded: LoadedWeights, loading: Loading, settings: RunSettings, names: Collection[str]
) -> int:
    """Return the size of these weights in the reference model, or 0 if the run has none."""
    if not settings.task.has_reference or has_adapters(loaded.model):
        return 0
    if loading.upcasts == "everything":  # which it does only to the model that trains
        return 2 * sum(loaded.sizes[name] for name in names)
    return sum(loaded.sizes[name] * loaded.dtypes[name].itemsize for name in names)
