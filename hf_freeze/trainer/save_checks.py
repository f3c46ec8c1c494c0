"""What checkpoints and final saves share: holding a save against the Trainer's model."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..checkpoints.fingerprints import take_fingerprints
from ..checkpoints.fresh_save import FilesBefore, verify_and_record
from ..checkpoints.layout import is_checkpoint_name
from ..checkpoints.record import Record
from ..checkpoints.values import Fingerprints
from ..checkpoints.verify import Known
from ..engines import ranks
from ..findings import Finding, tell, tolerating_failure
from ..models.adapters import belongs_to_adapter, has_adapters, is_read_by_save
from ..models.tree import frozen_names, parameters_by_name
from ..storage.streamed_model import streamer_of
from .managed import ManagedTrainer

COMPARISON = "Comparing saves with the model in memory"


def live_fingerprints(trainer: ManagedTrainer, refresh: bool = False) -> Fingerprints:
    """Those of the weights in memory, or none if they cannot be taken. If the weights are sharded, all ranks call it.

    `refresh` reads the model's names and shapes again first.
    """
    model, is_sharded = trainer.model, trainer.engine.shards_weights

    def take() -> Fingerprints:
        trainer.engine.reshard(model)
        expected = trainer.expected_weights(refresh=True) if refresh else trainer.history.expected
        # Where there is none, an earlier failure has been reported.
        is_unknown = ranks.on_any(expected is None) if is_sharded else expected is None
        if is_unknown or expected is None:
            return {}
        return take_fingerprints(model, expected, is_sharded, _streamed_base(model))

    if is_sharded:
        return ranks.result_on_all_or_none(COMPARISON, take) or {}
    with tolerating_failure(COMPARISON):
        return take()
    return {}


def _streamed_base(model: Any) -> set[Any]:
    """An adapter's save holds none of it, and reading it through may take minutes."""
    streamer = streamer_of(model) if has_adapters(model) else None
    weights = parameters_by_name(model).items() if streamer else ()
    return {w for name, w in weights if not belongs_to_adapter(model, name)}.intersection(
        streamer.weights if streamer else ()
    )


def tell_corrupt(trainer: ManagedTrainer, errors: list[Finding], heading: str) -> None:
    stop = trainer.stops_on_damage
    tell(*[Finding("corrupt-save", "warning", heading)] * (not stop), *errors, heading=heading, stop=stop)


def record_of(trainer: ManagedTrainer) -> Record:
    record, selection = Record(frozen=frozen_names(trainer.model)), trainer.history.selection
    return replace(record, frozen_layers=selection.n, train_every=selection.train_every) if selection else record


def verify_save(
    trainer: ManagedTrainer, folder: Path, known: Known, before: FilesBefore, with_config: bool = True
) -> list[Finding]:
    engine = trainer.engine
    # On other nodes, an engine that shards the weights has none to write.
    has_weights = ranks.rank() == 0 or not engine.shards_weights
    if not trainer.args.should_save or not (has_weights or is_checkpoint_name(folder)):
        return []
    known = replace(
        known,
        in_run=True,
        adapter=has_adapters(trainer.model),
        is_standard=known.is_standard and trainer.saves_every_weight,
        is_foreign=lambda path: before.is_untouched(path) or engine.writes_later(path),
        expected=trainer.history.expected,
    )
    with tolerating_failure(f"The check of {folder}"):
        may_skip_weights = engine.resumes_by_itself or not known.is_standard
        return verify_and_record(
            folder, known, before, record_of(trainer), may_skip_weights, with_config and trainer.saves_every_weight
        )
    return []


def with_frozen_adapters(trainer: ManagedTrainer) -> AbstractContextManager[None]:
    """Trainer has an engine gather a PEFT model without its frozen weights, and so without the adapters we froze."""
    ours = trainer.history.were_trainable
    if not (ours and has_adapters(trainer.model) and trainer.wrapped is not trainer.model):
        return nullcontext()
    base = (name for name in frozen_names(trainer.model, aliases=True) if not is_read_by_save(name))
    return trainer.engine.gathering_without(trainer.wrapped, set(base) - ours)
