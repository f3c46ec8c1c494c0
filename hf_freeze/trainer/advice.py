"""The linter and the planner under Trainer. Neither may hold a run up, or stop it by failing."""

from collections.abc import Callable
from dataclasses import replace

from ..config.settings import RunSettings
from ..engines import ranks
from ..findings import Finding, tell, tolerating_failure
from ..lint import schedule_rules
from ..lint.check import run_rules, tell_findings
from ..lint.observed import model_facts, rate_curve
from .settings import describe_run, wishes_for_fsdp
from .setup import ModelSetup


class Advice:
    def __init__(self, setup: ModelSetup) -> None:
        self.setup, self.trainer, self.options = setup, setup.trainer, setup.trainer.linting
        self.is_linted = self.has_late_scheduler = False

    @ranks.tolerating_together("The lint")
    def lint(self) -> None:
        """All ranks call it."""
        if self.options is None or self.is_linted:
            return
        self.is_linted = True
        self.has_late_scheduler = self.trainer.own_scheduler is None and self.trainer.makes_own_scheduler
        findings, is_all = ranks.from_first_rank(self._findings)
        if not tell_findings(findings, self.options) and is_all:
            tell("config: no problems found")

    def _findings(self) -> tuple[list[Finding], bool]:
        trainer, planner = self.trainer, self.setup.planner
        settings, findings = describe_run(trainer)
        curve = rate_curve(trainer.own_scheduler, settings.total_steps or 0)
        settings = replace(settings, model=model_facts(trainer.model), rate_curve=curve)
        # With one process accelerate builds no FSDP, but the linter has a word to say of the wish.
        is_only_a_wish = settings.world_size == 1 and wishes_for_fsdp(trainer) and settings.fsdp is None
        findings += run_rules(replace(settings, fsdp={}) if is_only_a_wish else settings)
        if planner.limit is None or trainer.spans_devices or trainer.history.engine_built:
            return findings, True
        # The prediction has the word on an offload.
        others = [finding for finding in findings if finding.code != "offload"]
        planner.start_prediction(settings, *self.setup.choice)
        if self.options and self.options.strict:
            return others + planner.take_prediction(wait=True), True
        return others, others == findings

    @ranks.tolerating_together("The lint of the scheduler")
    def lint_late_scheduler(self) -> None:
        """All ranks call it. A scheduler that a Trainer subclass makes exists only once the engine does."""
        trainer, steps = self.trainer, self.trainer.state.max_steps
        if self.options and self.has_late_scheduler and not trainer.engine.casts_weights:
            self.has_late_scheduler = False
            settings = RunSettings(total_steps=steps, rate_curve=rate_curve(trainer.scheduler, steps))
            tell_findings([*schedule_rules.constant_lr(settings), *schedule_rules.decay_length(settings)], self.options)

    def tell_prediction(self) -> None:
        if self.is_linted:
            self._tell_of_memory(lambda: self.setup.planner.take_prediction())

    def close(self, finished: bool) -> None:
        if "planner" in vars(self.setup):
            self._tell_of_memory(lambda: self.setup.planner.close(finished))

    def _tell_of_memory(self, take_findings: Callable[[], list[Finding]]) -> None:
        with tolerating_failure("The prediction of memory"):
            if (findings := take_findings()) and self.options:
                tell_findings(findings, self.options)
