"""One call of train(), from top to bottom. Each step of Trainer's that it wraps is here, or in prefix_steps."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any, TypeVar

from transformers import TrainerCallback

from ..checkpoints.divergence import DivergenceWatch
from ..engines import ranks
from ..findings import tell
from ..schedule.runner import labels_of
from .advice import Advice
from .managed import ManagedTrainer
from .prefix_steps import PrefixSteps
from .resume import Resume
from .saves import CheckpointSaves
from .setup import ModelSetup
from .steps import FrozenSteps

T = TypeVar("T")
Step = Callable[..., Any]


class TrainCall(TrainerCallback):
    """A method with an `original` wraps the step of that name (see `internals.STEPS`); the others are events."""

    def __init__(self, trainer: ManagedTrainer) -> None:
        self.trainer, self.setup, self.resume = trainer, ModelSetup(trainer), Resume(trainer)
        self.advice = Advice(self.setup)
        self.saves: CheckpointSaves | None = None
        self.steps: FrozenSteps | None = None
        self.prefix: PrefixSteps | None = None

    def _wrapping(self, *steps: str) -> Any:
        return self.trainer.around(**{step: getattr(self, step) for step in steps})

    def run(self, train: Callable[[Any], T], resume_from: Any) -> T:
        resume = self.resume
        with ExitStack() as undo:
            undo.enter_context(self._wrapping("place_model", "loop"))
            if self.trainer.freezing or self.trainer.verifying:
                resume_from = resume.choose(resume_from)
                undo.enter_context(self._wrapping("load_checkpoint", "create_optimizer", "load_optimizer"))
                undo.enter_context(self.trainer.around(load_engine=resume.load_engine, load_best=resume.load_best))
                undo.enter_context(self._wrapping("training_step", "log", "save_checkpoint"))
            undo.push(lambda error_type, *_: self._end(finished=error_type is None))
            try:
                return train(resume_from)
            except RuntimeError as error:
                self.setup.explain(error)
                raise

    def _end(self, finished: bool) -> None:
        # After an error this rank may be here alone.
        with ranks.failing_together() if finished else nullcontext(), ExitStack() as last:
            last.callback(self.setup.release_weights)
            self.advice.close(finished)

    def place_model(self, original: Step, *args: Any, **kwargs: Any) -> None:
        """Only for a model that model_init has just made, or that Trainer kept on the host until now."""
        self.setup.before_placement()
        original(*args, **kwargs)

    def load_checkpoint(self, original: Step, folder: str, *args: Any, **kwargs: Any) -> None:
        # The weights take their final shapes and dtypes first, or loading would round them.
        if not self.trainer.engine.resumes_by_itself:
            self.setup.freeze_and_hold(self.resume.choice)
        original(folder, *args, **kwargs)
        self.resume.restore_renamed(folder)

    def loop(self, original: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Trainer enters it again for each smaller batch under auto_find_batch_size, so all is undone on leaving."""
        with ExitStack() as undo, self.trainer.listening(self):
            self._prepare(undo)
            return original(*args, **kwargs)

    @ranks.failing_together()
    def _prepare(self, undo: ExitStack) -> None:
        """All that comes before the optimizer and the engine are built."""
        trainer = self.trainer
        # First the freeze, since what is resumed, linted and saved depends on what trains.
        self.setup.freeze_and_hold(self.resume.choice)
        self.resume.before_engine()
        # The linter sees the settings as the user left them, before an engine's are mended.
        self.advice.lint()
        if trainer.freezing and (selection := trainer.history.selection):
            self.setup.report(selection)
            self.setup.prepare_streaming()
            self.setup.prune_optimizer()
            self.setup.prepare_engine(selection)
            self.steps = FrozenSteps(trainer, selection, undo)
            self.prefix = PrefixSteps(trainer, selection, trainer.freezing, undo)
        if trainer.freezing or trainer.verifying:
            self.setup.warn_of_losses()
            self.saves = CheckpointSaves(trainer)
        self.divergence = DivergenceWatch()

    def create_optimizer(self, original: Step, *args: Any, **kwargs: Any) -> Any:
        optimizer = original(*args, **kwargs)
        if self.steps:
            self.setup.prune_optimizer()
            self.trainer.engine.adjust_optimizer(self.trainer.optimizer)
        return optimizer

    def load_optimizer(self, original: Step, folder: str | None) -> None:
        """Trainer comes by here whichever method of a subclass made the optimizer."""
        self.setup.prune_optimizer()
        self.resume.load_optimizer(original, folder)

    @ranks.failing_together()
    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if self.steps:
            self.steps.install_hooks()
            self.steps.start_audit(self.resume.thawed_earlier)
        if self.prefix:
            self.prefix.start(with_cache=True)
        if self.saves:
            self.saves.take_starting_weights(self.resume.verified)
            self.resume.confirm()
        self.advice.lint_late_scheduler()
        self.trainer.history.engine_built = True

    def training_step(self, original: Step, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        labels = labels_of(inputs)  # before the loss takes them out
        if self.steps:
            self.steps.before_batch(labels)
        loss = original(model, inputs, *args, **kwargs)
        if self.trainer.verifying:
            self.divergence.batches.append((loss, labels))
        return loss

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        if self.steps:
            self.steps.audit_first_gradients()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.advice.tell_prediction()
        if (trainer := self.trainer).verifying:
            findings = self.divergence.after_step(trainer.state.global_step, trainer.accelerator)
            tell(*findings, stop=trainer.stops_on_damage)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self.prefix:
            self.prefix.finish()

    def log(self, original: Step, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if self.steps:
            self.steps.add_counts(logs)
        original(logs, *args, **kwargs)

    def save_checkpoint(self, original: Step, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        if self.steps:
            self.steps.thaws.check()
        assert self.saves is not None
        self.saves.save(self.trainer.checkpoint_folder(trial), lambda: original(model, trial, *args, **kwargs))
