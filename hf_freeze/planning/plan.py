"""Will it fit, and how many layers must be frozen?"""

import math
import os
import shlex
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

from ..checkpoints.layout import safetensors_in
from ..config.options import FreezeOptions
from ..config.parsing import Amount, Patterns, parse_size, positive_int, split_names
from ..config.settings import DEFAULTS, RunSettings, known_arguments
from ..config.sources import Config, from_arguments, misspelt_flags, with_config
from ..findings import Finding, FreezeError
from ..freezing.head import is_head_tied, untie_head
from ..lint.check import run_rules
from ..lint.observed import model_facts
from ..models.adapters import base_model_name, with_lora
from ..models.meta import build_on_meta, load_config, without_upstream_logs
from ..prefix.host_memory import PINNABLE_SHARE
from ..prefix.narrowing import is_lossless
from ..prefix.storage_plan import SAMPLED_ELEMENTS, ExactnessTest, LoadedWeights
from ..prefix.transfers import STAGING_BUFFERS, STAGING_BYTES
from ..text import size, suggestion
from ..versions import is_transformers_4
from . import advice, hardware, trace_process
from .estimate import ALLOCATOR_SHARE, AUTO_MARGIN, CONTEXT_BYTES, Estimate, Estimator
from .states import engine_name

MAX_TOKENS = 2**24
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_DTYPES |= {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "half": torch.float16}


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

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def plan_memory(
    model: str | os.PathLike[str],
    *,
    seq_len: int,
    gpus: int | None = None,
    host_memory: str | int | None = None,
    dtype: str | torch.dtype | None = None,
    zero_stage: int | None = None,
    config: Config | None = None,
    args: Any = None,
    n: Amount = 0,
    lora_rank: int | None = None,
    lora_targets: Patterns = (),
    trust_remote_code: bool = False,
    **keywords: Any,
) -> Plan:
    """Plan a run of `model` (a Hub id, a folder or a config.json) without reading its weights.

    The other keywords are FreezeTopN's arguments (`gpu_memory="80GB"`) and Trainer's settings (`bf16=True`). Those may
    also come in `args`: a TrainingArguments, a dict or a list of flags.
    """
    trace = keywords.pop("_trace", trace_process.shared.trace)
    ours = {item.name: keywords.pop(item.name) for item in fields(FreezeOptions) if item.name in keywords}
    options, seq_len = FreezeOptions(n, **ours), positive_int(seq_len, "seq_len")
    limit = hardware.memory_limit(options.gpu_memory, torch.cuda.is_available())
    if limit is None:
        raise FreezeError("There is no GPU here to measure. Say what the run will have, such as --gpu_memory 80GB.")
    host = None if host_memory is None else parse_size(host_memory, "host_memory")
    host = hardware.host_memory() if host is None and options.gpu_memory is None else host
    settings, findings = _settings(args, keywords, config, gpus, zero_stage, seq_len)
    model_config = load_config(os.fspath(model), trust_remote_code)
    is_exact = _exactness_test(Path(model), model_config.dtype)
    built, assumptions = _build(model_config, dtype, trust_remote_code)
    if lora_rank is not None:
        with without_upstream_logs(), torch.device("meta"):
            built = with_lora(built, positive_int(lora_rank, "lora_rank"), split_names(lora_targets, "lora_targets"))
    if options.untie_head and is_head_tied(built):
        untie_head(built)
    estimator = Estimator(built, LoadedWeights(built, is_exact), options, seq_len, trace)
    stack, estimator.limit = estimator.selector.stack, limit
    frozen_layers, train_every = estimator.choose(settings, limit * (1 - AUTO_MARGIN))
    estimator = estimator.with_options(train_every=train_every)
    by_n = {choice: estimator.estimate(settings, choice).total for choice in estimator.choices()}
    estimate = estimator.estimate(settings, frozen_layers)
    verdict = advice.offload_verdict(estimator, settings, frozen_layers, limit)
    facts = replace(model_facts(built), partitioned_at_load=None)
    facts = replace(facts, trainable_dtypes=frozenset({"float32"})) if options.trainable_dtype else facts
    if estimate.streamed_bytes:
        estimate, line = _with_streamed_weights(estimate, settings, host)
        assumptions.append(line)
    findings += advice.fit_findings(estimator, settings, estimate, limit, host)
    findings += run_rules(replace(settings, offload_verdict=verdict, model=facts))
    fits = estimate.total <= limit
    return Plan(
        fits=fits and (host is None or estimate.host_bytes <= host),
        **vars(estimate),
        depth=stack.depth,
        smallest_n=next((choice for choice, total in by_n.items() if total <= limit), None),
        gpu_memory_bytes=limit,
        total_parameters=estimator.select(frozen_layers).total_parameters,
        traced=estimator.peaks.failure is None,
        by_n=by_n,
        alternatives=[] if fits else advice.alternatives(estimator, settings, frozen_layers, limit),
        assumptions=assumptions + _assumptions(estimator, settings, frozen_layers, limit, host),
        findings=findings,
    )


def _with_streamed_weights(estimate: Estimate, settings: RunSettings, host: int | None) -> tuple[Estimate, str]:
    copies = estimate.streamed_bytes * (settings.world_size or 1)
    is_pinned = host is None or copies <= PINNABLE_SHARE * host
    place = "pinned on the host" if is_pinned else "read from their files for each visit, as the host cannot pin them"
    line = (
        f"{size(estimate.streamed_bytes)} of frozen weights are {place}; from pinned memory on an H100, a visit needs "
        f"{estimate.visit_tokens:,} tokens to hide its copy"
    )
    staging = STAGING_BUFFERS * STAGING_BYTES * (settings.world_size or 1)
    return replace(estimate, host_bytes=estimate.host_bytes + (copies if is_pinned else staging)), line


def _settings(
    args: Any, keywords: Mapping[str, Any], config: Config | None, gpus: int | None, stage: int | None, seq_len: int
) -> tuple[RunSettings, list[Finding]]:
    for name in keywords.keys() - DEFAULTS.keys():
        raise FreezeError(f"plan_memory has no setting {name!r}.{suggestion(name, DEFAULTS)}")
    args = shlex.split(args) if isinstance(args, str) else args or {}
    given = known_arguments(args)
    settings, findings = from_arguments({**given, **keywords}, None if gpus is None else positive_int(gpus, "gpus"))
    findings += misspelt_flags(args)
    if config is not None:
        settings, more = with_config(settings, config)
        findings += more
    settings = replace(settings, world_size=settings.world_size or torch.cuda.device_count() or 1)
    if stage is not None:
        if stage not in (0, 1, 2, 3):
            raise FreezeError(f"zero_stage is 0, 1, 2 or 3, not {stage!r}.")
        if settings.deepspeed is not None and settings.zero_stage != stage:
            raise FreezeError(f"zero_stage is {stage} and the DeepSpeed config says {settings.zero_stage}. Drop one.")
        if settings.deepspeed is None and stage:
            settings = replace(settings, deepspeed=advice.zero_config(stage))
    positive_int(settings.argument("gradient_accumulation_steps"), "gradient_accumulation_steps")
    if positive_int(settings.argument("per_device_train_batch_size"), "The batch size") * seq_len > MAX_TOKENS:
        raise FreezeError(f"Batch size times seq_len is past the planner's limit of {MAX_TOKENS:,} tokens.")
    return settings, findings


def _build(config: Any, dtype: str | torch.dtype | None, trust: bool) -> tuple[nn.Module, list[str]]:
    name = str(dtype).removeprefix("torch.").lower()
    if dtype is not None and name != "auto" and name not in _DTYPES:
        raise FreezeError(f"dtype cannot be {dtype!r}. Give float32, bfloat16, float16 or auto.")
    origin = "as asked"
    if name not in _DTYPES:
        follows_config = name == "auto" or not is_transformers_4()
        name = str(config.dtype if follows_config and config.dtype else "float32").removeprefix("torch.")
        origin = "as from_pretrained would; --dtype changes it"
    model = build_on_meta(config, trust, _DTYPES.get(name, torch.float32))
    # transformers 5's Trainer switches the key-value cache off; 4's leaves it as the config has it.
    if not is_transformers_4():
        model.config.get_text_config().use_cache = False
    assumptions = [f"{type(model).__name__}, loaded in {name} ({origin})"]
    if getattr(config, "quantization_config", None):
        assumptions.append("the config's quantization is not modelled, so the frozen weights are overstated")
    return model, assumptions


def _exactness_test(source: Path, stored_as: Any) -> ExactnessTest:
    """By a matrix's first rows if they are on this disk, and else by the dtype that the config gives them."""
    files = {tensor.name: tensor.path for tensor in safetensors_in(source)} if source.is_dir() else {}

    def is_exact(name: str, dtype: torch.dtype) -> bool:
        if (key := base_model_name(name)) not in files:
            return dtype == (_DTYPES.get(str(stored_as).removeprefix("torch.")) if stored_as else torch.bfloat16)
        with safe_open(files[key], "pt") as file:
            matrix = file.get_slice(key)
            return is_lossless(matrix[: 1 + SAMPLED_ELEMENTS // math.prod(matrix.get_shape()[1:])], dtype)

    return is_exact


def _assumptions(estimator: Estimator, settings: RunSettings, n: int, limit: int, host: int | None) -> list[str]:
    batch, steps = settings.argument("per_device_train_batch_size"), settings.argument("gradient_accumulation_steps")
    lines = [
        f"{settings.world_size} device(s) with {size(limit)} usable each; engine: {engine_name(settings)}",
        f"batches of {batch} x {estimator.seq_len} text tokens without padding, accumulated {steps} time(s)",
        f"mixed precision: {settings.precision or 'off'}; gradient checkpointing: "
        f"{'on' if settings.checkpointing else 'off'}; optimizer: {settings.argument('optim')}",
        "the model's default attention, and its own loss over all the logits",
        f"host memory: {size(host) if host else 'not checked; give --host_memory'}",
    ]
    if settings.deepspeed == advice.zero_config(settings.zero_stage):
        lines.append('no offload, and DeepSpeed\'s bucket sizes left to Trainer ("auto")')
    if not settings.argument("use_cpu"):
        lines.append(f"overhead is assumed, not measured: {size(CONTEXT_BYTES)} of context and {ALLOCATOR_SHARE:.0%}")
    storage = estimator.storage(settings, n)
    lines += [note.message for note in (*storage.notes, *storage.stream.notes)]
    if estimator.peaks.failure:
        lines.append(f"activations come from a rougher formula, as tracing failed ({estimator.peaks.failure})")
    return lines
