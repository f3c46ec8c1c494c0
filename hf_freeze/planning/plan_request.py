"""From plan_memory's keywords and a pasted command to the run that they describe."""

import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import torch

from ..config import commands
from ..config.cards import CARDS, Card, card_like, named_card
from ..config.flag_names import NAMES, our_name
from ..config.flags import FLAGS, take_flags, values_for
from ..config.frameworks import Framework
from ..config.frameworks.framework import FreezeMode
from ..config.model_loading import Loading
from ..config.options import FreezeOptions
from ..config.parsing import positive_int
from ..config.settings import RunSettings
from ..config.sources import Config, from_arguments, misspelt_flags, with_config, zero_config
from ..config.trainer_arguments import DEFAULTS, known_arguments, split_flags
from ..config.values import number
from ..config.words import FlagReader, Flags, as_flags, as_words
from ..findings import Finding, FreezeError
from ..text import some, suggestion
from . import hardware
from .data_lengths import DataLengths
from .memory.optimizer_bytes import refuse_misspelt_optimizer

MAX_TOKENS = 2**24


@dataclass(frozen=True)
class Run:
    """A training run: how the model is loaded, what is frozen, and the Trainer's settings."""

    loading: Loading
    options: FreezeOptions
    settings: RunSettings


class DataFacts(NamedTuple):
    """What the user's data means for a plan."""

    lengths: DataLengths | None = None
    has_new_tokens: bool = False  # so the embedding and the head have to train


@dataclass(frozen=True)
class Request:
    """The run to plan, and what was noticed while reading its description."""

    run: Run
    seq_len: int
    total_tokens: int | None
    card: Card
    framework: Framework
    flags: Flags  # all that the user wrote
    findings: list[Finding]
    without_bearing: list[str]  # flags that do not change a step's memory
    implied: list[str]  # the framework's defaults, as flags
    unknown: list[str]  # flags that are in none of our lists
    own_options: FreezeOptions  # the run's, without the framework's own freezing
    data: DataFacts = DataFacts()

    @property
    def epochs(self) -> float:
        """How often the run goes through its data."""
        return number(FlagReader(self.flags).text("num_train_epochs")) or self.framework.epochs

    def samples_in_an_epoch(self) -> float | None:
        """How many the data gives, if that is known."""
        samples = self.data.lengths.samples(self.seq_len) if self.data.lengths else None
        given = FlagReader(self.flags)
        most = number(given.text("max_samples") or given.text("max_train_samples"))
        return min(samples, most) if samples and most else samples

    @property
    def has_own_rate(self) -> bool:
        """Whether the user has chosen the learning rate."""
        return "learning_rate" in self.flags

    @property
    def has_own_batch_size(self) -> bool:
        """Whether the user has chosen anything that sets the samples of a step, or the number of steps."""
        names = {"per_device_train_batch_size", "gradient_accumulation_steps", "batch_size", "max_steps"}
        return any(our_name(name) in names for name in self.flags)


def read_request(
    args: Any,
    keywords: Mapping[str, Any],
    config: Config | None,
    stage: int | None,
    framework: Framework | None,
    depth: Callable[[], int],
) -> Request:
    """Read a run from `args` (a TrainingArguments, a dict or flags) and from keywords, which win over `args`.

    `depth` gives the number of the model's layers.
    """
    freeze_keywords = {item.name: keywords[item.name] for item in fields(FreezeOptions) if item.name in keywords}
    other_keywords = {}
    for name, value in keywords.items():
        if name not in freeze_keywords and value not in (None, ()):
            other_keywords[name] = value
    asked_length = positive_int(freeze_keywords.pop("seq_len"), "seq_len")
    total_tokens = _parse_total_tokens(other_keywords.pop("total_tokens", None))
    _refuse_unknown_keywords(other_keywords)

    if isinstance(args, str):
        args = shlex.split(args)
    elif not args:
        args = {}
    # `arguments` are Trainer's, where they came as Python values. All else is read as flags.
    if isinstance(args, (list, tuple)):
        freeze_flags, words = take_flags(args)
        arguments = known_arguments(other_keywords)
    else:
        freeze_flags, words = take_flags(_as_command_line(args))
        arguments = known_arguments(args) | known_arguments(other_keywords)
    flags = {}
    for name, values in split_flags(words):
        if name not in arguments and name not in other_keywords:
            flags[name] = values
    flags |= as_flags({name: value for name, value in other_keywords.items() if name not in arguments})
    flags |= as_flags({name: value for name, value in arguments.items() if value not in ("", {})})
    command = commands.read_command(flags, framework=framework)

    freeze_values = {**values_for(FreezeOptions, freeze_flags), **freeze_keywords}
    options = own_options = FreezeOptions(**{"n": 0, **freeze_values})
    if mode := command.freeze_mode:
        own_options = replace(own_options, keep=(*own_options.keep, *mode.extra_modules))
        options = _with_freeze_mode(own_options, mode, depth, has_own_n="n" in freeze_values)
    lengths = {name: value for name, value in command.lengths.items() if name not in command.implied}
    seq_len = max(asked_length, options.seq_len or 0, *lengths.values())
    settings, findings = _read_settings(command, command.arguments | arguments, config, stage)
    batch_size = positive_int(settings.argument("per_device_train_batch_size"), "The batch size")
    if batch_size * seq_len > MAX_TOKENS:
        raise FreezeError(f"Batch size times seq_len is past the planner's limit of {MAX_TOKENS:,} tokens.")
    card = named_card(freeze_values.get("gpu_memory"))
    settings = replace(settings, old_gpu=_is_for_old_gpu(card, options, settings))
    card = card or (card_like(options.gpu_memory) if options.gpu_memory else hardware.card_here(None))

    findings += _shorter_length_findings(lengths, seq_len)
    findings += _unknown_flag_findings(command)
    findings += misspelt_flags(args)
    run = Run(command.loading, options, settings)
    ours = {name: getattr(freeze_flags, name) for name in FLAGS if _is_set(freeze_flags, name)}
    implied = as_words({name: values for name, values in command.implied.items() if name != "seq_len"})
    all_flags = {**flags, **as_flags(ours)}
    return Request(
        run=run,
        seq_len=seq_len,
        total_tokens=total_tokens,
        card=card,
        framework=command.framework,
        flags=all_flags,
        findings=findings,
        without_bearing=command.harmless,
        implied=implied,
        unknown=command.unknown,
        own_options=own_options,
    )


def _with_freeze_mode(
    options: FreezeOptions, mode: FreezeMode, depth: Callable[[], int], has_own_n: bool
) -> FreezeOptions:
    """Return options that freeze what the framework's own mode does."""
    if mode.has_masters:
        options = replace(options, trainable_dtype="float32")
    if 0 < mode.layers < depth() and not mode.modules:
        n = options.n if has_own_n else -mode.layers
        return replace(options, n=n, also=(*options.also, "lm_head"))
    first, last = (max(0, depth() - mode.layers), depth() - 1) if mode.layers > 0 else (0, -mode.layers - 1)
    in_layers = [f"{first}-{last}.{module}" for module in mode.modules or ("*",)]
    return replace(options, n=options.n if has_own_n else first, also=("*",), keep=(*options.keep, *in_layers))


def _is_set(freeze_flags: Any, name: str) -> bool:
    return getattr(freeze_flags, name) not in (None, FLAGS[name].option.default)


def _parse_total_tokens(given: object) -> int | None:
    """Parse a count that may be written as 5e7."""
    if given is None:
        return None
    value = number(given)
    return positive_int(int(value) if value else given, "total_tokens")


def _refuse_unknown_keywords(keywords: Mapping[str, Any]) -> None:
    known = [*DEFAULTS, *NAMES]
    for name in keywords:
        if name not in known:
            raise FreezeError(f"plan_memory has no setting {name!r}.{suggestion(name, known)}")


def _as_command_line(args: object) -> list[str]:
    """Spell a dict as flags. Of a TrainingArguments, only our own fields are spelt."""
    if not isinstance(args, Mapping):
        args = {name: getattr(args, name, None) for name in FLAGS}
    return as_words(as_flags(args))


def _is_for_old_gpu(named: Card | None, options: FreezeOptions, settings: RunSettings) -> bool:
    """Whether to plan for a GPU from before Ampere, which has no bf16 and no flash attention.

    If no GPU is given, this machine's decides. One that is given by its size counts as old if that is a T4's and bf16
    is off.
    """
    if options.gpu_memory is None:
        return torch.cuda.is_available() and hardware.is_old_gpu(torch.device("cuda"))
    return options.gpu_memory == CARDS["T4"].usable_bytes and (named is not None or settings.precision != "bf16")


def _shorter_length_findings(lengths: Mapping[str, int], seq_len: int) -> list[Finding]:
    shorter = [f"--{name} {value}" for name, value in lengths.items() if value < seq_len]
    if not shorter:
        return []
    return [Finding("two-lengths", "note", f"The plan is for {seq_len} tokens, though {some(shorter)} is less.")]


def _unknown_flag_findings(command: commands.Command) -> list[Finding]:
    if not command.unknown:
        return []
    message = f"Not understood, and so left out of the plan: {some(command.unknown, 30)}."
    return [Finding("not-understood", "warning", message, "For a verdict, leave out those that take no memory.")]


def _read_settings(
    command: commands.Command, arguments: Mapping[str, Any], config: Config | None, stage: int | None
) -> tuple[RunSettings, list[Finding]]:
    """Combine Trainer's arguments, the engine's config and the ZeRO stage into checked settings."""
    settings, findings = from_arguments(arguments, command.gpus)
    settings = replace(
        settings,
        ranks_per_machine=command.ranks_per_machine,
        task=command.task,
        eval_batch_size=command.eval_batch_size,
        padded=command.padded,
        chunked_loss=command.chunked_loss,
        not_modelled=tuple(command.not_modelled),
    )
    if config is not None:
        settings, config_findings = with_config(settings, config)
        findings += config_findings
    settings = replace(settings, world_size=settings.world_size or torch.cuda.device_count() or 1)
    if stage is not None:
        settings = _with_zero_stage(settings, stage)
    refuse_misspelt_optimizer(settings.argument("optim"))
    positive_int(settings.argument("gradient_accumulation_steps"), "gradient_accumulation_steps")
    return settings, findings


def _with_zero_stage(settings: RunSettings, stage: int) -> RunSettings:
    """Add a DeepSpeed config for this stage, or check the stage against the config that there is."""
    if stage not in (0, 1, 2, 3):
        raise FreezeError(f"zero_stage is 0, 1, 2 or 3, not {stage!r}.")
    if settings.deepspeed is not None and settings.zero_stage != stage:
        raise FreezeError(f"zero_stage is {stage} and the DeepSpeed config says {settings.zero_stage}. Drop one.")
    if settings.deepspeed is None and stage:
        return replace(settings, deepspeed=zero_config(stage))
    return settings
