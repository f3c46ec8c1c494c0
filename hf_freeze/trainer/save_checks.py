"""What checkpoints and final saves share: holding a save against the Trainer's model."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path

import torch

from ..checkpoints.files.folder_survey import is_checkpoint_name
from ..checkpoints.records.record import usable_record
from ..checkpoints.verifying.fingerprints import take_fingerprints
from ..checkpoints.verifying.fresh_save import FilesBefore, verify_and_record, write_stamped
from ..checkpoints.verifying.value_checks import Fingerprints
from ..checkpoints.verifying.verify_context import VerifyContext
from ..engines import ranks
from ..findings import Finding, tell, tolerating_failure
from ..models.adapters import belongs_to_adapter, has_adapters, is_read_by_save
from ..models.tree import frozen_names, parameters_by_name
from .managed import ManagedTrainer
from .recording import record_of

COMPARISON = "Comparing saves with the model in memory"


def live_fingerprints(trainer: ManagedTrainer, refresh: bool = False) -> Fingerprints:
    """The fingerprints of the weights in memory, or none if that fails. If they are sharded, all ranks call it.

    `refresh` reads the model's names and shapes again first.
    """
    is_sharded = trainer.engine.shards_weights

    def take() -> Fingerprints:
        """Fingerprint each weight that a save should hold, or return none if the model's names are unknown."""
        trainer.engine.reshard(trainer.model)
        expected = trainer.expected_weights(refresh=True) if refresh else trainer.history.expected
        # `expected` is None if reading the names and shapes failed, which was reported then. Sharded ranks take
        # fingerprints together, so all give up if one must.
        is_unknown_anywhere = is_sharded and ranks.on_any(expected is None)
        if is_unknown_anywhere or expected is None:
            return {}
        return take_fingerprints(_weights_to_compare(trainer), expected, is_sharded, trainer.held_weights.sources.of)

    if is_sharded:
        return ranks.result_on_all_or_none(COMPARISON, take) or {}
    with tolerating_failure(COMPARISON):
        return take()
    return {}


def _weights_to_compare(trainer: ManagedTrainer) -> dict[str, torch.Tensor]:
    """All weights but an adapter's streamed base: its save holds none of that, and reading it may take minutes."""
    model, weights = trainer.model, parameters_by_name(trainer.model)
    if not has_adapters(model):
        return weights
    streamed = set(trainer.held_weights.streamer.weights)
    return {name: w for name, w in weights.items() if w not in streamed or belongs_to_adapter(model, name)}


def errors_among(findings: list[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "error"]


def tell_corrupt(trainer: ManagedTrainer, errors: list[Finding], heading: str) -> None:
    """Stop the run with these errors, or show them as warnings if the user has asked for that."""
    if trainer.stops_on_damage:
        tell(*errors, heading=heading)
    else:
        tell(Finding("corrupt-save", "warning", heading), *errors, stop=False)


def record_unverified(trainer: ManagedTrainer, folder: Path, before: FilesBefore) -> None:
    """Write the record of a save that is not verified, in place of any earlier save's."""
    if trainer.args.should_save and folder.is_dir():
        write_stamped(record_of(trainer, folder, before), folder)


def is_verified(folder: Path) -> bool:
    """Whether the check of a save that has just been made ran to its end. Only then does the record get digests."""
    record = usable_record(folder)
    return record is not None and bool(record.digests)


def verify_save(
    trainer: ManagedTrainer, folder: Path, known: VerifyContext, before: FilesBefore, with_config: bool = True
) -> list[Finding]:
    """Verify what this rank has just saved, and write the record. It asks no other rank anything."""
    engine = trainer.engine
    # On other nodes, an engine that shards the weights has none to write.
    has_weights = ranks.rank() == 0 or not engine.shards_weights
    if not trainer.args.should_save or not (has_weights or is_checkpoint_name(folder)):
        return []
    known = replace(
        known,
        in_run=True,
        adapter=has_adapters(trainer.model),
        is_standard=known.is_standard and trainer.behaviour.saves_every_weight,
        is_foreign=lambda path: before.is_untouched(path) or engine.writes_later(path),
        expected=trainer.history.expected,
    )
    may_skip_weights = engine.resumes_by_itself or not known.is_standard
    with_config = with_config and trainer.behaviour.saves_every_weight
    with tolerating_failure(f"The check of {folder}"):
        record = record_of(trainer, folder, before)
        return verify_and_record(folder, known, before, record, may_skip_weights, with_config)
    return []


def with_frozen_adapters(trainer: ManagedTrainer) -> AbstractContextManager[None]:
    """A context in which an engine's save of a PEFT model includes the adapters that we froze.

    Trainer has an engine gather such a model without any of its frozen weights.
    """
    frozen_by_us = trainer.history.were_trainable
    has_engine = trainer.wrapped is not trainer.model
    if not (frozen_by_us and has_engine and has_adapters(trainer.model)):
        return nullcontext()
    unneeded = {name for name in frozen_names(trainer.model, aliases=True) if not is_read_by_save(name)}
    return trainer.engine.gathering_without(trainer.wrapped, unneeded - frozen_by_us)
