"""One call of train(), from top to bottom. Each step of Trainer's that it wraps is here, or in schedule_steps."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import TrainerCallback

from ..checkpoints.verifying.divergence import DivergenceWatch
from ..engines import ranks
from ..findings import tell, tolerating_failure
from ..schedule.prefix import labels_of
from ..updates.stepping_in_parts import SteppingInParts
from .advice import Advice
from .data_watch import DataWatch
from .internals import Step
from .managed import ManagedTrainer
from .named_checkpoint import note_as_used, with_named_checkpoint
from .optimizer_steps import host_state_of, leave_state_where_it_is, step_in_parts
from .recording import begin_run
from .reference import let_reference_follow_the_host
from .resume import Resume, ResumeRequest
from .resume_report import ResumeReport
from .saved_whole import keep_late_thaws, prevent_losses
from .saves import CheckpointSaves
from .schedule_steps import ScheduleSteps
from .setup import ModelSetup
from .steps import FrozenSteps
from .summary import RunSummary

T = TypeVar("T")


class TrainCall(TrainerCallback):
    """A method with an `original` wraps the step of that name (see `internals.STEPS`); those named on_* are events."""

    def __init__(self, trainer: ManagedTrainer) -> None:
        self.trainer = trainer
        self.setup = ModelSetup(trainer)
        self.resume = Resume(trainer)
        self.advice = Advice(self.setup)
        self.summary = RunSummary(trainer.args.device)
        # These are made when Trainer enters its loop, and only if the run has asked for them.
        self.saves: CheckpointSaves | None = None
        self.steps: FrozenSteps | None = None
        self.schedule: ScheduleSteps | None = None
        self.data: DataWatch | None = None
        self.resume_report: ResumeReport | None = None
        self.stepping: SteppingInParts | None = None
        self.divergence = DivergenceWatch()

    def run(self, train: Callable[[ResumeRequest], T], resume_from: ResumeRequest, is_trial: bool) -> T:
        """Call Trainer's train(), with its steps wrapped by our methods of the same names until it ends."""
        with ExitStack() as undo:
            undo.enter_context(self._wrapping("place_model", "loop", "training_step"))
            if self.trainer.guards_saves:  # it freezes or verifies, and does not only lint
                self.resume.put_back_replaced()
            resume_from = with_named_checkpoint(self.trainer, resume_from, is_trial)
            if self.trainer.guards_saves:
                resume = self.resume
                resume_from = resume.choose(resume_from)
                undo.enter_context(self._wrapping("load_checkpoint", "create_optimizer", "load_optimizer"))
                undo.enter_context(self.trainer.around(load_engine=resume.load_engine, load_best=resume.load_best))
                undo.enter_context(self._wrapping("log", "save_checkpoint"))
            # Pushed last, so it runs first on leaving, whether train() returns or raises.
            undo.push(lambda error_type, *_: self._end(finished=error_type is None))
            try:
                return train(resume_from)
            except RuntimeError as error:
                self.setup.add_advice_to(error)
                raise

    def _wrapping(self, *steps: str) -> AbstractContextManager[None]:
        """A context in which each of these steps of Trainer's goes through our method of the same name."""
        return self.trainer.around(**{step: getattr(self, step) for step in steps})

    def _end(self, finished: bool) -> None:
        """Say what there is still to say, and give the weights their dtypes back."""
        # After an error this rank may be here alone.
        with ranks.failing_together() if finished else nullcontext(), ExitStack() as last:
            last.callback(self.setup.restore_dtypes)
            if finished:
                note_as_used(self.trainer)
            self.advice.close(finished)
            if finished and self.trainer.guards_saves:
                with ranks.tolerating_together("The summary"):
                    self.summary.tell(self.trainer.history.selection, self.advice.predicted_speed)

    # Before the first batch

    def place_model(self, original: Step, *args: Any, **kwargs: Any) -> None:
        """Freeze before placing a model that model_init has just made, or that Trainer kept on the host until now."""
        self.setup.before_placement()
        original(*args, **kwargs)

    def load_checkpoint(self, original: Step, folder: str, *args: Any, **kwargs: Any) -> None:
        """Load a checkpoint's weights, including those that Trainer skips for being stored under other names."""
        # The weights take their final shapes and dtypes first, or loading would round them.
        if not self.trainer.engine.resumes_by_itself:
            self.setup.freeze_and_hold(self.resume.choice, self.resume.for_tokens)
            self.trainer.held_weights.streamer.house_trained()
        self.resume.load_weights(folder, lambda: original(folder, *args, **kwargs))

    def loop(self, original: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Prepare, and run the training loop."""
        # Trainer comes here again for each smaller batch under auto_find_batch_size, so all is undone on leaving.
        with ExitStack() as undo, self.trainer.listening(self):
            self._prepare(undo)
            self.resume_report = ResumeReport(self.trainer, kwargs.get("resume_from_checkpoint"), undo)
            if self.trainer.linting:
                self.data = DataWatch(self.trainer)
            if self.data or self.schedule:
                undo.enter_context(self._wrapping("compute_loss"))
            return original(*args, **kwargs)

    @ranks.failing_together()
    def _prepare(self, undo: ExitStack) -> None:
        """Do all that must come before the optimizer and the engine are built."""
        trainer = self.trainer
        # First the freeze, since what is resumed, linted and saved depends on what trains.
        self.setup.freeze_and_hold(self.resume.choice, self.resume.for_tokens)
        if trainer.guards_saves:
            begin_run(trainer, self.resume.folder, self.resume.record)
        self.resume.before_engine()
        # The linter sees the settings as the user left them, before an engine's are mended.
        self.advice.lint()
        selection = trainer.history.selection
        if trainer.freezing and selection:
            self.setup.report(selection)
            self.setup.prepare_streaming(selection)
            self.setup.prune_optimizer()
            self.setup.prepare_engine(selection)
            leave_state_where_it_is(trainer, self.setup.storage.stream, undo)
            let_reference_follow_the_host(trainer, undo)
            self.steps = FrozenSteps(trainer, selection, undo)
            self.schedule = ScheduleSteps(trainer, selection, trainer.freezing, undo)
            # Only while the trackers start, since the arguments are pickled into each checkpoint.
            undo.enter_context(trainer.during_event("on_train_begin", self.steps.settings_in_arguments))
        if trainer.guards_saves:
            prevent_losses(trainer)
            self.saves = CheckpointSaves(trainer, on_verified=self.summary.verified.append)
        self.divergence = DivergenceWatch()

    def create_optimizer(self, original: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Make the optimizer, take the frozen weights out of it, and let the engine adjust it."""
        optimizer = original(*args, **kwargs)
        if self.steps:  # only a run that freezes has them
            self.setup.prune_optimizer()
            self.trainer.engine.adjust_optimizer(self.trainer.optimizer)
        return optimizer

    def load_optimizer(self, original: Step, folder: str | None) -> None:
        """Take the frozen weights out of the optimizer, and load its saved state."""
        # Pruned here too, since Trainer comes by whichever method of a subclass made the optimizer.
        self.setup.prune_optimizer()
        with host_state_of(self.trainer, self.setup.storage.stream).loading():
            self.resume.load_optimizer(original, folder)

    @ranks.failing_together()
    def on_train_begin(self, *_: object, **__: object) -> None:
        """Do all that needs the model in its final wrappers."""
        if self.steps:
            self.steps.install_hooks()
            self.steps.start_audit(self.resume.thawed_earlier)
            self.stepping = step_in_parts(self.trainer, self.setup.storage.stream, self.steps.undo)
            self.setup.reserve_host_memory()  # again, since a resume has loaded the optimizer's state
        if self.schedule:
            if self.schedule.streams:
                self.summary.waits = self.trainer.held_weights.streamer.link.waits
            self.schedule.start(with_cache=True)
            self.schedule.call_before_unswept_graph(self.setup.make_room_for_checkpoints)
        if self.saves:
            self.saves.take_starting_weights(self.resume.verified)
            self.resume.confirm()
        if self.resume_report:
            self.resume_report.apply_new_rate()
            self.resume_report.tell()
        self.advice.lint_late_scheduler()
        self.trainer.history.first_step = self.trainer.state.global_step
        self.trainer.history.engine_built = True

    # Each step

    def training_step(self, original: Step, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Count and check a micro-batch, and train on it."""
        labels = labels_of(inputs)  # before the loss takes them out
        if self.trainer.guards_saves:
            self.summary.add_batch(inputs)
        self.advice.before_batch(inputs)
        if self.steps:
            self.steps.before_batch(inputs)
        with self.schedule.training_on_batch() if self.schedule else nullcontext():
            loss = original(model, inputs, *args, **kwargs)
        if self.trainer.verifying:
            self.divergence.batches.append((loss, labels))
        if self.data:
            self.data.after_batch()
        return loss

    def compute_loss(self, original: Step, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Compute the loss with the layers served by the schedules, while the first batches are watched."""
        with self.schedule.serving_layers(inputs) if self.schedule else nullcontext():
            if self.data:
                return self.data.compute_loss(original, model, inputs, *args, **kwargs)
            return original(model, inputs, *args, **kwargs)

    def on_pre_optimizer_step(self, *_: object, **__: object) -> None:
        if self.steps:
            self.steps.audit_first_gradients()
        if self.stepping:
            self.stepping.stay_inside_other_hooks()

    def on_step_end(self, *_: object, **__: object) -> None:
        """Show the prediction of memory if it is ready, check for divergence, and stop the step's clock."""
        trainer = self.trainer
        self.setup.end_reservation()
        self.advice.tell_prediction()
        if trainer.verifying:
            findings = self.divergence.after_step(trainer.state.global_step, trainer.accelerator)
            tell(*findings, stop=trainer.stops_on_damage)
        self.summary.end_step()

    def log(self, original: Step, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self.steps:
            self.steps.add_counts(logs)
        with tolerating_failure("Logging the speed and the memory"):
            self.summary.add_to_log(logs)
        original(logs, *args, **kwargs)

    def save_checkpoint(self, original: Step, model: nn.Module, trial: object, *args: Any, **kwargs: Any) -> None:
        """Look for thawed weights, then save through `CheckpointSaves`, which records and verifies the checkpoint."""
        if self.steps:
            self.steps.check_frozen_weights()
        keep_late_thaws(self.trainer)
        assert self.saves is not None
        self.saves.save(self.trainer.checkpoint_folder(trial), lambda: original(model, trial, *args, **kwargs))

    def on_train_end(self, *_: object, **__: object) -> None:
        if self.steps:
            self.steps.check_frozen_weights()
        if self.saves:
            keep_late_thaws(self.trainer)
        if self.data:
            self.data.conclude()  # if the run was shorter than the batches that it wanted
        if self.schedule:
            self.schedule.finish()
