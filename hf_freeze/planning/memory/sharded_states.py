"""How FSDP and DeepSpeed's ZeRO shard and offload weights, gradients and optimizer state."""

from collections import defaultdict
from dataclasses import replace

from ...config.settings import RunSettings
from ...config.values import lookup, number, truth
from .optimizer_bytes import optimizer_bytes
from .state_bytes import StateBytes, Weight, total_bytes, total_elements, trainable_among

USUAL_GPUS_PER_MACHINE = 8
_SHARDED_BY_FSDP = ("frozen_weights", "trainable_weights", "gradients", "optimizer_state", "optimizer_step")


def fsdp_shards(settings: RunSettings) -> int:
    """Return the number of ranks among which FSDP splits each weight."""
    world_size = settings.world_size or 1
    shard_size = number(lookup(settings.fsdp, "dp_shard_size"))
    if shard_size:
        return int(min(shard_size, world_size))
    if "hybrid" in _fsdp_strategy(settings):
        # Hybrid sharding splits the weights within a machine, and repeats them between machines.
        return min(settings.ranks_per_machine or USUAL_GPUS_PER_MACHINE, world_size)
    return world_size


def _fsdp_strategy(settings: RunSettings) -> str:
    """Return both of the settings that can name FSDP's strategy, as one lower-case text to search."""
    return f"{lookup(settings.fsdp, 'sharding_strategy')} {lookup(settings.fsdp, 'reshard_after_forward')}".lower()


def _stays_gathered(settings: RunSettings) -> bool:
    """Whether FSDP keeps the weights whole from the forward pass to the backward."""
    return any(word in _fsdp_strategy(settings) for word in ("shard_grad_op", "zero2", "false"))


def shards_everything(settings: RunSettings) -> bool:
    """Whether FSDP is set to save as much memory as it can without an offload."""
    return fsdp_shards(settings) == settings.world_size and not _stays_gathered(settings)


def shard_like_fsdp(states: StateBytes, weights: list[Weight], settings: RunSettings) -> None:
    """Turn `states` from one process's bytes into those of one FSDP rank."""
    trainable = trainable_among(weights)
    compute_size = 2 if settings.precision else max(weight.item_size for weight in weights)
    states.shard(*_SHARDED_BY_FSDP, ranks=fsdp_shards(settings))

    if _stays_gathered(settings):
        states.gathered_layers = total_elements(weights) * compute_size
    else:
        # The layer at work, the next one arriving, and what lies outside the layers.
        gathered = 2 * _elements_in_largest_layer(weights) + _elements_outside_layers(weights)
        states.gathered_layers = gathered * compute_size

    largest_reduction = max(_elements_in_largest_layer(trainable), _elements_outside_layers(trainable))
    states.communication_buffers = largest_reduction * compute_size
    unsharded_gradients = total_elements(trainable) * compute_size
    if settings.argument("gradient_accumulation_steps") == 1:
        states.gradient_share = states.gradients / max(1, unsharded_gradients)
    else:
        # Between reductions Trainer has each rank accumulate whole gradients.
        states.communication_buffers += unsharded_gradients

    if settings.offloaded("param"):
        states.move_to_host(*_SHARDED_BY_FSDP)
        states.gradient_share = 0


def partition_like_zero(
    states: StateBytes, weights: list[Weight], settings: RunSettings, hidden_size: int, first_crossed: int
) -> None:
    """Turn `states` from one process's bytes into those of one ZeRO rank. Backward stops at layer `first_crossed`."""
    stage = settings.zero_stage
    ranks = _zero_shards(settings)
    rank_share = 1 / ranks if stage else 1
    trainable = trainable_among(weights)
    elements = total_elements(trainable)
    item_size = max((weight.item_size for weight in trainable), default=2)

    optimizer = "adamw" if settings.ds("optimizer") else settings.argument("optim")
    masters = 4 * elements if stage or item_size < 4 else 0
    states.optimizer_state = (masters + optimizer_bytes(optimizer, trainable, item_size=4)) * rank_share

    gradient_size = 4 if settings.ds("data_types.grad_accum_dtype") == "fp32" else item_size
    states.gradients = elements * gradient_size
    if stage > 1:
        states.gradients *= rank_share
    states.gradient_share = 0

    bucket = _zero_number(settings, "reduce_bucket_size", default=5e8, auto=hidden_size**2)
    states.communication_buffers = bucket * item_size
    if truth(settings.zero("overlap_comm")) and stage < 3:
        states.communication_buffers *= 2

    # The step widens the gradients to fp32: a whole partition at once, or under stage 3 a group at a time.
    stepped_at_once = elements * rank_share
    if stage == 3:
        stepped_at_once = min(stepped_at_once, _zero_number(settings, "sub_group_size", default=1e9))
    states.optimizer_step = 4 * stepped_at_once
    if optimizer == "adamw_torch":
        states.optimizer_step *= 2  # it takes the root of all second moments at once

    if stage == 3:
        states.shard("frozen_weights", "trainable_weights", ranks=ranks)
        states.gathered_layers = _gathered_by_stage_3(weights, settings, hidden_size, first_crossed) * item_size
        hpz_group = _zero_number(settings, "zero_hpz_partition_size", default=1)
        if hpz_group > 1:
            # hpZ keeps a second copy within each group, from the forward pass to the backward.
            states.communication_buffers += total_bytes(weights) / min(hpz_group, ranks)
    if settings.offloaded("optimizer"):
        _offload_zero_optimizer(states, settings, fp32_gradient_bytes=4 * elements * rank_share)
    if settings.offloaded("param"):
        states.move_to_host("frozen_weights", "trainable_weights")


def _zero_number(settings: RunSettings, key: str, default: float, auto: float | None = None) -> float:
    """Read a numeric ZeRO option. `auto` is what Trainer puts for "auto", where that is not the default."""
    value = settings.zero(key)
    if value == "auto" and auto is not None:
        return auto
    return number(value) or default


def _zero_shards(settings: RunSettings) -> int:
    """Return the number of ranks among which ZeRO partitions: all of them, or one MiCS group."""
    world_size = settings.world_size or 1
    mics_group = _zero_number(settings, "mics_shard_size", default=0)
    if settings.zero_stage == 3 and mics_group > 0:
        return min(world_size, int(mics_group))
    return world_size


def _gathered_by_stage_3(weights: list[Weight], settings: RunSettings, hidden_size: int, first_crossed: int) -> float:
    """Return the most elements that ZeRO-3 has gathered on one rank at a time."""
    threshold = _zero_number(settings, "param_persistence_threshold", default=1e5, auto=10 * hidden_size)
    persistent = sum(weight.numel for weight in weights if weight.numel <= threshold)
    prefetched = _zero_number(settings, "prefetch_bucket_size", default=5e7, auto=0.9 * hidden_size**2)
    # Weights that backward will want within the reuse distance stay gathered; the way there and back counts.
    reuse_distance = _zero_number(settings, "max_reuse_distance", default=1e9)
    reused = min(reuse_distance / 2, _zero_number(settings, "max_live_parameters", default=1e9))
    largest_weight = max(weight.numel for weight in weights)
    at_work = max(_elements_in_largest_layer(weights), largest_weight)
    used_by_backward = sum(weight.numel for weight in weights if weight.layer is None or weight.layer >= first_crossed)
    return min(used_by_backward + persistent + prefetched, persistent + prefetched + reused + at_work)


def _offload_zero_optimizer(states: StateBytes, settings: RunSettings, fp32_gradient_bytes: float) -> None:
    """Count the optimizer's state, its temporaries and, from stage 2, the gradients as being on the host.

    A stage 3 config may offload only a ratio of them. The host also gets that ratio of the fp32 gradients.
    """
    ratio = 1.0
    if settings.zero_stage == 3:
        ratio = min(1, _zero_number(settings, "offload_optimizer.ratio", default=1))
    step_bytes_before_offload = states.optimizer_step
    states.move_to_host("optimizer_state", "optimizer_step", share=ratio)
    if settings.zero_stage > 1:
        states.move_to_host("gradients", share=ratio)
    states.on_host["fp32_gradients"] = fp32_gradient_bytes * ratio
    if ratio < 1:
        # Some parameter groups are still stepped on the device, and each needs all of its temporaries there.
        states.optimizer_step = step_bytes_before_offload


def _elements_in_largest_layer(weights: list[Weight]) -> float:
    """A packed weight is gathered as it is, so it counts as the 16-bit elements that take as much."""
    by_layer: defaultdict[int, float] = defaultdict(float)
    for weight in weights:
        if weight.layer is not None:
            by_layer[weight.layer] += weight.numel * min(1, weight.item_size / 2)
    return max(by_layer.values(), default=0)


def _elements_outside_layers(weights: list[Weight]) -> int:
    return sum(weight.numel for weight in weights if weight.layer is None)


def without_offload(settings: RunSettings) -> RunSettings:
    """Return the settings with FSDP's or ZeRO's offload options removed."""
    if settings.fsdp is not None:
        return replace(settings, fsdp=_without_offload_keys(dict(settings.fsdp)))
    if settings.deepspeed is None:
        return settings
    zero_options = _without_offload_keys(settings.deepspeed.get("zero_optimization"))
    return replace(settings, deepspeed={**settings.deepspeed, "zero_optimization": zero_options})


def _without_offload_keys(options: object) -> dict[str, object]:
    if not isinstance(options, dict):
        return {}
    return {key: value for key, value in options.items() if "offload" not in key}
