"""Bytes for weights, gradients and optimizer state under each engine: on a device, on the host and in a checkpoint."""

from ...config.settings import RunSettings
from ...config.values import lookup
from ...versions import is_transformers_4
from .optimizer_bytes import optimizer_bytes, step_temporaries
from .sharded_states import partition_like_zero, shard_like_fsdp
from .state_bytes import StateBytes, Weight, total_bytes, total_elements, trainable_among

_NOTABLE_ON_THE_HOST = 2**30  # the libraries themselves take more


def engine_name(settings: RunSettings) -> str:
    """Return "one process", "DDP", "FSDP", or "ZeRO-" and the stage."""
    if settings.deepspeed is not None:
        return f"ZeRO-{settings.zero_stage}"
    if (settings.world_size or 1) == 1:
        return "one process"
    strategy = str(lookup(settings.fsdp, "sharding_strategy")).lower()
    if settings.fsdp is None or strategy == "no_shard":
        return "DDP"
    return "FSDP"


def model_states(weights: list[Weight], settings: RunSettings, hidden_size: int, first_crossed: int) -> StateBytes:
    """Return each device's bytes of weights, gradients, optimizer state and buffers under the run's engine.

    `hidden_size` sets ZeRO's "auto" bucket sizes. `first_crossed` is the lowest layer that backward reaches.
    """
    trainable = trainable_among(weights)
    trainable_bytes = total_bytes(trainable)
    states = StateBytes(
        frozen_weights=total_bytes(weights) - trainable_bytes,
        trainable_weights=trainable_bytes,
        gradients=trainable_bytes,
        optimizer_state=optimizer_bytes(settings.argument("optim"), trainable),
        optimizer_step=step_temporaries(settings, trainable),
        # With accumulation the gradients exist before backward starts, so it adds nothing to them.
        gradient_share=1 if settings.argument("gradient_accumulation_steps") == 1 else 0,
    )
    engine = engine_name(settings)
    if engine == "DDP":
        states.communication_buffers = trainable_bytes
    elif engine == "FSDP":
        shard_like_fsdp(states, weights, settings)
    elif engine.startswith("ZeRO"):
        partition_like_zero(states, weights, settings, hidden_size, first_crossed)
    return states


def host_bytes(states: StateBytes, settings: RunSettings) -> int:
    """Return the host memory that all ranks' offloads take together. What goes to NVMe does not count."""
    in_memory = []
    for part, n_bytes in states.on_host.items():
        offload = "param" if "weights" in part else "optimizer"
        if "nvme" not in settings.offloads(offload).values():
            in_memory.append(n_bytes)
    return int(sum(in_memory) * (settings.world_size or 1))


def host_bytes_at_a_save(weights: list[Weight], settings: RunSettings, has_adapter: bool) -> int:
    """Return what all ranks together copy to the host in order to save the model, unless that is little."""
    engine, trainable = engine_name(settings), trainable_among(weights)
    whole = total_bytes(weights)
    saved = total_bytes(trainable) if has_adapter else whole
    if engine == "ZeRO-3":
        copied: float = saved if settings.saves_whole_weights else 0
    elif engine.startswith("ZeRO"):
        copied = whole * (settings.world_size or 1)  # on every rank, even to save an adapter
    elif engine == "FSDP":
        is_gathered = "sharded" not in str(lookup(settings.fsdp, "state_dict_type")).lower()
        state = 0 if settings.argument("save_only_model") else optimizer_bytes(settings.argument("optim"), trainable)
        copied = max(whole, state) if is_gathered else 0
    else:
        largest_file = 5e9 if is_transformers_4() else 50e9
        copied = 0 if settings.argument("use_cpu") else min(saved, largest_file)
    return int(copied) if copied >= _NOTABLE_ON_THE_HOST else 0


def checkpoint_bytes(weights: list[Weight], settings: RunSettings, trainable_only: bool) -> int:
    """Return the size of one checkpoint on disk. With `trainable_only`, it leaves out the frozen weights."""
    trainable = trainable_among(weights)
    model_bytes = total_bytes(trainable if trainable_only else weights)
    if settings.argument("save_only_model"):
        return model_bytes
    engine = engine_name(settings)
    optimizer = settings.argument("optim")
    # DeepSpeed and FSDP each write a copy of the weights of their own.
    if engine.startswith("ZeRO"):
        masters = 4 * total_elements(trainable)
        return int(2 * model_bytes + masters + optimizer_bytes(optimizer, trainable, item_size=4))
    copies = 2 if engine == "FSDP" else 1
    return int(copies * model_bytes + optimizer_bytes(optimizer, trainable))
