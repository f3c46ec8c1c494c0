"""Running the rules."""

import inspect
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..config.commands import as_flags, as_words
from ..config.jobs import is_job, read_job
from ..config.options import LintOptions
from ..config.parsing import Patterns
from ..config.settings import RunSettings, known_arguments
from ..config.sources import Config, from_arguments, load, with_config
from ..findings import Finding, tell
from . import memory_rules, refusal_rules, result_rules, schedule_rules
from .job_settings import settings_of

# Every public generator in these modules is a rule: it takes the settings, and yields findings.
_MODULES = (result_rules, refusal_rules, memory_rules, schedule_rules)
RULES = [rule for module in _MODULES for rule in vars(module).values() if inspect.isgeneratorfunction(rule)]
RULES = [rule for rule in RULES if not rule.__name__.startswith("_")]
# Trainer and DeepSpeed stop for the other errors themselves, and theirs is the last word on what they accept.
_RUINOUS = ("fp16-weights",)


def lint_config(
    *configs: Config | Any, args: Any = None, model: Any = None, world_size: int | None = None, ignore: Patterns = ()
) -> list[Finding]:
    """Findings on DeepSpeed, FSDP or accelerate configs (paths or dicts), each judged as a run of its own.

    A job's own YAML or JSON may be among them, and then gives them their arguments.
    `args` is a TrainingArguments (which may also come first), a dict of its fields, or a list of flags.
    """
    ignored = set(LintOptions(ignore).ignore)  # type: ignore[arg-type]
    if args is None and configs and not isinstance(configs[0], (str, os.PathLike, Mapping)):
        args, configs = configs[0], configs[1:]
    files, world_size = list(map(load, configs)), world_size or getattr(args, "world_size", None)
    jobs, engines = [read_job(file) for file in files if is_job(file)], [file for file in files if not is_job(file)]
    typed = args if isinstance(args, (list, tuple)) or not jobs else as_words(as_flags(known_arguments(args or {})))
    bases = [settings_of(job, typed, world_size) for job in jobs] or [from_arguments(args, world_size)]
    for job in jobs:
        ignored |= set(LintOptions(job.flags.get("freeze_lint_ignore")).ignore)  # type: ignore[arg-type]
    findings = []
    for base, from_reading in bases:
        if model is not None:
            from .observed import model_facts

            base = replace(base, model=model_facts(model))
        described = [with_config(base, file) for file in engines]
        if not engines or base.deepspeed is not None:
            described.insert(0, (base, []))
        findings += from_reading + [finding for settings, more in described for finding in more + run_rules(settings)]
    return [finding for finding in dict.fromkeys(findings) if finding.code not in ignored]


def tell_findings(findings: list[Finding], options: LintOptions) -> bool:
    """In a run: show them, or stop it. False if there was none."""
    findings = [finding for finding in findings if finding.code not in options.ignore]
    ruinous = [finding for finding in findings if finding.severity == "error" and finding.code in _RUINOUS]
    stopping = [finding for finding in findings if finding.severity != "note"] if options.strict else ruinous
    tell(*(finding for finding in findings if finding not in stopping), stop=False)
    codes = sorted({finding.code for finding in stopping})
    heading = f"Stopped before training. To go on, use LintConfig(ignore={codes}) or --freeze_lint_ignore."
    tell(*(replace(finding, severity="error") for finding in stopping), heading=heading)
    return bool(findings)


def run_rules(settings: RunSettings) -> list[Finding]:
    return [finding for rule in RULES for finding in rule(settings)]
