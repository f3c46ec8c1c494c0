"""One call of train(): the steps of all the jobs, in their order."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from transformers import TrainerCallback

from .cacher import cache_prefix
from .context import Context
from .divergence import DivergenceWatch
from .freezer import Freezer
from .linter import Linter
from .narrower import narrow_frozen
from .planner import Planner
from .resume import Resume
from .saves import CheckpointSaves

T = TypeVar("T")


class _Events(TrainerCallback):
    def __init__(self) -> None:
        self.at_begin: list[Callable[[], None]] = []
        self.after_backward: list[Callable[[], None]] = []
        self.after_step: list[Callable[[], None]] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        for step in self.at_begin:
            step()

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        for step in self.after_backward:
            step()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        for step in self.after_step:
            step()


class Run:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.resume = Resume(context)
        self.planner = Planner(context)
        self.linter = Linter(context, self.planner)

    def train(self, train: Callable[[Any], T], resume_from: Any) -> T:
        with ExitStack() as undo:
            undo.enter_context(self.context.handle.around("loop", self._loop))
            resume_from = self.resume.choose(resume_from, undo)
            try:
                return train(resume_from)
            except torch.OutOfMemoryError as error:
                self.planner.explain(error)
                raise

    def _loop(self, loop: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Trainer enters it again for each smaller batch under auto_find_batch_size, so all is undone on leaving."""
        context, events = self.context, _Events()
        context.follow_model()
        with ExitStack() as undo:
            undo.enter_context(context.handle.listening(events))
            # First the freeze, since what is linted, saved and resumed depends on what trains.
            freezer = Freezer(context, undo) if context.freezing else None
            if freezer:
                freezer.freeze(self.planner.resolve(self.resume.record))
            self.resume.before_engine()
            # The linter sees the settings as the user left them, before an engine's are mended.
            self.linter.before_engine()
            if freezer:
                freezer.before_engine()
                narrow_frozen(context, undo)
                events.at_begin += [freezer.begin, lambda: cache_prefix(context, undo)]
                events.after_backward.append(freezer.after_backward)
            if freezer or context.verifying:
                saves = CheckpointSaves(context, undo, resumed_from=self.resume.folder)
                events.at_begin += [saves.begin, self.resume.confirm]
            if context.verifying:
                events.after_step.append(DivergenceWatch(context, undo).after_step)
            events.at_begin += [self.linter.begin, lambda: setattr(context.memory, "engine_built", True)]
            return loop(*args, **kwargs)
