"""Running the lint rules, on config files or on a live run, and reporting what they find."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..config.dialect import Dialect, option, speaking
from ..config.files import ConfigFile
from ..config.flags import FreezeFlags, options_from, take_flags
from ..config.jobs import Job, is_job, read_job
from ..config.options import LintOptions, any_keeps_small_updates
from ..config.parsing import Patterns
from ..config.settings import RunSettings, SettingsAndFindings
from ..config.sources import Config, from_arguments, load, with_config
from ..config.trainer_arguments import known_arguments
from ..config.words import as_flags, as_words
from ..findings import Finding, tell
from . import memory_rules, refusal_rules, result_rules, schedule_rules
from .job_settings import settings_of

if TYPE_CHECKING:
    from torch import nn

Rule = Callable[[RunSettings], Iterator[Finding]]

# The errors that stop a run. For the others Trainer and DeepSpeed stop at once, and know best what they accept.
_RUINOUS_CODES = """fp16-weights generation-config missing-metric adapter-frozen shared-keys shifted-labels
    new-tokens-frozen twin-tokens lost-in-save resume-ignored""".split()


def _collect_rules() -> list[Rule]:
    """Return every public generator function of the rule modules."""
    rules: list[Rule] = []
    for module in (result_rules, refusal_rules, memory_rules, schedule_rules):
        for name, value in vars(module).items():
            if inspect.isgeneratorfunction(value) and not name.startswith("_"):
                rules.append(value)
    return rules


RULES = _collect_rules()


def run_rules(settings: RunSettings) -> list[Finding]:
    """Return the findings of every rule."""
    findings: list[Finding] = []
    for rule in RULES:
        findings += rule(settings)
    return findings


def lint_config(
    *configs: Config | Any,
    args: Any = None,
    model: "nn.Module | None" = None,
    world_size: int | None = None,
    ignore: Patterns = (),
) -> list[Finding]:
    """Return the findings on DeepSpeed, FSDP or accelerate configs (paths or dicts), each judged as a run of its own.

    A job's own YAML or JSON may be among them, and then gives them their arguments.
    `args` is a TrainingArguments (which may also come first), a dict of its fields, or a list of flags.
    """
    ignored = _parse_codes(ignore)
    if args is None and configs and not isinstance(configs[0], (str, os.PathLike, Mapping)):
        args = configs[0]
        configs = configs[1:]
    world_size = world_size or getattr(args, "world_size", None)

    files = [load(config) for config in configs]
    jobs = [read_job(file) for file in files if is_job(file)]
    engine_files = [file for file in files if not is_job(file)]
    runs = _runs_described_by(jobs, args, world_size)
    for job in jobs:
        ignored |= _parse_codes(job.flags.get("freeze_lint_ignore"))

    findings = []
    for index, (settings, reading_findings) in enumerate(runs):
        if model is not None:
            from .observed import model_facts  # imports torch

            asked = options_from(_our_flags(jobs[index] if jobs else None, args))
            settings = replace(settings, model=model_facts(model, any_keeps_small_updates(asked)))
        findings += reading_findings
        with speaking(Dialect(jobs[index].framework, has_job_file=True)) if jobs else nullcontext():
            findings += _lint_with_each_engine(settings, engine_files)
    without_repeats = dict.fromkeys(findings)
    return [finding for finding in without_repeats if finding.code not in ignored]


def _our_flags(job: Job | None, args: object) -> Any:
    """Return the FreezeFlags that a job and the arguments give."""
    if isinstance(args, FreezeFlags):
        return args
    words = as_words(as_flags(args)) if isinstance(args, Mapping) else _as_command_line(args)
    flags, _other_words = take_flags(job.before(words) if job else words)
    return flags


def _parse_codes(codes: Patterns) -> set[str]:
    """Return the lint codes as a set, refusing any that no rule has."""
    return set(LintOptions(codes).ignore)  # type: ignore[arg-type]


def _runs_described_by(jobs: list[Job], args: object, world_size: int | None) -> list[SettingsAndFindings]:
    """Return the settings of each job, overridden by `args`. With no job, return those of `args` alone."""
    if not jobs:
        return [from_arguments(args, world_size)]
    overrides = _as_command_line(args)
    return [settings_of(job, overrides, world_size) for job in jobs]


def _as_command_line(args: object) -> list[str]:
    """Convert a TrainingArguments or a dict of its fields to command-line words. A list of flags is only copied."""
    if isinstance(args, (list, tuple)):
        return list(args)
    return as_words(as_flags(known_arguments(args)))


def _lint_with_each_engine(settings: RunSettings, engine_files: list[ConfigFile]) -> list[Finding]:
    """Run the rules once for each DeepSpeed, FSDP or accelerate file, with that file added to the settings.

    They also run on the settings as given, if there is no such file or the settings already have a DeepSpeed config.
    """
    variants = [with_config(settings, file) for file in engine_files]
    findings = []
    if not engine_files or settings.deepspeed is not None:
        findings += run_rules(settings)
    for variant, reading_findings in variants:
        findings += reading_findings
        findings += run_rules(replace(variant, is_launcher_known=True))
    return findings


def tell_findings(findings: list[Finding], options: LintOptions) -> bool:
    """Show a live run's findings, and raise for those that stop it. Return whether any was shown."""
    findings = [finding for finding in findings if finding.code not in options.ignore]
    stopping = []
    for finding in findings:
        if _stops_the_run(finding, options):
            stopping.append(replace(finding, severity="error"))
        else:
            tell(finding, stop=False)  # only shown, even if it is an error
    codes = sorted({finding.code for finding in stopping})
    how_to_ignore = option(f"LintConfig(ignore={codes})", freeze_lint_ignore=",".join(codes))
    heading = f"The run is stopped. To go on, use {how_to_ignore}."
    tell(*stopping, heading=heading)  # raises them as one FreezeError; does nothing if there are none
    return bool(findings)


def _stops_the_run(finding: Finding, options: LintOptions) -> bool:
    """Whether a finding raises: any error or warning in strict mode, and otherwise only an error in _RUINOUS_CODES."""
    if options.strict:
        return finding.severity != "note"
    return finding.severity == "error" and finding.code in _RUINOUS_CODES
