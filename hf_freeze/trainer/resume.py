"""Resuming from a sound checkpoint, with the same frozen set, and with all of its weights."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from ..checkpoints.files.folder_survey import TRAINER_STATE, checkpoints_in, is_optional_for_resume
from ..checkpoints.records.record import Record, usable_record
from ..checkpoints.saving.replacing import put_back_after_kill
from ..checkpoints.saving.restore import has_keys_under_other_names, restore_weights
from ..checkpoints.saving.slim_saves import is_slim
from ..checkpoints.verifying.value_checks import matches
from ..checkpoints.verifying.verify import Verification
from ..checkpoints.verifying.verify_context import VerifyContext
from ..engines import ranks
from ..findings import Finding, FreezeError, tell
from ..freezing.token_needs import Exemptions
from ..models.adapters import ADAPTER_FILES, has_adapters, has_bare_adapter, load_bare_adapter
from ..models.tree import frozen_names, parameters_by_name, unwrapped
from ..storage.lazy_loading import lazy_weights
from ..text import cause, some
from .internals import Action, Step
from .managed import ManagedTrainer
from .saves import set_aside_together
from .setup import Choice

ResumeRequest = str | os.PathLike[str] | bool | None  # train()'s resume_from_checkpoint


class Resume:
    """One train() call's resume. Its methods are in the order in which they are called, and all ranks call them."""

    def __init__(self, trainer: ManagedTrainer) -> None:
        self.trainer = trainer
        self.folder: Path | None = None  # None if the run starts afresh
        self.record: Record | None = None
        self.choice: Choice | None = None  # of the run that saved it
        self.for_tokens: Exemptions | None = None  # likewise
        self.verified: Verification | None = None
        self._put_back: set[Path] = set()

    @ranks.failing_together()
    def put_back_replaced(self) -> None:
        """Bring back each checkpoint that was being replaced when an earlier run was killed."""

        def put_back(takes_turn: bool) -> list[Path]:
            return put_back_after_kill(Path(self.trainer.args.output_dir)) if takes_turn else []

        # In turn, since the machines may share the folder.
        for takes_turn in (ranks.rank() == 0, ranks.rank() > 0 and self.trainer.is_first_on_machine):
            for folder in ranks.run_without_timeout(partial(put_back, takes_turn)):
                self._put_back.add(folder)
                tell(f"{folder.name} is back as it was before a save over it that never finished")

    @ranks.failing_together()
    def choose(self, given: ResumeRequest) -> ResumeRequest:
        """Find and verify the checkpoint. Returns what to pass to Trainer in place of the user's request."""
        if asks_for_newest(given):
            given, self.folder = True, self._newest_sound()
        elif isinstance(given, str | os.PathLike) and ranks.on_any(os.path.isdir(given)):
            self.folder = Path(given)
            heading = f"Cannot resume from {given}. resume_from_checkpoint=True takes the newest sound one."
            tell(*self._errors_in(self.folder), heading=heading, stop=self.trainer.stops_on_damage)
        if self.folder is None:
            return given
        self.record = ranks.from_first_rank(partial(usable_record, self.folder))
        for_tokens = self.record.for_tokens if self.record else {}
        self.for_tokens = Exemptions(bool(for_tokens.get("untie_head")), tuple(for_tokens.get("keep", ())))
        if self.record and self.record.frozen_layers is not None:
            self.choice = self.record.frozen_layers, self.record.train_every
        return str(self.folder)

    def _newest_sound(self) -> Path | None:
        """The newest checkpoint that can be resumed, or None if there are none. Raises if all are corrupt."""
        output_dir = self.trainer.args.output_dir
        # One that was put back comes last, since it may be of another run than the one that was killed.
        candidates = sorted(checkpoints_in(Path(output_dir)), key=lambda folder: folder not in self._put_back)
        oldest_first = ranks.gather(candidates)[0]
        corrupt: dict[Path, Finding] = {}  # each with its first error
        for folder in reversed(oldest_first):
            if errors := self._errors_in(folder):
                corrupt[folder] = errors[0]
            elif ranks.on_any(self.trainer.args.should_save and not _has_state(folder)):
                tell(f"{folder.name} holds a model, and no training state to resume from")
            else:
                self._set_aside(corrupt, resumed=folder)
                return folder
        tell(*corrupt.values(), heading=f"No checkpoint in {output_dir} is sound, so none is resumed.")
        return None

    def _set_aside(self, corrupt: dict[Path, Finding], resumed: Path) -> None:
        """Rename newer corrupt checkpoints. Rotation would keep them over sound ones, and saves would mix with them."""
        for folder, error in corrupt.items():
            fate = set_aside_together(self.trainer, folder)
            message = f"Skipped {folder.name}: {error.message} {fate}. Resuming from {resumed.name}."
            tell(Finding("skipped-checkpoint", "warning", message))

    def _errors_in(self, folder: Path) -> list[Finding]:
        """The errors that would spoil a resume from this folder. If there are none, lesser findings are shown."""
        findings = ranks.gather_unique(ranks.run_without_timeout(partial(self._verify, folder)))
        errors = [finding for finding in findings if finding.severity == "error" and not _resumes_despite(finding)]
        if errors:
            return errors
        for finding in findings:
            if finding.severity == "error":
                fix = "The run resumes all the same, as it would without hf_freeze."
                finding = replace(finding, severity="warning", fix=fix)
            tell(finding)
        return []

    def _verify(self, folder: Path) -> list[Finding]:
        """This rank's errors about the folder, and its notes of what could not be checked."""
        trainer = self.trainer
        if not trainer.verifying or not trainer.args.should_save:
            return []
        known = VerifyContext(
            in_run=True, adapter=has_adapters(trainer.model), is_standard=trainer.behaviour.saves_every_weight
        )
        self.verified = Verification(folder, known).run()
        return [item for item in self.verified.findings if item.severity == "error" or item.code == "not-checked"]

    def load_weights(self, folder: str, load: Action) -> None:
        """Load a checkpoint's weights, by Trainer's own `load` as far as that can."""
        model = unwrapped(self.trainer.model)
        is_adapter = any(Path(folder, name).exists() for name in ADAPTER_FILES)
        if is_adapter and has_bare_adapter(model) and not self.trainer.engine.resumes_by_itself:
            load_bare_adapter(model, Path(folder))  # Trainer would fail, or load nothing
        else:
            load()
            self._restore_renamed(folder)

    @ranks.failing_together()
    def _restore_renamed(self, folder: str) -> None:
        """Load the keys that are stored under another name, such as Mixtral's experts. Trainer skips those."""
        engine, model, path = self.trainer.engine, self.trainer.model, Path(folder)
        if engine.resumes_by_itself or has_adapters(model):
            return
        try:
            if not has_keys_under_other_names(model, path):
                return
            with lazy_weights():  # or fusing the experts would take a second model's memory
                restored = restore_weights(model, self.trainer.expected_weights(), path)
        except Exception as error:
            raise FreezeError(
                f"Only part of {folder} could be loaded ({cause(error)}), so the model in memory is a mixture: do not "
                "save it. The checkpoint is unchanged. Load it with from_pretrained()."
            ) from error
        if restored:
            tell(f"restored {restored} tensors of {path.name} that Trainer missed, being under other names")

    def before_engine(self) -> None:
        """For DeepSpeed and FSDP, which load their own files: check the frozen set, and load what those files lack."""
        trainer = self.trainer
        if self.folder is None or not trainer.engine.resumes_by_itself:
            return
        frozen = set(frozen_names(trainer.model))
        if self.record is not None and set(self.record.frozen) != frozen:
            raise self._another_frozen_set()
        if not frozen or trainer.history.engine_built:
            return
        # An engine's own files leave out frozen adapters, and in a slim checkpoint all frozen weights.
        has_them_itself = not (is_slim(self.folder) or has_adapters(trainer.model))
        if not ranks.on_any(has_them_itself):
            restore_weights(trainer.model, trainer.expected_weights(), self.folder, frozen)

    def load_engine(self, load: Step, wrapped: nn.Module, folder: str, *args: Any, **kwargs: Any) -> None:
        """Wraps DeepSpeed's load, which must not insist on the frozen weights of a slim checkpoint."""
        as_usual = partial(load, wrapped, folder, *args, **kwargs)
        if ranks.on_any(is_slim(Path(folder))):
            return self.trainer.engine.load_slim(wrapped, Path(folder), as_usual)
        return as_usual()

    def load_optimizer(self, load: Step, folder: str | None) -> None:
        """Wraps the optimizer's load. Its state goes by position, so it must hold the weights that it held then."""
        trainer, optimizer = self.trainer, self.trainer.optimizer
        if folder is None:
            return load(folder)
        trainer.engine.before_optimizer_load(optimizer)
        while not _loads_without_size_mismatch(load, folder):
            # The run that saved it may have had frozen weights in its optimizer, so try again with them.
            if not trainer.history.pruned.restore(optimizer):
                raise self._another_frozen_set()

        if self.record and not trainer.engine.resumes_by_itself and optimizer.state:
            weights = parameters_by_name(trainer.model)
            optimized = {weight for group in optimizer.param_groups for weight in group["params"]}
            if any(weights[name] not in optimized for name in self.thawed_earlier):
                raise self._another_frozen_set()
        return None

    @property
    def thawed_earlier(self) -> set[str]:
        """The weights that trained when the checkpoint was saved, and are frozen now or were to be."""
        if self.record is None:
            return set()
        frozen = set(frozen_names(self.trainer.model))
        if selection := self.trainer.history.selection:
            frozen.update(selection.requested)
        return frozen.difference(self.record.frozen)

    @ranks.tolerating_together("The check of the resume")
    def confirm(self) -> None:
        """Once all is loaded, stop the run if the weights in memory are not those on disk."""
        if self.folder is not None and self.trainer.verifying:
            tell(*ranks.gather_unique(self._not_restored()))

    def _not_restored(self) -> list[Finding]:
        """An error that names the weights in memory which differ from the checkpoint's, if any do."""
        start, expected = self.trainer.history.start, self.trainer.history.expected
        if self.verified is None or start is None or expected is None or self.trainer.behaviour.saves_its_own_way:
            return []
        tensors, wrong = self.verified.tensors, []
        for group in expected.groups(tensors):
            if matches(group, tensors, start.fingerprints, True) is False:  # None means that it cannot be told
                wrong.append(group.names[0])
        if not wrong:
            return []
        message = f"{len(wrong)} weights ({some(wrong)}) were not restored from {self.folder}."
        fix = "Load the model with from_pretrained() from that checkpoint, and then resume."
        return [Finding("not-restored", "error", message, fix)]

    def load_best(self, load: Step) -> None:
        """Wraps the load for load_best_model_at_end."""
        self.load_weights(self.trainer.state.best_model_checkpoint, load)

    def _another_frozen_set(self) -> FreezeError:
        """The error for a checkpoint whose optimizer state belongs to other weights."""
        now = set(frozen_names(self.trainer.model))
        then = set(self.record.frozen if self.record else ())
        if now == then:
            difference = (
                "The same weights are frozen, so the model has others that train, as with or without untie_head."
            )
        else:
            only_then, only_now = some(sorted(then - now)) or "none", some(sorted(now - then)) or "none"
            difference = f"Frozen only then: {only_then}. Only now: {only_now}."
        return FreezeError(
            f"{self.folder} was saved with another frozen set, so its optimizer state belongs to other weights. "
            f"{difference} Resume with the same options{_recorded(self.choice)}, or start a new run from it with "
            "from_pretrained()."
        )


def _recorded(choice: Choice | None) -> str:
    """The N and the spacing that a checkpoint was saved with, as an aside in a sentence."""
    if choice is None:
        return ""
    n, train_every = choice
    if train_every > 1:
        return f" (freeze_top_layers was {n}, and train_every {train_every})"
    return f" (freeze_top_layers was {n})"


def asks_for_newest(given: ResumeRequest) -> bool:
    """Whether the request is True. From a command line that arrives as a word."""
    is_the_word = isinstance(given, str) and given in ("True", "true") and not os.path.isdir(given)
    return given is True or is_the_word


def _loads_without_size_mismatch(load: Step, folder: str) -> bool:
    """Load the optimizer's state. False if its groups have other sizes than the optimizer's."""
    try:
        load(folder)
    except ValueError as error:
        if "parameter group" not in str(error):
            raise
        return False
    return True


def _has_state(folder: Path) -> bool:
    """Whether the folder has Trainer's state. If that cannot be told, Trainer is left to try."""
    try:
        return (folder / TRAINER_STATE).exists()
    except OSError:
        return True


def _resumes_despite(finding: Finding) -> bool:
    """Whether this error is harmless to a resume. Trainer loads into the model that it has, and reads no tokenizer."""
    path = Path(finding.file or "")
    if finding.code == "missing-file" and is_optional_for_resume(path):
        return True
    is_unread = path.match("*token*.json") or path.name in ("vocab.json", "generation_config.json")
    return is_unread or finding.code in ("tied-differs", "vocabulary")
