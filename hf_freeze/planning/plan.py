"""Will it fit, and what is the best run that does?"""

import os
import shutil
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from ..config.cards import smaller_card_note
from ..config.options import FreezeOptions
from ..config.parsing import Amount, Patterns, dtype_name, parse_size, split_names
from ..config.settings import RunSettings
from ..config.sources import Config, zero_config
from ..findings import Finding, FreezeError
from ..lint.check import run_rules
from ..lint.observed import model_facts
from ..models.meta import attention_of
from ..models.tree import pretrained_models
from ..text import size, some
from . import advice, hardware, trace_process
from .estimate import ALLOCATOR_SHARE, CONTEXT_BYTES, Estimate, Estimator, room_for_auto, roomy
from .quantization import method_of
from .recipes import Recipe, RecipeSearch
from .request import Request, read_request
from .source import ModelSource
from .states import engine_name, fsdp_shards


@dataclass(frozen=True)
class Plan(Estimate):
    """Sizes are bytes on each device, but for the host's and the checkpoint's."""

    fits: bool
    depth: int
    smallest_n: int | None
    gpu_memory_bytes: int
    total_parameters: int
    traced: bool
    by_n: dict[int, int]  # tensors and overhead together
    alternatives: list[advice.Alternative]
    assumptions: list[str]
    findings: list[Finding]
    recipes: list[Recipe]
    not_modelled: list[str]  # with any, `fits` is no verdict

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def plan_memory(
    model: str | os.PathLike[str],
    *,
    seq_len: int,
    gpus: int | None = None,
    host_memory: str | int | None = None,
    disk: str | int | None = None,
    dtype: str | torch.dtype | None = None,
    zero_stage: int | None = None,
    config: Config | None = None,
    args: Any = None,
    n: Amount | None = None,
    lora_rank: int | None = None,
    lora_targets: Patterns = (),
    trust_remote_code: bool = False,
    **keywords: Any,
) -> Plan:
    """Plan a run of `model` (a Hub id, a folder or a config.json) without reading its weights.

    The other keywords are FreezeTopN's arguments (`gpu_memory="80GB"`) and the flags of `hf-freeze plan` (`bf16=True`,
    `load_in_4bit=True`). Those may also come in `args`: a TrainingArguments, a dict or a list of flags.
    """
    trace = keywords.pop("_trace", trace_process.shared.trace)
    keywords |= {"seq_len": seq_len, "gpus": gpus, "dtype": dtype, "lora_rank": lora_rank}
    keywords |= {} if n is None else {"n": n}
    keywords["lora_targets"] = split_names(lora_targets, "lora_targets") if lora_rank is not None else ()
    request = read_request(args, keywords, config, zero_stage)
    run, settings, machine = request.run, request.run.settings, _machine(request.run.options, host_memory, disk)
    source = ModelSource(os.fspath(model), trust_remote_code, run.options, request.seq_len, machine, trace)
    estimator = source.estimator(run.loading)
    if run.options.stream_weights and estimator.quantization is not None:
        raise FreezeError("stream_weights cannot move quantized weights. Leave out one or the other.")
    frozen_layers, train_every = estimator.choose(settings, room_for_auto(settings, machine.gpu))
    estimator = estimator.with_options(train_every=train_every)
    by_n = {choice: estimator.estimate(settings, choice).total for choice in estimator.choices()}
    estimate, place = source.estimate(estimator, settings, frozen_layers)
    fits_host = machine.host is None or estimate.host_bytes <= machine.host
    is_the_best = (
        fits_host and estimate.total <= roomy(settings, machine.gpu) and not frozen_layers and train_every == 1
    )
    recipes = [] if is_the_best else RecipeSearch(source, run).best()
    findings = [*request.findings, *advice.fit_findings(estimator, settings, estimate, machine, lambda: _fix(recipes))]
    if machine.disk and (written := source.disk_bytes(estimator, estimate)) > machine.disk:
        message = f"The model, its checkpoints and the final save take {size(written)}, of {size(machine.disk)}."
        findings.append(
            Finding("disk-space", "warning", message, "Pass --freeze_slim_checkpoints or --save_only_model.")
        )
    return Plan(
        fits=estimate.total <= machine.gpu and fits_host,
        **vars(estimate),
        depth=estimator.selector.stack.depth,
        smallest_n=next((choice for choice, total in by_n.items() if total <= machine.gpu), None),
        gpu_memory_bytes=machine.gpu,
        total_parameters=estimator.select(frozen_layers).total_parameters,
        traced=estimator.peaks.failure is None,
        by_n=by_n,
        alternatives=[]
        if estimate.total <= machine.gpu
        else advice.alternatives(estimator, settings, frozen_layers, machine),
        assumptions=_assumptions(request, source, estimator, estimate, place),
        findings=findings + _lint(estimator, settings, frozen_layers, machine.gpu),
        recipes=recipes,
        not_modelled=estimator.not_modelled(settings),
    )


def _machine(options: FreezeOptions, host: str | int | None, disk: str | int | None) -> hardware.Machine:
    """This one, unless a card is named."""
    limit, is_here = hardware.memory_limit(options.gpu_memory, torch.cuda.is_available()), options.gpu_memory is None
    if limit is None:
        raise FreezeError("There is no GPU here to measure. Say what the run will have, such as --gpu_memory 80GB.")
    return hardware.Machine(
        limit,
        parse_size(host, "host_memory") if host is not None else hardware.host_memory() if is_here else None,
        parse_size(disk, "disk") if disk is not None else shutil.disk_usage(".").free if is_here else None,
    )


def _fix(recipes: list[Recipe]) -> str:
    if not recipes:
        return "No recipe fits this machine either. Shorten the samples, or use more GPUs or a smaller model."
    return f"The best recipe that fits is {recipes[0].name}: {recipes[0].flags}"


def _lint(estimator: Estimator, settings: RunSettings, n: int, limit: int) -> list[Finding]:
    facts = replace(model_facts(estimator.model), partitioned_at_load=None)
    facts = replace(facts, trainable_dtypes=frozenset({"float32"})) if estimator.options.trainable_dtype else facts
    verdict = advice.offload_verdict(estimator, settings, n, limit)
    return run_rules(replace(settings, offload_verdict=verdict, model=facts))


def _assumptions(
    request: Request, source: ModelSource, estimator: Estimator, estimate: Estimate, place: str
) -> list[str]:
    loading, settings, machine = request.run.loading, request.run.settings, source.machine
    batch, steps = settings.argument("per_device_train_batch_size"), settings.argument("gradient_accumulation_steps")
    model, engine = next(iter(pretrained_models(estimator.model).values())), engine_name(settings)
    origin = "as from_pretrained would; --dtype changes it" if loading.dtype in (None, "auto") else "as asked"
    padding = "some of them padded (else --padded false)" if settings.padded and batch > 1 else "without padding"
    pattern = settings.checkpoint_pattern
    checkpointing = "on" if all(pattern) else f"one layer in {len(pattern)}" if any(pattern) else "off"
    loss = f"{settings.fused_loss}'s fused loss" if settings.fused_loss else "the model's own loss over all the logits"
    storage, quantizer = estimator.storage(settings, estimate.n), estimator.quantization
    lines = [
        request.implied and f"the command is TRL's, whose defaults are {' '.join(request.implied)}",
        f"{type(model).__name__}, loaded in {dtype_name(source.dtype(loading))} ({origin})",
        quantizer
        and estimator.packed
        and f"frozen linear layers are quantized by {method_of(quantizer)}; all else keeps that dtype",
        loading.lora_rank
        and f"LoRA of rank {loading.lora_rank} on {', '.join(loading.lora_targets) or 'the modules that PEFT picks'}",
        f"{settings.world_size} device(s) with {size(machine.gpu)} usable each; engine: {engine}",
        smaller_card_note(machine.gpu),
        engine == "FSDP"
        and fsdp_shards(settings) != settings.world_size
        and f"weights are sharded within groups of {fsdp_shards(settings)}",
        f"batches of {batch} x {request.seq_len} text tokens, {padding}, accumulated {steps} time(s)",
        f"mixed precision: {settings.precision or 'off'}; gradient checkpointing: {checkpointing}",
        f"optimizer: {settings.argument('optim')}",
        f"{loading.attention or attention_of(model.config)} attention"
        + ", on a card with no flash kernel" * settings.old_gpu,
        loss + " (for TRL's SFTTrainer, give --chunked_loss)" * (not settings.fused_loss),
        "no images, evaluation or reference model, which would add to this",
        f"host memory: {size(machine.host) if machine.host else 'not checked; give --host_memory'}; "
        f"disk: {size(machine.disk) if machine.disk else 'not checked; give --disk'}",
        settings.deepspeed == zero_config(settings.zero_stage)
        and 'no offload, and DeepSpeed\'s bucket sizes left to Trainer ("auto")',
        not settings.argument("use_cpu")
        and f"overhead as on an H100: {size(CONTEXT_BYTES)} of context, and {ALLOCATOR_SHARE:.0%} for the allocator",
        place
        and f"{size(estimate.streamed_bytes)} of frozen weights are {place}; from pinned memory on an H100, "
        f"a visit needs {estimate.visit_tokens:,} tokens to hide its copy",
        *(note.message for note in (*(() if estimator.packed else storage.notes), *storage.stream.notes)),
        request.without_bearing and f"no bearing on a step's memory: {some(request.without_bearing, 30)}",
        estimator.peaks.failure and "activations come from a rougher formula, as tracing failed",
    ]
    return [line for line in lines if isinstance(line, str) and line]
