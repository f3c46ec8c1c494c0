"""Bytes on each device for weights, gradients and optimizer state, as each engine lays them out."""

import math
from dataclasses import dataclass, field
from functools import cached_property

from ..config.settings import RunSettings, lookup, number, truth
from ..findings import FreezeError
from ..text import nearest

USUAL_MACHINE = 8  # GPUs
# Tensors of state for each weight, and their bytes an element; None means the weight's own dtype.
_OPTIMIZERS: dict[str, tuple[int, float | None]] = {
    **dict.fromkeys(("sgd", "lomo", "adalomo"), (0, None)),
    **dict.fromkeys(("adagrad", "rmsprop"), (1, None)),
    **dict.fromkeys(("adamw", "stable_adamw", "schedule_free"), (2, None)),
    **{"lion": (1, 4), "ademamix": (3, 4), "grokadamw": (3, None)},
    "adafactor": (0, 4),  # a row and a column for each matrix, counted apart
}


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    item_size: float  # under 1 in 4 bits
    trainable: bool
    unit: int | None  # its layer, or None outside the layers

    @cached_property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass
class StateBytes:
    frozen_weights: float
    trainable_weights: float
    gradients: float
    optimizer_state: float  # with the fp32 masters
    communication_buffers: float = 0
    gathered_layers: float = 0
    optimizer_step: float = 0  # temporaries, which never meet the activations
    gradient_share: float = 1  # of each finished gradient, what the backward pass adds; 0 if they are there already
    on_host: dict[str, float] = field(default_factory=dict)


def engine_name(settings: RunSettings) -> str:
    if settings.deepspeed is not None:
        return f"ZeRO-{settings.zero_stage}"
    if (settings.world_size or 1) == 1:
        return "one process"
    no_shard = str(lookup(settings.fsdp, "sharding_strategy")).lower() == "no_shard"
    return "DDP" if settings.fsdp is None or no_shard else "FSDP"


def optimizer_family(name: str) -> str | None:
    return next((key for key in _OPTIMIZERS if name.removeprefix("paged_").startswith(key)), None)


def refuse_misspelt_optimizer(name: str) -> None:
    if not optimizer_family(name) and (near := nearest(name, [*_OPTIMIZERS, "adamw_torch"], limit=1, cutoff=0.8)):
        raise FreezeError(f"The planner does not know the optimizer {name!r}. Did you mean {near[0]!r}?")


def optimizer_bytes(name: str, weights: list[Weight], item_size: int | None = None) -> float:
    known = optimizer_family(name) or "adamw"  # an upper bound for most
    tensors, width = _OPTIMIZERS[known]
    width = next((bits / 8 for bits in (4, 8, 32) if name.endswith(f"_{bits}bit")), width)
    if known == "adafactor":
        return 4 * sum(w.numel / w.shape[-1] + w.numel / w.shape[-2] if len(w.shape) > 1 else w.numel for w in weights)
    return tensors * sum(weight.numel * (width or item_size or weight.item_size) for weight in weights)


def model_states(weights: list[Weight], settings: RunSettings, hidden_size: int, first_crossed: int) -> StateBytes:
    trainable = [weight for weight in weights if weight.trainable]
    trainable_bytes = _n_bytes(trainable)
    whole = StateBytes(
        frozen_weights=_n_bytes(weights) - trainable_bytes,
        trainable_weights=trainable_bytes,
        gradients=trainable_bytes,
        optimizer_state=optimizer_bytes(settings.argument("optim"), trainable),
        optimizer_step=_step_temporaries(settings, trainable),
        gradient_share=1 if settings.argument("gradient_accumulation_steps") == 1 else 0,
    )
    engine = engine_name(settings)
    if engine == "DDP":
        whole.communication_buffers = trainable_bytes
    elif engine == "FSDP":
        _shard_like_fsdp(whole, weights, settings)
    elif engine != "one process":
        _partition_like_zero(whole, weights, settings, hidden_size, first_crossed)
    return whole


def _n_bytes(weights: list[Weight]) -> int:
    return int(sum(weight.numel * weight.item_size for weight in weights))


def _step_temporaries(settings: RunSettings, trainable: list[Weight]) -> float:
    name = settings.argument("optim")
    largest = max((weight.numel * weight.item_size for weight in trainable), default=0)
    if name == "adamw_torch":
        # On a GPU it takes the root of all second moments at once; on a CPU, of one tensor at a time.
        return 2 * largest if settings.argument("use_cpu") else _n_bytes(trainable)
    return 2 * largest if name == "adafactor" else 0


def _move_to_host(states: StateBytes, *names: str, share: float = 1) -> None:
    for name in names:
        states.on_host[name] = getattr(states, name) * share
        setattr(states, name, getattr(states, name) * (1 - share))


def _largest_unit(weights: list[Weight], in_layers: bool) -> int:
    units: dict[int | None, int] = {}
    for weight in (weight for weight in weights if (weight.unit is not None) == in_layers):
        units[weight.unit] = units.get(weight.unit, 0) + weight.numel
    return max(units.values(), default=0)


def fsdp_shards(settings: RunSettings) -> int:
    """Hybrid sharding splits the weights within a machine, and repeats them between machines."""
    is_hybrid = "hybrid" in _fsdp_strategy(settings)
    group = number(lookup(settings.fsdp, "dp_shard_size")) or (
        is_hybrid and (settings.ranks_per_machine or USUAL_MACHINE)
    )
    return int(min(group or math.inf, settings.world_size or 1))


def _fsdp_strategy(settings: RunSettings) -> str:
    return f"{lookup(settings.fsdp, 'sharding_strategy')} {lookup(settings.fsdp, 'reshard_after_forward')}".lower()


def _shard_like_fsdp(states: StateBytes, weights: list[Weight], settings: RunSettings) -> None:
    ranks = fsdp_shards(settings)
    compute_size = 2 if settings.precision else max(weight.item_size for weight in weights)
    trainable = [weight for weight in weights if weight.trainable]
    for name in ("frozen_weights", "trainable_weights", "gradients", "optimizer_state", "optimizer_step"):
        setattr(states, name, getattr(states, name) / ranks)
    if any(word in _fsdp_strategy(settings) for word in ("shard_grad_op", "zero2", "false")):
        states.gathered_layers = sum(weight.numel for weight in weights) * compute_size
    else:
        # The layer at work, the next one arriving, and what lies outside the layers.
        states.gathered_layers = (2 * _largest_unit(weights, True) + _largest_unit(weights, False)) * compute_size
    states.communication_buffers = max(_largest_unit(trainable, True), _largest_unit(trainable, False)) * compute_size
    if states.gradient_share:
        states.gradient_share = states.gradients / max(1, sum(weight.numel for weight in trainable) * compute_size)
    else:
        # Between reductions Trainer has each rank accumulate whole gradients.
        states.communication_buffers += sum(weight.numel for weight in trainable) * compute_size
    if settings.offloaded("param"):
        _move_to_host(states, "frozen_weights", "trainable_weights", "gradients", "optimizer_state", "optimizer_step")
        states.gradient_share = 0


def _partition_like_zero(
    states: StateBytes, weights: list[Weight], settings: RunSettings, hidden_size: int, first_crossed: int
) -> None:
    def elements(key: str, default: float, auto: float) -> float:
        return auto if settings.zero(key) == "auto" else number(settings.zero(key)) or default

    stage, ranks = settings.zero_stage, settings.world_size or 1
    if stage == 3 and (group := elements("mics_shard_size", 0, 0)) > 0:
        ranks = min(ranks, int(group))
    trainable = [weight for weight in weights if weight.trainable]
    numel = sum(weight.numel for weight in trainable)
    item_size = max((weight.item_size for weight in trainable), default=2)
    share = 1 / ranks if stage else 1
    name = "adamw" if settings.ds("optimizer") else settings.argument("optim")
    master = 4 * numel if stage or item_size < 4 else 0
    states.optimizer_state = (master + optimizer_bytes(name, trainable, 4)) * share
    states.gradient_share = 0
    gradient_size = 4 if settings.ds("data_types.grad_accum_dtype") == "fp32" else item_size
    states.gradients = numel * gradient_size * (share if stage > 1 else 1)
    overlap = truth(settings.zero("overlap_comm")) and stage < 3
    states.communication_buffers = elements("reduce_bucket_size", 5e8, hidden_size**2) * item_size * (1 + overlap)
    # The step widens the gradients to fp32: a whole partition at once, or under stage 3 a group at a time.
    at_once = min(numel * share, elements("sub_group_size", 1e9, 1e9)) if stage == 3 else numel * share
    states.optimizer_step = 4 * at_once * (1 + (name == "adamw_torch"))
    if stage == 3:
        states.frozen_weights /= ranks
        states.trainable_weights /= ranks
        if (group := elements("zero_hpz_partition_size", 1, 1)) > 1:
            # hpZ keeps a second copy within each group, from the forward pass to the backward.
            states.communication_buffers += _n_bytes(weights) / min(group, ranks)
        threshold = elements("param_persistence_threshold", 1e5, 10 * hidden_size)
        persistent = sum(weight.numel for weight in weights if weight.numel <= threshold)
        ahead = elements("prefetch_bucket_size", 5e7, 0.9 * hidden_size**2)
        # Weights that backward will want within the reuse distance stay gathered; the way there and back counts.
        reused = min(elements("max_reuse_distance", 1e9, 1e9) / 2, elements("max_live_parameters", 1e9, 1e9))
        at_work = max(_largest_unit(weights, True), *(weight.numel for weight in weights))
        visited = sum(weight.numel for weight in weights if weight.unit is None or weight.unit >= first_crossed)
        gathered = min(visited + persistent + ahead, persistent + ahead + reused + at_work)
        states.gathered_layers = gathered * item_size
    if settings.offloaded("optimizer"):
        ratio = min(1, elements("offload_optimizer.ratio", 1, 1)) if stage == 3 else 1
        one_group = states.optimizer_step
        _move_to_host(states, "optimizer_state", "optimizer_step", *(["gradients"] if stage > 1 else []), share=ratio)
        states.on_host["fp32_gradients"] = 4 * numel * share * ratio
        states.optimizer_step = one_group if ratio < 1 else 0  # a group is stepped whole, on one side or the other
    if settings.offloaded("param"):
        _move_to_host(states, "frozen_weights", "trainable_weights")


def checkpoint_bytes(weights: list[Weight], settings: RunSettings, trainable_only: bool) -> int:
    trainable = [weight for weight in weights if weight.trainable]
    model = _n_bytes(trainable if trainable_only else weights)
    engine, optimizer = engine_name(settings), settings.argument("optim")
    if settings.argument("save_only_model"):
        return model
    # DeepSpeed and FSDP each write a copy of the weights of their own.
    if engine.startswith("ZeRO"):
        return int(2 * model + 4 * sum(weight.numel for weight in trainable) + optimizer_bytes(optimizer, trainable, 4))
    return int(model * (2 if engine == "FSDP" else 1) + optimizer_bytes(optimizer, trainable))
