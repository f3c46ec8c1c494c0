"""What the words after `hf-freeze plan` ask to plan: the model or the job, its framework, its length and its data."""

import argparse
import os
import re
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from ..config.commands import Command, read_command
from ..config.files import MAX_BYTES, read_config
from ..config.flag_names import LENGTHS, our_name
from ..config.flags import misspelt_flag, take_flags
from ..config.frameworks import FRAMEWORKS, TRAINER, TRL, Framework, Keys, framework_of
from ..config.jobs import SUFFIXES, Job, is_job, read_job
from ..config.model_loading import method_of
from ..config.parsing import switch
from ..config.trainer_arguments import split_flags
from ..config.words import FlagReader, Flags, as_flags, as_words
from ..findings import Finding, FreezeError
from .output import Parser

if TYPE_CHECKING:
    from ..planning.jobs.training_data import TrainingData

_KEY_VALUE = re.compile(r"\w+=")  # the start of a word such as cutoff_len=4096
_OF_THE_MACHINE = {*LENGTHS, "model", "gpus", "nproc_per_node", "nnodes", "use_cpu"}


@dataclass(frozen=True)
class Source:
    """What the user gave `hf-freeze plan`."""

    job: Job | None
    typed: Flags  # after the model or the job
    words: list[str]  # of the whole run
    model: str
    framework: Framework
    is_model_alone: bool  # so there is no run of the user's to judge
    seq_len: int = 0
    data: "TrainingData | None" = None
    is_data_new: bool = False  # --data gave it, and not the job
    task_keys: Keys | None = None  # that the data asks for
    absent_data: str | None = None  # that the job names
    findings: tuple[Finding, ...] = ()

    @property
    def trusts_code(self) -> bool:
        return "trust_remote_code" in self.typed

    @property
    def flags(self) -> Flags:
        return dict(split_flags(self.words))

    @property
    def uses_our_chat_format(self) -> bool:
        """Whether the data's chats will be written out as we have worked out, and not as the user's keys say."""
        if self.data is None or self.data.chat is None:
            return False
        return self.is_data_new or self.data.has_the_frameworks_columns


def read_source(parser: Parser, options: argparse.Namespace, words: list[str]) -> Source:
    """Return what is to be planned."""
    model_or_job = _positional_argument(words)
    if model_or_job:
        words.remove(model_or_job)
    if options.config:
        job: Job | None = read_job(read_config(Path(options.config)))
        named_model = model_or_job
    else:
        job = _read_if_job(model_or_job)
        named_model = None if job else model_or_job
    typed = _overrides_as_flags(words)
    typed_flags = dict(split_flags(typed))
    words = job.before(typed) if job else typed

    freeze_flags, other_words = take_flags(words)
    flags = dict(split_flags(other_words))
    has_run_flags = options.zero_stage or options.config_file or set(map(our_name, typed_flags)) - _OF_THE_MACHINE
    is_model_alone = job is None and bool(options.write or not has_run_flags)
    detected = framework_of(flags)
    framework = _framework(detected, job, options, is_model_alone)
    if job is None and detected is TRAINER and "method" in framework.defaults:
        # The framework's own default would narrow the recipes down to LoRA, or overrule the LoRA that was typed.
        method = {str(framework.spelling("method")): [method_of(FlagReader(flags))]}
        flags, words = flags | method, words + as_words(method)
    if job is None and is_model_alone and "num_train_epochs" not in FlagReader(flags):
        words = words + as_words(as_flags(framework.spell({"num_train_epochs": 1})))  # as a new job will have
    command = read_command(flags, framework=framework)
    for flag in command.unknown:
        if intended := misspelt_flag(flag.removeprefix("--")):
            raise FreezeError(f"{flag} is not a flag. Did you mean {intended!r}?")
    model = named_model or command.model
    origin = job.file.name if job else "The command"
    if not model:
        parser.error(f"{origin} does not say the model: name it first, and give --seq_len or --data")
    if switch(options.trust_remote_code, "--trust_remote_code"):
        typed_flags["trust_remote_code"] = []

    source = _with_data(Source(job, typed_flags, words, model, framework, is_model_alone), options.data)
    seq_len = _longest_sequence(source, command, freeze_flags.freeze_seq_len)
    if not seq_len:
        parser.error(f"{origin} does not say the longest sequence: give --seq_len or --data")
    return _with_evaluation(replace(source, seq_len=int(seq_len)), command)


def _with_evaluation(source: Source, command: Command) -> Source:
    """Have the plan count the evaluation that a job for new data will get, a sample at a time."""
    if not source.is_data_new or command.eval_batch_size:
        return source
    keys = source.framework.spell({"eval_strategy": "steps", "per_device_eval_batch_size": 1})
    missing = {key: value for key, value in keys.items() if key not in source.flags}
    return replace(source, words=source.words + as_words(as_flags(missing)))


def _framework(detected: Framework, job: Job | None, options: argparse.Namespace, is_model_alone: bool) -> Framework:
    """Return the framework that --for names, or else the one that the job or the flags are written for."""
    named = FRAMEWORKS.get(vars(options)["for"])
    if named and job and detected not in (named, TRAINER) and named is not TRAINER:
        raise FreezeError(
            f"{job.file.name} is written for {detected.name}, and --for does not convert a job. "
            f"To get one for {named.name}, name the model in its place."
        )
    if named is None and detected is TRAINER and is_model_alone and (options.write or options.data):
        if options.write and options.recipe is not None:
            raise FreezeError("Each framework has its own recipes, so --recipe needs --for. Plan with that first.")
        return TRL  # which needs no script
    return named or detected


def _with_data(source: Source, name: str | None) -> Source:
    """Add the data that --data names, or else that the run names. The latter may be left unread, with a note."""
    from ..data.files.row_source import place_named

    given = FlagReader(source.flags)
    place = source.framework.named_data(given) if name is None else place_named(name)
    if place is None:
        return source

    from ..data.files.data_sample import read_sample
    from ..data.files.text_format import text_format_of
    from ..planning.jobs.training_data import TrainingData

    try:
        sample, text = read_sample(place), text_format_of(source.model, source.trusts_code)
        data = TrainingData(sample, text, source.framework, given, is_new=name is not None)
        task_keys = data.task_keys(given)
    except FreezeError as error:
        if name is not None:
            raise
        if not os.path.exists(place.path):  # a plan is often made on another machine
            return replace(source, absent_data=place.path)
        return replace(source, findings=(Finding("not-checked", "note", f"The data was not read. {error}"),))
    words = source.words + as_words(as_flags(task_keys))
    return replace(source, words=words, data=data, is_data_new=name is not None, task_keys=task_keys)


def _longest_sequence(source: Source, command: Command, of_our_flag: int | None) -> int | None:
    """Return the user's own, or that which new data asks for, or the framework's default, or that of the job's data."""
    own = max((length for name, length in command.lengths.items() if name not in command.implied), default=of_our_flag)
    is_null = source.job is not None and any(source.job.file.data.get(name, 0) is None for name in LENGTHS)
    default = None if is_null and source.framework.cuts_nothing_at_null else command.lengths.get("seq_len")
    if source.data is None:
        return own or default
    suitable = source.data.lengths.suitable_length(source.data.text.longest_sequence)
    if source.is_data_new or source.job is None:
        return own or suitable
    return own or default or max(suitable, *source.data.lengths.tokens)


def _positional_argument(words: list[str]) -> str | None:
    """The MODEL or JOB among the words, if there is one.

    It may follow flags of ours, but not Trainer's, because we cannot know how many values each of those takes.
    """
    # This parser only strips the flags that are known to take one value. MODEL or JOB is then the first word left.
    parser = Parser("plan", None, json=False)
    for name in (*LENGTHS, "gpus", "num_processes", "nproc_per_node", "dtype", "torch_dtype", "lora_rank", "lora_r"):
        parser.flag(name)
    _, without_freeze_flags = take_flags(words)
    _, rest = parser.parse_known_args(without_freeze_flags)
    if rest and not rest[0].startswith("-"):
        return rest[0]
    return None


def _overrides_as_flags(words: list[str]) -> list[str]:
    """Respell the leading key=value words, which LLaMA-Factory takes after its file, as --key=value."""
    overrides = list(takewhile(_KEY_VALUE.match, words))
    flags = [f"--{word}" for word in overrides]
    return flags + words[len(overrides) :]


def _read_if_job(name: str | None) -> Job | None:
    """Read the job file that `name` names. Return None if it names a model."""
    path = Path(name or "")
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        return None
    if suffix != ".json":
        return read_job(read_config(path))
    # A JSON file may also be a model's config.json, which can be larger than any job.
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        return None
    file = read_config(path)
    return read_job(file) if is_job(file) else None
