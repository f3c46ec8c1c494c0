"""A recipe as the user gets it: its figures, its learning rate, its drawbacks, and the keys that give it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ...config.dialect import as_command_line
from ...config.frameworks import ALL_LINEAR
from ...config.job_keys import needed_keys
from ...models.adapters import adapts_fused_weights
from ...models.quantizers import UNPACKING_CONFIGS, method_of
from ...text import size, some, spans
from ..memory.model_states import engine_name
from ..memory.optimizer_bytes import optimizer_family
from ..memory.quantized_bytes import quantization_config
from ..times.kernel_time import Cause
from ..times.reported_times import Timing, timing_of
from .candidates import Candidate, Quality
from .drafts import ADAFACTOR, EIGHT_BIT
from .learning_rates import Method, Rate, rate_for, training_method


@dataclass(frozen=True)
class Recipe(Timing):
    """A run that fits the machine, and the flags that give it."""

    name: str
    layers: list[int]  # in which something trains
    whole_layers: int  # how many train in full
    trainable_parameters: int
    gpu_bytes: int  # with the overhead
    host_bytes: int
    disk_bytes: int
    flags: str
    caveats: list[str]  # the main drawback first
    learning_rate: float
    learning_rate_source: str
    _keys: dict[str, Any] = field(repr=False)  # all that a job needs in order to be this run
    _batch: tuple[int, int] = field(repr=False)  # the size of a micro-batch, and how many are accumulated
    _engine: str = field(repr=False)


def recipe_of(candidate: Candidate, own_method: Method) -> Recipe:
    """Describe a candidate. `own_method` is how the user's own run trains."""
    draft, request, estimate = candidate.draft, candidate.request, candidate.estimate
    settings = candidate.run.settings
    rate = _rate(candidate, own_method)
    keys = draft.keys(request) | _keys_for_the_model(candidate) | {"learning_rate": rate.value}
    needed = needed_keys(keys, request.flags, request.framework, repeats=True)
    return Recipe(
        **vars(timing_of(candidate.speed, request, settings)),
        name=name_of_recipe(candidate),
        layers=list(candidate.layers),
        whole_layers=0 if draft.lora else len(candidate.layers),
        trainable_parameters=estimate.trainable_parameters,
        gpu_bytes=estimate.total,
        host_bytes=estimate.host_bytes,
        disk_bytes=candidate.disk_bytes,
        flags=as_command_line(needed),
        caveats=[*_drawbacks(candidate), *_how_to_run(candidate, needed)],
        learning_rate=rate.value,
        learning_rate_source=rate.source,
        _keys=keys,
        _batch=(settings.argument("per_device_train_batch_size"), settings.argument("gradient_accumulation_steps")),
        _engine=engine_name(settings),
    )


def _rate(candidate: Candidate, own_method: Method) -> Rate:
    draft, request = candidate.draft, candidate.request
    method = training_method(candidate.estimator, draft.n)
    weights = candidate.source.weight_size
    asked = request.run.settings
    if request.has_own_rate and _replaces_optimizer(candidate) and method is own_method:
        rate = rate_for(method, weights, asked, None)
        own = f"not your {asked.argument('learning_rate'):g}, which was for another optimizer"
        return Rate(rate.value, f"{own}: {rate.source}")
    return rate_for(method, weights, asked, own_method if request.has_own_rate else None)


def _replaces_optimizer(candidate: Candidate) -> bool:
    """Whether the recipe's optimizer is of another family than the user's, and so wants another rate."""
    return optimizer_family(candidate.draft.optim) != optimizer_family(candidate.request.run.settings.argument("optim"))


def _keys_for_the_model(candidate: Candidate) -> dict[str, Any]:
    """Return the keys that this model needs, whatever the recipe."""
    keys: dict[str, Any] = {}
    source = candidate.source
    if adapts_fused_weights(candidate.estimator.model):
        keys["lora_dropout"] = 0.0  # peft refuses any other on fused experts
    quantization = quantization_config(source.config)
    if quantization and source.is_unpacked:
        keys |= candidate.request.framework.unpacking_keys(UNPACKING_CONFIGS[method_of(quantization)])
    return keys


def name_of_recipe(candidate: Candidate) -> str:
    """Say what a candidate trains."""
    draft, layers = candidate.draft, candidate.layers
    if draft.lora:
        method = "QLoRA" if draft.four_bit else "LoRA"
        return f"{method} on layers {spans(layers)}" if draft.n else f"{method} with nothing frozen"
    if len(layers) == candidate.depth:
        return "full tuning"
    return f"{len(layers)} of {candidate.depth} layers, whole"


def _drawbacks(candidate: Candidate) -> Iterator[str]:
    """Yield what the recipe costs, the worst first."""
    draft, speed, settings = candidate.draft, candidate.speed, candidate.run.settings
    asked = candidate.request.run
    if gaps := candidate.estimator.not_modelled(settings):
        yield f"not all is modelled: {some(gaps, 9)}"
    if candidate.quality == Quality.FEW_LAYERS:
        yield "so few layers learn clearly less"
    if speed.cause in (Cause.DISK, Cause.LINK):
        yield f"waits for the {'disk' if speed.cause is Cause.DISK else 'copies'} {speed.waiting_share:.0%} of the time"
    if candidate.trained_on_host:
        yield f"trains in {size(candidate.trained_on_host)} of CPU RAM"
    if draft.streams:
        yield "streaming has not run on a GPU"
    if draft.four_bit:
        yield "a 4-bit base changes the model"
    if draft.four_bit and draft.zero_stage:
        yield "sharded QLoRA has not run on a GPU"
    if candidate.quality == Quality.SPACED:
        yield "learns less than all layers would"
    if draft.lora and draft.lora_targets != ALL_LINEAR and asked.loading.lora_rank is None:
        yield "the experts get no adapters"
    if settings.samples_per_step != asked.settings.samples_per_step:
        ranks = settings.world_size or 1
        yield f"{ranks * settings.samples_per_step} samples a step, not {ranks * asked.settings.samples_per_step}"
    if draft.frozen_head:
        yield "the head is frozen"
    if draft.optim == ADAFACTOR:
        yield "Adafactor in place of Adam"
    elif _replaces_optimizer(candidate):
        yield f"AdamW in place of your {asked.settings.argument('optim')}"


def _how_to_run(candidate: Candidate, keys: dict[str, Any]) -> Iterator[str]:
    """Yield what else the user should know before starting it. `keys` are those that the recipe changes."""
    draft, streaming = candidate.draft, candidate.trial.streaming
    if draft.four_bit or draft.optim == EIGHT_BIT:
        yield "needs bitsandbytes"
    if draft.liger:
        yield "needs liger-kernel"
    if candidate.run.settings.deepspeed is not None:
        yield "needs DeepSpeed"
    if streaming:
        if streaming.in_memory + streaming.in_files:
            yield f"frozen weights are {streaming.place}"
        loading = candidate.source.loading_peak(candidate.estimator)
        if loading.plain > loading.lazy:
            yield (
                "start it with `hf-freeze run`, or load it inside hf_freeze.lazy_weights(): otherwise loading takes "
                f"{size(loading.plain)} of host memory"
            )
        else:
            yield "start it with `hf-freeze run`, or load it with no device_map"
    asked = candidate.request.run.settings
    if not draft.zero_stage and (asked.fsdp is not None or asked.deepspeed is not None):
        yield f"run it without {'FSDP' if asked.fsdp is not None else 'DeepSpeed'}"
    if keys.get("deepspeed") and asked.deepspeed is not None:
        yield "your DeepSpeed config is replaced, with any optimizer, schedule or clipping in it"
    if keys.get("fsdp") and asked.fsdp is not None:
        yield "your FSDP settings are replaced"
    if asked.precision == "fp16" and not asked.old_gpu:
        yield "bf16 in place of your fp16, which needs a GPU from Ampere on"
    # The planner itself gives axolotl's "adapter" the value "full" in a new job.
    going = [key for key, value in keys.items() if value is None and candidate.request.flags.get(key) != ["full"]]
    if going:
        yield f"leave out your {some(going, 9)}"
