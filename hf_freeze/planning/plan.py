"""`plan_memory`: whether a run fits its machine, and the best runs that do."""

import os
import shutil
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import torch

from ..config.dialect import Dialect, setting, speaking
from ..config.frameworks import Framework
from ..config.parsing import Amount, Patterns, parse_size, parse_speed, split_names
from ..config.settings import RunSettings
from ..config.sources import Config
from ..findings import Finding, FreezeError
from ..lint.check import run_rules
from ..lint.observed import model_facts
from ..models.meta import load_config
from ..text import size
from . import auto, fit_advice, hardware
from .assumptions import list_assumptions
from .fitting import Fit, Trial
from .memory.activation_peak import Trace
from .memory.memory_estimate import Estimator
from .memory.quantized_bytes import can_stream
from .memory.run_memory import Estimate
from .near_miss import shorter_length_finding
from .plan_request import DataFacts, Request, read_request
from .planned_model import ModelSource
from .recipes.alternatives import Alternative, alternatives
from .recipes.candidates import Candidate
from .recipes.learning_rates import training_method
from .recipes.recipe import Recipe, name_of_recipe, recipe_of
from .recipes.recipe_search import RecipeSearch
from .times.reported_times import Timing, timing_of
from .times.step_time import predict_speed
from .tracing import trace_process


@dataclass(frozen=True)
class Plan(Timing, Estimate):
    """The result of `plan_memory`. Sizes are bytes on each device, but for the host's and the checkpoint's."""

    fits: bool
    depth: int
    smallest_n: int | None
    gpu_memory_bytes: int
    total_parameters: int
    traced: bool
    by_n: dict[int, int]  # tensors and overhead together, for each number of frozen layers
    alternatives: list[Alternative]
    assumptions: list[str]
    findings: list[Finding]
    recipes: list[Recipe]
    not_modelled: list[str]  # with any, `fits` is no verdict
    card: str  # whose rates the times are for
    framework: str  # that the run was read as
    task: str
    _gpus: int = field(repr=False)  # on each machine
    _all_gpus: int = field(repr=False)
    _method: str = field(repr=False)  # words for how the run trains

    def to_dict(self) -> dict[str, Any]:
        """Return the plan as plain dicts and lists."""
        return asdict(self, dict_factory=lambda items: {name: value for name, value in items if name[0] != "_"})


class CommandLine(NamedTuple):
    """What `hf-freeze plan` adds to the public arguments of `plan_memory`."""

    trace: Trace
    framework: Framework | None = None  # in place of the one that the flags look written for
    has_job_file: bool = False
    wants_recipes: bool = False  # even for a run that is fine as it is
    data: DataFacts = DataFacts()


def plan_memory(
    model: str | os.PathLike[str],
    *,
    seq_len: int,
    gpus: int | None = None,
    host_memory: str | int | None = None,
    disk: str | int | None = None,
    disk_speed: str | float | None = None,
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
    command = keywords.pop("_command", CommandLine(trace_process.shared.trace))
    keywords.update(seq_len=seq_len, gpus=gpus, dtype=dtype, lora_rank=lora_rank)
    if n is not None:
        keywords["n"] = n
    if lora_rank is not None:
        keywords["lora_targets"] = split_names(lora_targets, "lora_targets")

    def depth() -> int:
        return int(load_config(os.fspath(model), trust_remote_code).get_text_config().num_hidden_layers)

    request = replace(read_request(args, keywords, config, zero_stage, command.framework, depth), data=command.data)
    options = request.run.options
    machine = _machine(request, host_memory, disk)
    if disk_speed is not None:
        machine = replace(machine, disk_speed=parse_speed(disk_speed, "disk_speed"))
    source = ModelSource(os.fspath(model), trust_remote_code, options, request.seq_len, machine, command.trace)
    with speaking(Dialect(request.framework, command.has_job_file)):
        return _make_plan(request, source, command.wants_recipes)


def _make_plan(request: Request, source: ModelSource, wants_recipes: bool) -> Plan:
    """Estimate the requested run, and add findings, alternatives and, unless it is fine as it is, better recipes."""
    run, machine = request.run, source.machine
    settings = run.settings
    estimator = source.estimator(run.loading)
    if run.options.stream_weights and not can_stream(estimator.quantization):
        raise FreezeError(
            "stream_weights cannot move weights that are quantized this way, only bitsandbytes' 4-bit ones."
        )

    if request.data.has_new_tokens and run.loading.lora_rank is None:  # the run itself will let them train
        estimator = estimator.with_options(keep=(*run.options.keep, *source.token_modules))

    n, train_every = auto.choose(Trial(estimator, settings, 0, machine, source))
    estimator = estimator.with_options(train_every=train_every)
    by_n = {choice: estimator.estimate(settings, choice).total for choice in estimator.choices()}
    trial = Trial(estimator, settings, n, machine, source)
    estimate, streaming = trial.estimate, trial.streaming

    speed = predict_speed(machine, estimator, settings, estimate, streaming, request.data.lengths)
    is_plain = n == 0 and train_every == 1 and not (streaming or settings.offloaded("optimizer"))
    search = RecipeSearch(source, request)
    candidates = search.best() if wants_recipes or not (is_plain and trial.fit is Fit.WELL) else []
    recipes = [recipe_of(candidate, training_method(estimator, n)) for candidate in candidates]

    findings = list(request.findings)
    findings += fit_advice.fit_findings(trial, lambda: _recommend(recipes, search))
    if estimator.not_modelled(settings) == request.unknown:  # which have a finding of their own
        findings = [finding for finding in findings if finding.code != "not-modelled"]
    findings += _disk_findings(source, estimator, estimate)
    findings += _near_miss_findings(trial, search, candidates)
    return Plan(
        **vars(estimate),
        **vars(timing_of(speed, request, settings)),
        fits=trial.fit is not Fit.NO,
        depth=estimator.selector.stack.depth,
        smallest_n=auto.smallest_n(trial),
        gpu_memory_bytes=machine.gpu,
        total_parameters=estimator.select(n).total_parameters,
        traced=estimator.peaks.failure is None,
        by_n=by_n,
        alternatives=alternatives(trial) if trial.on_gpu is Fit.NO else [],
        assumptions=list_assumptions(request, source, estimator, estimate, streaming, speed),
        findings=findings + _lint_findings(estimator, settings, n, machine.gpu),
        recipes=recipes,
        not_modelled=estimator.not_modelled(settings),
        card=machine.card.name,
        framework=request.framework.key,
        task=settings.task.name,
        _gpus=settings.ranks_per_machine or settings.world_size or 1,
        _all_gpus=settings.world_size or 1,
        _method=_method_in_words(trial),
    )


def _method_in_words(trial: Trial) -> str:
    loading = trial.estimator.loading
    if loading.lora_rank is not None:
        return "QLoRA" if loading.bits else "LoRA"
    is_full = not trial.estimator.select(trial.n).frozen
    return f"{'full tuning' if is_full else 'whole layers'} in {loading.dtype}"


def _near_miss_findings(own: Trial, search: RecipeSearch, shown: list[Candidate]) -> list[Finding]:
    """Offer a shorter length for the user's own run, or else for the best recipe that nearly fits with no streaming."""
    lengths = search.request.data.lengths
    finding = None if own.estimator.not_modelled(own.settings) else shorter_length_finding("This run", own, lengths)
    resident = [candidate.quality for candidate in shown if not candidate.draft.streams]
    better = [miss for miss in search.near_misses if all(miss.quality < quality for quality in resident)]
    if better and not finding:
        best = min(better, key=lambda miss: miss.quality)
        name = name_of_recipe(best)
        finding = shorter_length_finding(f"With no streaming, {name}", best.trial, lengths)
    return [finding] if finding else []


def _machine(request: Request, host: str | int | None, disk: str | int | None) -> hardware.Machine:
    """Return the machine to plan for. Sizes that are not given are this machine's, unless a GPU is named."""
    options = request.run.options
    gpu_bytes = hardware.memory_limit(options.gpu_memory, torch.cuda.is_available())
    if options.gpu_memory is None and request.run.settings.argument("use_cpu"):
        gpu_bytes = hardware.host_memory()
    if gpu_bytes is None:
        raise FreezeError(
            "There is no GPU here to measure. Say what the run will have, such as --gpu_memory 80GB, or give --use_cpu."
        )
    is_this_machine = options.gpu_memory is None
    host_bytes = disk_bytes = None
    if host is not None:
        host_bytes = parse_size(host, "host_memory")
    elif is_this_machine:
        host_bytes = hardware.host_memory()
    if disk is not None:
        disk_bytes = parse_size(disk, "disk")
    elif is_this_machine:
        disk_bytes = shutil.disk_usage(".").free
    return hardware.Machine(gpu_bytes, request.card, host_bytes, disk_bytes)


def _recommend(recipes: list[Recipe], search: RecipeSearch) -> str:
    """Word the fix for a run that does not fit."""
    if not recipes:
        return f"No recipe fits this machine either. {search.obstacle()}"
    return f"The best recipe that fits is {recipes[0].name}: {recipes[0].flags}"


def _disk_findings(source: ModelSource, estimator: Estimator, estimate: Estimate) -> list[Finding]:
    disk = source.machine.disk
    if not disk:
        return []
    needed = source.disk_bytes(estimator, estimate)
    if needed <= disk:
        return []
    message = f"The model, its checkpoints and the final save take {size(needed)}, of {size(disk)}."
    return [
        Finding(
            "disk-space",
            "warning",
            message,
            f"Pass {setting(freeze_slim_checkpoints=True)} or {setting(save_only_model=True)}.",
        )
    ]


def _lint_findings(estimator: Estimator, settings: RunSettings, n: int, limit: int) -> list[Finding]:
    """Run the configuration rules on the planned run, with the facts that the model would have once loaded."""
    facts = replace(model_facts(estimator.model, estimator.options.keeps_small_updates), partitioned_at_load=None)
    if estimator.options.trainable_dtype:
        facts = replace(facts, trainable_dtypes=frozenset({"float32"}))
    verdict = fit_advice.offload_verdict(estimator, settings, n, limit)
    return run_rules(replace(settings, offload_verdict=verdict, model=facts))
