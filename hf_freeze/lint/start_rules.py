"""Rules about a live run's model and arguments, before its first step. Each is a function in RULES."""

import copy
import inspect
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..config.dialect import name_of
from ..engines.tensors import full_shape
from ..findings import Finding, Severity
from ..models import adapters
from ..models.tree import is_within, pretrained_models, trains
from ..text import cause, some

_SPEED_METRICS = ("runtime", "samples_per_second", "steps_per_second", "model_preparation_time")
_SFT_METRICS = ("entropy", "mean_token_accuracy", "num_tokens", "aux_loss")
_LOWER_IS_BETTER = {"loss", "perplexity", "ppl", "nll", "wer", "cer", "mse", "rmse", "mae", "error", "bpb"}
_HIGHER_IS_BETTER = {"accuracy", "acc", "f1", "bleu", "precision", "recall", "auc", "rouge1", "rouge2", "rougel"}
_FEED_FORWARD = {"gate_proj", "up_proj", "down_proj", "gate_up_proj", "w1", "w2", "w3"}


@dataclass(frozen=True)
class StartingRun:
    """What the rules need to know of a Trainer."""

    model: nn.Module
    args: Any  # its TrainingArguments
    total_steps: int | None
    eval_dataset: object
    saves_as_usual: bool  # no subclass has its own way
    adds_no_metrics: bool  # to those that Trainer computes by itself
    is_sft: bool
    layer_paths: Sequence[str]  # none if the layers cannot be found


def unsavable_generation_config(run: StartingRun) -> Iterator[Finding]:
    """save_pretrained refuses a generation config that contradicts itself. It is an error if a checkpoint is due."""
    config = getattr(run.model, "generation_config", None)
    if "" not in pretrained_models(run.model) or config is None or not run.model.can_generate():
        return  # a PeftModel saves none
    try:
        with tempfile.TemporaryDirectory() as folder:
            copy.deepcopy(config).save_pretrained(folder)
    except ValueError as error:
        reasons = " ".join(line.strip("- ") for line in str(error).splitlines() if line.startswith("-"))
        message = f"Every save will fail, as the model's generation config is invalid. {reasons or cause(error)}"
        fix = "Set model.generation_config.do_sample = True, or set the values that are named to None."
        is_proved = run.saves_as_usual and run.args.save_strategy != "no"
        yield Finding("generation-config", "error" if is_proved else "warning", message, fix)


def missing_metric(run: StartingRun) -> Iterator[Finding]:
    """Trainer raises at its first evaluation if that does not give metric_for_best_model."""
    wanted = run.args.metric_for_best_model
    if not wanted or run.args.eval_strategy == "no" or not run.adds_no_metrics:
        return
    prefixes = [f"{name}_" for name in run.eval_dataset] if isinstance(run.eval_dataset, Mapping) else [""]
    computed = [prefix + name for prefix in prefixes for name in ("loss", *_SPEED_METRICS)]
    computed += _SFT_METRICS if run.is_sft else ()
    if wanted.removeprefix("eval_") not in computed:
        message = f"metric_for_best_model is {wanted!r}, which nothing computes, so the first evaluation will fail."
        fix = f"Pass a compute_metrics that returns it, or set metric_for_best_model={computed[0]!r}."
        is_proved = _will_evaluate(run) and not run.is_sft  # a later TRL may log more
        yield Finding("missing-metric", "error" if is_proved else "warning", message, fix)


def _will_evaluate(run: StartingRun) -> bool:
    """Whether an evaluation is sure to come before the run ends."""
    args = run.args
    is_due = args.eval_strategy == "epoch" or args.eval_steps <= (run.total_steps or 0)
    return is_due and not args.eval_delay


def best_model_reversed(run: StartingRun) -> Iterator[Finding]:
    """Trainer takes higher for better unless the metric's name ends in "loss"."""
    args = run.args
    words = set(re.split(r"[^a-z0-9]+", (args.metric_for_best_model or "").lower()))
    is_lower_better, is_higher_better = bool(words & _LOWER_IS_BETTER), bool(words & _HIGHER_IS_BETTER)
    if is_lower_better == is_higher_better or words & {"neg", "negative", "inv", "inverse", "minus"}:
        return
    if args.eval_strategy != "no" and bool(args.greater_is_better) == is_lower_better:
        worst = "highest" if is_lower_better else "lowest"
        message = f"The checkpoint with the {worst} {args.metric_for_best_model!r} will count as the best."
        yield Finding("best-model-reversed", "warning", message, f"Set greater_is_better={is_higher_better}.")


def best_model_unsaved(run: StartingRun) -> Iterator[Finding]:
    """Trainer can load the best model only from a checkpoint, and here none comes before the run's end."""
    args, steps = run.args, run.total_steps
    if not (args.load_best_model_at_end and args.save_strategy == args.eval_strategy == "steps" and steps):
        return
    if 1 <= args.eval_steps < steps <= args.save_steps:
        message = f"No checkpoint comes before the last of {steps} steps, so the last model is kept, and not the best."
        yield Finding(
            "best-model-unsaved", "warning", message, f"Set save_steps to {args.eval_steps:g}, as eval_steps."
        )


def shared_keys_lost(run: StartingRun) -> Iterator[Finding]:
    """Older releases pass keys and values to later layers through the cache. In training there is none."""
    sharing = [module for module in run.model.modules() if getattr(module, "is_kv_shared_layer", False)]
    if sharing and "shared_kv_states" not in inspect.signature(type(sharing[0]).forward).parameters:
        message = (
            "This model's later layers share keys and values, but this transformers does not share them in training. "
            "Another model would train than the one that is served."
        )
        yield Finding("shared-keys", "error", message, "Upgrade transformers.")


def lora_targets_missed(run: StartingRun) -> Iterator[Finding]:
    """PEFT is silent if only some of its targets exist, and fused experts are no modules that a target could name."""
    named = adapters.named_targets(run.model)
    reached = adapters.adapted_paths(run.model)
    unmatched = sorted(name for name in named if not any(f".{path}".endswith(f".{name}") for path in reached))
    wants_feed_forward = any(name.rpartition(".")[2] in _FEED_FORWARD for name in named)
    if wants_feed_forward and _has_fused_experts(run.model) and not adapters.parametrized_by_adapters(run.model):
        message = "LoRA's targets name feed-forward matrices, and reach no expert: those are fused, and are no modules."
        fix = "Name only the attention."
        if key := name_of("target_parameters"):
            fix = f'Set {key} to ["experts.gate_up_proj", "experts.down_proj"], or name only the attention.'
        yield Finding("lora-targets", "warning", message, fix)
    elif unmatched:
        found = some(sorted({path.rpartition(".")[2] for path in reached}), 6)
        message = f"LoRA's targets {some(unmatched, 6)} match nothing in this model. Only {found} have adapters."
        yield Finding("lora-targets", "warning", message, 'Use the names that print(model) shows, or "all-linear".')
    elif adapted := _few_adapted_layers(run, reached):
        message = (
            f"LoRA's targets reach only {adapted} of {len(run.layer_paths)} layers; the others are of other kinds."
        )
        yield Finding("lora-targets", "warning", message, 'Name modules of those layers too, or use "all-linear".')


def _few_adapted_layers(run: StartingRun, reached: list[str]) -> int:
    """How many layers have an adapter, if that is under half and the user has not picked them. Otherwise 0."""
    if adapters.picks_layers(run.model):
        return 0
    layers = map(adapters.base_model_name, run.layer_paths)
    adapted = sum(any(is_within(path, layer) for path in reached) for layer in layers)
    return adapted if 2 * adapted < len(run.layer_paths) else 0


def adapter_frozen(run: StartingRun) -> Iterator[Finding]:
    """PEFT loads an adapter frozen unless it is told otherwise. It is an error if nothing else trains either."""
    if adapters.is_loaded_for_inference(run.model):
        severity: Severity = "warning" if trains(run.model) else "error"
        yield Finding("adapter-frozen", severity, adapters.LOADED_FOR_INFERENCE, adapters.LOAD_FOR_TRAINING)


def _has_fused_experts(model: nn.Module) -> bool:
    return any(len(full_shape(weight)) == 3 and ".experts." in name for name, weight in model.named_parameters())


RULES: list[Callable[[StartingRun], Iterator[Finding]]] = [
    unsavable_generation_config,
    missing_metric,
    best_model_reversed,
    best_model_unsaved,
    shared_keys_lost,
    lora_targets_missed,
    adapter_frozen,
]


def judge_start(run: StartingRun) -> list[Finding]:
    """The findings of every rule."""
    return [finding for rule in RULES for finding in rule(run)]
