"""Running the rules."""

import inspect
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..config.options import LintOptions
from ..config.parsing import Patterns
from ..config.settings import RunSettings
from ..config.sources import Config, from_arguments, with_config
from ..findings import Finding, tell
from . import memory_rules, refusal_rules, result_rules, schedule_rules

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

    `args` is a TrainingArguments (which may also come first), a dict of its fields, or a list of flags.
    """
    ignored = LintOptions(ignore).ignore  # type: ignore[arg-type]
    if args is None and configs and not isinstance(configs[0], (str, os.PathLike, Mapping)):
        args, configs = configs[0], configs[1:]
    base, findings = from_arguments(args, world_size or getattr(args, "world_size", None))
    if model is not None:
        from .observed import model_facts

        base = replace(base, model=model_facts(model))
    described = [with_config(base, config) for config in configs]
    if not configs or base.deepspeed is not None:
        described.insert(0, (base, []))
    for settings, from_reading in described:
        findings += from_reading + run_rules(settings)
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
