"""Saying where a resume goes on and what it changes, and giving it a new learning rate if that was asked for."""

import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from ..checkpoints.files.folder_survey import TRAINER_STATE
from ..checkpoints.files.saved_arguments import saved_arguments
from ..checkpoints.files.stored_tensors import Damaged, read_json
from ..engines import ranks
from ..findings import FreezeError, tell
from ..lint.check import tell_findings
from ..lint.resume_rules import Resumed, judge_resume
from .managed import ManagedTrainer


class ResumeReport:
    """One training loop's resume, as the user is told of it. All ranks call each method."""

    def __init__(self, trainer: ManagedTrainer, folder: str | None, undo: ExitStack) -> None:
        """`folder` is the checkpoint that Trainer is about to load, or None."""
        self.trainer, self.folder = trainer, None if folder is None else Path(folder)
        self._rates_asked: list[float] | None = None  # the peak of each parameter group, before the load
        if self.folder:
            undo.enter_context(trainer.around(load_engine=self._noting_rates, load_optimizer=self._noting_rates))

    @property
    def _scheduler(self) -> Any:
        return getattr(self.trainer.scheduler, "scheduler", self.trainer.scheduler)  # accelerate wraps it

    def _peak_rates(self) -> list[float]:
        """The schedule's peak for each parameter group. There are none for a scheduler that does not keep them."""
        return [float(rate) for rate in getattr(self._scheduler, "base_lrs", ())]

    def _noting_rates(self, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Wraps each load that may restore the scheduler."""
        if self._rates_asked is None:
            self._rates_asked = self._peak_rates()
        return load(*args, **kwargs)

    def apply_new_rate(self) -> None:
        """If the user has asked for it, put the optimizer's own rates back in place of the checkpoint's."""
        options, asked, restored = self.trainer.verifying, self._rates_asked, self._peak_rates()
        if self.folder is None or not (options and options.resume_at_new_rate):
            return
        groups = self.trainer.optimizer.param_groups
        if not asked or not len(asked) == len(restored) == len(groups):
            raise FreezeError(
                f"resume_at_new_rate cannot set the rate of a {type(self._scheduler).__name__}. Use one of Trainer's "
                "schedulers, or load the checkpoint with from_pretrained() and start a new run."
            )
        for group, new, old in zip(groups, asked, restored, strict=True):
            group["lr"] *= new / old if old else 0
            group["initial_lr"] = new
        self._scheduler.base_lrs = asked
        self._scheduler._last_lr = [group["lr"] for group in groups]
        if not math.isclose(max(asked), max(restored)):
            tell(f"the learning rate's peak is now {max(asked):g}, and was {max(restored):g} in {self.folder.name}")

    @ranks.tolerating_together("The report of the resume")
    def tell(self) -> None:
        """Name the checkpoint and the step, and warn of what differs. Call it when all has been loaded."""
        trainer, folder = self.trainer, self.folder
        if folder is None:
            return
        tell(f"resuming from {folder}, after step {trainer.state.global_step} of {trainer.state.max_steps}")
        if trainer.linting:
            tell_findings(ranks.gather(judge_resume(self._describe(folder)))[0], trainer.linting)

    def _describe(self, folder: Path) -> Resumed:
        trainer, last_step_then = self.trainer, None
        with suppress(Damaged, OSError):
            last_step_then = read_json(folder / TRAINER_STATE).get("max_steps")
        # Each rank saves its random state. On several machines, a folder may hold only its own ranks'.
        ranks_then = len(list(folder.glob("rng_state*.pth"))) if ranks.local_world_size() >= ranks.world_size() else 0
        return Resumed(
            checkpoint=folder.name,
            step=trainer.state.global_step,
            last_step=trainer.state.max_steps,
            last_step_then=last_step_then,
            arguments={name: getattr(value, "value", value) for name, value in vars(trainer.args).items()},
            arguments_then=saved_arguments(folder),
            batch_size=trainer.batch_size // max(1, trainer.args.n_gpu),
            ranks=ranks.world_size(),
            ranks_then=ranks_then or None,
            rate_asked=max(self._rates_asked or (), default=None),
            rate_in_force=max(self._peak_rates(), default=None),
            next_rate=self._rate_at(trainer.state.global_step + 1),
        )

    def _rate_at(self, step: int) -> float | None:
        """The highest rate after so many steps, if the schedule is a function of the step, as Trainer's are."""
        factors = getattr(self._scheduler, "lr_lambdas", ())
        return max(
            (peak * factor(step) for peak, factor in zip(self._peak_rates(), factors, strict=False)), default=None
        )
