"""The linter under Trainer."""

from dataclasses import replace

from ..config.settings import RunSettings
from ..engines import ranks
from ..findings import Finding, has_problems, say
from ..lint import schedule_rules
from ..lint.check import run_rules
from ..lint.observed import model_facts, rate_curve
from .context import Context, show, stop_for
from .described import describe_run
from .planner import Planner

# Trainer and DeepSpeed stop for the other errors themselves, and theirs is the last word on what they accept.
_RUINOUS = ("fp16-weights",)


class Linter:
    def __init__(self, context: Context, planner: Planner) -> None:
        self.handle, self.options, self.planner = context.handle, context.linting, planner
        self.done = self.schedule_seen = self.options is None

    def before_engine(self) -> None:
        if self.done:
            return
        self.done = True
        self.schedule_seen = self.handle.own_scheduler is not None
        findings = ranks.gather(ranks.patiently(lambda: self._findings() if ranks.rank() == 0 else []))[0]
        if not self._judge(findings) and ranks.is_main():
            say("config: no problems found")

    def begin(self) -> None:
        """A Trainer subclass that makes its own scheduler has only made it by now."""
        if not self.schedule_seen and self.handle.overrides("create_scheduler", "create_optimizer_and_scheduler"):
            self.schedule_seen = True
            steps = self.handle.state.max_steps
            settings = RunSettings(total_steps=steps, rate_curve=rate_curve(self.handle.scheduler, steps))
            if not self.handle.engine.fp32_masters:
                self._judge([*schedule_rules.constant_lr(settings), *schedule_rules.decay_length(settings)])

    def _findings(self) -> list[Finding]:
        settings, findings = describe_run(self.handle)
        verdict, from_planner = self.planner.judge(settings)
        curve = rate_curve(self.handle.own_scheduler, settings.total_steps or 0)
        settings = replace(settings, model=model_facts(self.handle.model), rate_curve=curve, offload_verdict=verdict)
        return findings + run_rules(settings) + from_planner

    def _judge(self, findings: list[Finding]) -> bool:
        assert self.options is not None
        findings = [finding for finding in findings if finding.code not in self.options.ignore]
        stopping = [
            finding
            for finding in findings
            if (finding.severity == "error" and finding.code in _RUINOUS)
            or (self.options.strict and has_problems([finding]))
        ]
        show(finding for finding in findings if finding not in stopping)
        codes = sorted({finding.code for finding in stopping})
        stop_for(
            stopping, f"Stopped before training. To go on, use LintConfig(ignore={codes}) or --freeze_lint_ignore."
        )
        return bool(findings)
