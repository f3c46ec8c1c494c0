"""What a plan assumed, as lines for the user to check."""

from collections.abc import Iterator

from ..config.cards import smaller_card_note
from ..config.dialect import setting
from ..config.model_loading import Loading
from ..config.parsing import dtype_name
from ..config.settings import RunSettings
from ..config.sources import zero_config
from ..models.meta import attention_of
from ..models.quantizers import method_of
from ..models.tree import pretrained_models
from ..text import size, some
from .hardware import Machine
from .memory.memory_estimate import Estimator
from .memory.model_states import engine_name
from .memory.run_memory import ALLOCATOR_SHARE, CONTEXT_BYTES, Estimate
from .memory.sharded_states import fsdp_shards
from .memory.streamed_bytes import Streaming
from .plan_request import Request
from .planned_model import ModelSource
from .times.kernel_time import ATTENTION_EFFICIENCY, LINK_EFFICIENCY, MATMUL_EFFICIENCY, MEMORY_EFFICIENCY
from .times.step_time import Speed


def list_assumptions(
    request: Request,
    source: ModelSource,
    estimator: Estimator,
    estimate: Estimate,
    streaming: Streaming | None,
    speed: Speed,
) -> list[str]:
    """Return one line for each assumption."""
    loading, settings = request.run.loading, request.run.settings
    model = next(iter(pretrained_models(estimator.model).values()))
    attention = loading.attention or attention_of(model.config)
    lines = []
    if request.implied:
        lines.append(f"the command is {request.framework.name}'s, whose defaults are {' '.join(request.implied)}")
    lines += _about_model(type(model).__name__, loading, source, estimator)
    lines += _about_devices(settings, source.machine)
    lines += _about_step(settings, request.seq_len, attention)
    if estimator.storage(settings, estimate.n).rounded:
        lines.append("updates to bf16 weights are rounded stochastically, with the optimizer stepped in fp32 parts")
    lines += _about_other_memory(settings, source.machine)
    lines += _about_storage(settings, estimator, estimate, streaming, speed)
    lines += _about_time(settings, source.machine, estimator, speed)
    if request.without_bearing:
        lines.append(f"no bearing on a step's memory: {some(request.without_bearing, 30)}")
    if estimator.peaks.failure:
        lines.append("activations come from a rougher formula, as tracing failed")
    return lines


def _about_model(class_name: str, loading: Loading, source: ModelSource, estimator: Estimator) -> Iterator[str]:
    origin = "as from_pretrained would" if loading.dtype in (None, "auto") else "as asked"
    if loading.upcasts == "everything":
        origin = "cast by the framework, unless pure_bf16 is set"
    yield f"{class_name}, loaded in {dtype_name(source.dtype(loading))} ({origin})"
    if estimator.quantization and estimator.packed:
        yield f"frozen linear layers are quantized by {method_of(estimator.quantization)}; all else keeps that dtype"
    if source.is_unpacked:
        yield "the checkpoint is unpacked to that dtype, as TRL does; elsewhere give its quantizer dequantize=True"
    peak = source.loading_peak(estimator)
    if peak.plain > peak.lazy:
        yield (
            f"loading converts weights, which takes {size(peak.plain)} of host memory unless a device_map puts them on "
            f"the GPU; inside hf_freeze.lazy_weights(), as `hf-freeze run` streams, it takes {size(peak.lazy)}"
        )
    elif peak.plain:
        yield f"loading converts weights, which takes {size(peak.plain)} of host memory"
    if loading.lora_rank:
        targets = loading.lora_targets if isinstance(loading.lora_targets, str) else ", ".join(loading.lora_targets)
        yield f"LoRA of rank {loading.lora_rank} on {targets or 'the modules that PEFT picks'}"


def _about_devices(settings: RunSettings, machine: Machine) -> Iterator[str]:
    engine = engine_name(settings)
    yield f"{settings.world_size} device(s) with {size(machine.gpu)} usable each; engine: {engine}"
    card_note = smaller_card_note(machine.gpu)
    if card_note:
        yield card_note
    if engine == "FSDP" and fsdp_shards(settings) != settings.world_size:
        yield f"weights are sharded within groups of {fsdp_shards(settings)}"


def _about_step(settings: RunSettings, seq_len: int, attention: str | None) -> Iterator[str]:
    batch_size = settings.argument("per_device_train_batch_size")
    steps = settings.argument("gradient_accumulation_steps")
    padding = "some of them padded (else --padded false)" if settings.padded and batch_size > 1 else "without padding"
    yield f"batches of {batch_size} x {seq_len} text tokens, {padding}, accumulated {steps} time(s)"
    yield f"mixed precision: {settings.precision or 'off'}; gradient checkpointing: {_checkpointing_text(settings)}"
    yield f"optimizer: {settings.argument('optim')}"
    if settings.old_gpu:
        yield f"{attention} attention, on a card with no flash kernel"
    else:
        yield f"{attention} attention"
    if settings.fused_loss:
        yield f"{settings.fused_loss}'s fused loss"
    else:
        yield "the model's own loss over all the logits (for TRL's SFTTrainer, give --chunked_loss)"
    task = settings.task
    if task.sequences > 1 or task.extra_passes:
        passes = f"{task.extra_passes} more forward pass(es)"
        yield f"{task.name} training: {task.sequences} sequence(s) for each sample, and {passes}"
    if settings.eval_batch_size:
        yield f"evaluation in batches of {settings.eval_batch_size}; no images, which would add to this"
    else:
        yield "no images or evaluation, which would add to this"


def _about_time(settings: RunSettings, machine: Machine, estimator: Estimator, speed: Speed) -> Iterator[str]:
    if settings.argument("use_cpu"):
        return
    card = machine.card
    yield (
        f"times are for the {card.name}: {MATMUL_EFFICIENCY:.0%} of {card.half_tflops:g} TFLOPS "
        f"({ATTENTION_EFFICIENCY:.0%} in attention), {MEMORY_EFFICIENCY:.0%} of {card.memory_gb_per_second:g} GB/s in "
        f"its memory, {LINK_EFFICIENCY:.0%} of {card.host_gb_per_second:g} GB/s from the host, and a disk of "
        f"{machine.disk_speed / 1e9:g} GB/s (else --disk_speed)"
    )
    if estimator.options.cache_dir:
        yield f"once the cache is filled, a step takes {speed.cached_step_seconds:.3g} s"


def _checkpointing_text(settings: RunSettings) -> str:
    pattern = settings.checkpoint_pattern
    if all(pattern):
        return "on"
    if any(pattern):
        return f"one layer in {len(pattern)}"
    return "off"


def _about_other_memory(settings: RunSettings, machine: Machine) -> Iterator[str]:
    host = size(machine.host) if machine.host else "not checked; give --host_memory"
    disk = size(machine.disk) if machine.disk else "not checked; give --disk"
    yield f"host memory: {host}; disk: {disk}"
    if settings.deepspeed == zero_config(settings.zero_stage):
        yield 'no offload, and DeepSpeed\'s bucket sizes left to Trainer ("auto")'
    if not settings.argument("use_cpu"):
        yield f"overhead as on an H100: {size(CONTEXT_BYTES)} of context, and {ALLOCATOR_SHARE:.0%} for the allocator"


def _about_storage(
    settings: RunSettings, estimator: Estimator, estimate: Estimate, streaming: Streaming | None, speed: Speed
) -> Iterator[str]:
    if streaming and streaming.in_memory + streaming.in_files:
        yield f"{size(streaming.in_memory + streaming.in_files)} of frozen weights are {streaming.place}"
    if streaming and speed.accumulation_to_hide:
        yield (
            f"{streaming.batches_per_copy} micro-batch(es) share each copy of a layer that backward crosses; "
            f"{setting(gradient_accumulation_steps=speed.accumulation_to_hide)} hides the copies"
        )
    if estimate._host_bytes_at_a_save:
        yield f"a save copies {size(estimate._host_bytes_at_a_save)} to the host"
    storage = estimator.storage(settings, estimate.n)
    if not estimator.packed:
        for note in storage.notes:
            yield note.message
    for note in storage.stream.notes:
        yield note.message
