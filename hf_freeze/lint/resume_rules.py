"""Rules about a resume, once its checkpoint has been loaded. Each is a function in RULES."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..config.dialect import name_of, new_rate_option
from ..findings import Finding

RESUME_IGNORED = "resume-ignored"
_AS_A_NEW_RUN = "load the checkpoint with from_pretrained(), and start a new run"


@dataclass(frozen=True)
class Resumed:
    """A run that has resumed, beside the one that saved its checkpoint. What is None is not known."""

    checkpoint: str
    step: int
    last_step: int
    last_step_then: int | None
    arguments: Mapping[str, Any]
    arguments_then: Mapping[str, Any]
    batch_size: int  # of one process, as it will really be
    ranks: int
    ranks_then: int | None
    rate_asked: float | None  # the schedule's peak, as the optimizer was made
    rate_in_force: float | None
    next_rate: float | None  # from the second step on, where the present schedule applies

    def changed(self, *names: str) -> list[str]:
        """Those of these arguments that differ from the checkpoint's, each as "name from 1 to 2"."""
        known = (name for name in names if name in self.arguments_then and name in self.arguments)
        pairs = {name: (self.arguments_then[name], self.arguments[name]) for name in known}
        return [f"{name} from {then} to {now}" for name, (then, now) in pairs.items() if then != now]


def already_finished(run: Resumed) -> Iterator[Finding]:
    """No step is left."""
    if run.step >= run.last_step:
        message = (
            f"{run.checkpoint} is at step {run.step} and this run has {run.last_step}, so nothing will be trained."
        )
        fix = f"Raise max_steps or {name_of('num_train_epochs')}. For new data, {_AS_A_NEW_RUN}."
        yield Finding("resume-finished", "warning", message, fix)


def another_rate(run: Resumed) -> Iterator[Finding]:
    """The checkpoint restores its own learning rate."""
    if run.rate_asked is None or run.rate_in_force is None or math.isclose(run.rate_asked, run.rate_in_force):
        return
    message = (
        f"The learning rate {run.rate_asked:g} is ignored: {run.checkpoint} has restored its own, and the schedule "
        f"goes on from a peak of {run.rate_in_force:g}."
    )
    yield Finding("resume-rate", "warning", message, f"To use the new rate, add {new_rate_option()}.")


def another_batch(run: Resumed) -> Iterator[Finding]:
    """Trainer finds its place in the data by the step, as if every step had been of the present size."""
    changes = run.changed("per_device_train_batch_size", "gradient_accumulation_steps")
    if run.ranks_then not in (None, run.ranks):
        changes.append(f"the processes from {run.ranks_then} to {run.ranks}")
    if not changes or run.arguments.get("auto_find_batch_size"):
        return
    batch_then = run.arguments_then.get("per_device_train_batch_size", run.batch_size)
    accumulated = run.arguments["gradient_accumulation_steps"]
    then = (
        batch_then * run.arguments_then.get("gradient_accumulation_steps", accumulated) * (run.ranks_then or run.ranks)
    )
    now = run.batch_size * accumulated * run.ranks
    is_as_asked = run.batch_size == run.arguments["per_device_train_batch_size"]
    if then == now and is_as_asked:
        return
    message = (
        f"The resume changes {' and '.join(changes)}. A step will have {now} samples, in batches of {run.batch_size}"
    )
    if not is_as_asked:
        message += ", as the checkpoint's batch size is restored"
    if then != now:
        message += f". The run has seen {run.step * then} samples, and goes on as if it had seen {run.step * now}"
    fix = f"Resume with the checkpoint's values, or {_AS_A_NEW_RUN}."
    yield Finding("resume-batch", "warning", f"{message}.", fix)


def another_schedule(run: Resumed) -> Iterator[Finding]:
    """The schedule is made afresh from the arguments, and entered at the checkpoint's step."""
    changes = run.changed("lr_scheduler_type", "warmup_steps", "warmup_ratio")
    is_constant = str(run.arguments.get("lr_scheduler_type")).startswith("constant")
    if run.last_step_then not in (None, run.last_step) and not is_constant:
        changes.append(f"the run's steps from {run.last_step_then} to {run.last_step}")
    if changes and run.step < run.last_step:
        rate = "" if run.next_rate is None else f", and gives a rate of {run.next_rate:.3g}"
        message = (
            f"The resume changes {' and '.join(changes)}. The new schedule applies after step {run.step + 1}{rate}."
        )
        # Making a run longer is common, and is rarely a mistake.
        is_only_longer = len(changes) == 1 and run.last_step > (run.last_step_then or math.inf)
        fix = "If that is not meant, resume with the checkpoint's values."
        yield Finding("resume-schedule", "note" if is_only_longer else "warning", message, fix)


RULES: list[Callable[[Resumed], Iterator[Finding]]] = [already_finished, another_rate, another_batch, another_schedule]


def judge_resume(run: Resumed) -> list[Finding]:
    """The findings of every rule."""
    return [finding for rule in RULES for finding in rule(run)]


def resume_ignored(checkpoint: str, may_be_deleted: bool) -> Finding:
    """The finding for a checkpoint that the arguments name, and that train() was not given."""
    message = f"The arguments name {checkpoint} to resume from, and train() was not given it, so the run begins again."
    fix = "Call trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)."
    if not may_be_deleted:
        return Finding(RESUME_IGNORED, "warning", message, fix)
    message += " Its saves may then replace or delete that checkpoint."
    return Finding(RESUME_IGNORED, "error", message, f"{fix} To begin again, give another output_dir.")
