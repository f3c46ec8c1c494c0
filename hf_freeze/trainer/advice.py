"""The linter and the planner under Trainer. Neither may hold a run up, or stop it by failing."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

import torch

from ..config.settings import RunSettings
from ..engines import ranks
from ..findings import Finding, FreezeError, tell, tolerating_failure
from ..freezing.stack import find_stack
from ..lint import schedule_rules
from ..lint.check import run_rules, tell_findings
from ..lint.observed import model_facts, rate_curve
from ..lint.start_rules import StartingRun, judge_start
from ..models.adapters import has_adapters
from ..models.tree import unwrapped
from .settings import describe_run, wishes_for_fsdp
from .setup import ModelSetup


class Advice:
    """What one train() call is told about its settings and its memory."""

    def __init__(self, setup: ModelSetup) -> None:
        self.setup, self.trainer = setup, setup.trainer
        self.options = setup.trainer.linting
        self._is_linted = False
        self._awaits_scheduler = False
        self._awaiting_lengths: RunSettings | None = None  # the settings of a prediction that has yet to start

    @ranks.tolerating_together("The lint")
    def lint(self) -> None:
        """Lint the settings, once, and start the prediction of memory. All ranks call it."""
        if self.options is None or self._is_linted:
            return
        self._is_linted = True
        self._awaits_scheduler = self.trainer.own_scheduler is None and self.trainer.behaviour.makes_own_scheduler
        findings, is_complete = ranks.from_first_rank(self._findings)
        has_told = tell_findings(findings, self.options)
        if is_complete and not has_told:
            tell("config: no problems found")

    def _findings(self) -> tuple[list[Finding], bool]:
        """The findings to show now, and whether those are all: one may be left to the prediction."""
        trainer, planner = self.trainer, self.setup.planner
        settings, findings = describe_run(trainer)
        curve = rate_curve(trainer.own_scheduler, settings.total_steps or 0)
        facts = model_facts(trainer.model, self.setup.options.keeps_small_updates)
        settings = replace(settings, model=facts, rate_curve=curve)
        # With one process accelerate builds no FSDP, but the linter has a word to say of the wish.
        is_only_a_wish = settings.world_size == 1 and wishes_for_fsdp(trainer) and settings.fsdp is None
        findings += run_rules(replace(settings, fsdp={}) if is_only_a_wish else settings)
        findings += judge_start(self._starting_run(settings.total_steps))
        if planner.limit is None or trainer.spans_devices or trainer.history.engine_built:
            return findings, True

        # Only the prediction can say whether an offload is needed.
        without_offload = [finding for finding in findings if finding.code != "offload"]
        if not planner.knows_length:
            self._awaiting_lengths = settings
            return without_offload, without_offload == findings
        predicted = self._predict(settings)
        return without_offload + predicted, self._is_strict or without_offload == findings

    @property
    def _is_strict(self) -> bool:
        return self.options is not None and self.options.strict

    def _predict(self, settings: RunSettings) -> list[Finding]:
        """Start the prediction of memory. In strict mode, wait for its findings."""
        self.setup.planner.start_prediction(settings, *self.setup.choice)
        return self.setup.planner.take_prediction(wait=True) if self._is_strict else []

    def before_batch(self, batch: object) -> None:
        """Start a prediction that could not read the data ahead, at the length of the first real batch."""
        settings, self._awaiting_lengths = self._awaiting_lengths, None
        if settings is None:
            return
        with tolerating_failure("The prediction of memory"):
            ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
            if isinstance(ids, torch.Tensor):
                self.setup.planner.learn_lengths([ids.numel() // self.trainer.batch_size])
            self.setup.planner.start_prediction(settings, *self.setup.choice)

    def _starting_run(self, total_steps: int | None) -> StartingRun:
        trainer, layer_paths = self.trainer, []
        if has_adapters(trainer.model):
            with suppress(FreezeError):  # a run that only lints may have any model
                layer_paths = list(find_stack(trainer.model, self.setup.options.layers_path).layer_paths)
        return StartingRun(
            model=unwrapped(trainer.model),
            args=trainer.args,
            total_steps=total_steps,
            eval_dataset=trainer.eval_dataset,
            saves_as_usual=not trainer.behaviour.saves_its_own_way,
            adds_no_metrics=trainer.behaviour.adds_no_metrics,
            is_sft=trainer.behaviour.is_sft,
            layer_paths=layer_paths,
        )

    @ranks.tolerating_together("The lint of the scheduler")
    def lint_late_scheduler(self) -> None:
        """Lint a scheduler that a Trainer subclass makes, which exists only once the engine does. All ranks call it."""
        trainer, steps = self.trainer, self.trainer.state.max_steps
        if self.options and self._awaits_scheduler and not trainer.engine.casts_weights:
            self._awaits_scheduler = False
            settings = RunSettings(total_steps=steps, rate_curve=rate_curve(trainer.scheduler, steps))
            tell_findings([*schedule_rules.constant_lr(settings), *schedule_rules.decay_length(settings)], self.options)

    def tell_prediction(self) -> None:
        """Show the findings about memory, if they have become ready."""
        if self._is_linted:
            self._tell_of_memory(lambda: self.setup.planner.take_prediction())

    @property
    def predicted_speed(self) -> str | None:
        """Words for the tokens a second that the planner predicted, if it has."""
        return self.setup.planner.predicted_speed if "planner" in vars(self.setup) else None

    def close(self, finished: bool) -> None:
        """End the prediction if one was begun, and show what it has still to say."""
        if "planner" in vars(self.setup):
            self._tell_of_memory(lambda: self.setup.planner.close(finished))

    def _tell_of_memory(self, take_findings: Callable[[], list[Finding]]) -> None:
        """Show the planner's findings that `take_findings` returns. A failure in it does not stop the run."""
        with tolerating_failure("The prediction of memory"):
            findings = take_findings()
            if findings and self.options:
                tell_findings(findings, self.options)
