"""slim_checkpoints under Trainer."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch

from ..checkpoints.files.folder_survey import SAFETENSORS_INDEX
from ..checkpoints.files.key_map import KeyMap
from ..checkpoints.files.shard_writer import Piece, ShardWriter
from ..checkpoints.saving.slim_saves import SharedShards, is_shared, why_not_slim
from ..checkpoints.verifying.parallel_scanner import Scanner
from ..checkpoints.verifying.value_checks import Fingerprint, Fingerprints, matches_in_order
from ..checkpoints.verifying.verify import Verification
from ..engines import ranks
from ..findings import Finding, tell
from ..models.patching import around
from ..models.tree import frozen_names, unwrapped
from ..storage.piecewise_saves import save_through_writer
from .internals import Step
from .managed import ManagedTrainer
from .settings import describe_run


def slim_saves(trainer: ManagedTrainer) -> "SlimSaves | None":
    """Make the writer of slim checkpoints. None if they were not asked for, or, with a warning, cannot be had."""
    if not (trainer.freezing and trainer.freezing.slim_checkpoints):
        return None
    if obstacle := _obstacle(trainer):
        tell(Finding("slim", "warning", f"Checkpoints are saved in full, not slim: {obstacle}."))
        return None
    return SlimSaves(trainer)


def _obstacle(trainer: ManagedTrainer) -> str | None:
    """Why this run's checkpoints cannot be slim, or None."""
    args = trainer.args
    if not frozen_names(trainer.model):
        return "nothing is frozen"
    if trainer.behaviour.saves_its_own_way:
        return "this Trainer saves its own way"
    if not getattr(args, "save_safetensors", True):
        return "save_safetensors is off"
    if args.push_to_hub and args.hub_strategy != "end":
        return 'a push never deletes files, so their shards would stay on the Hub (hub_strategy="end" pushes none)'
    settings, _findings = describe_run(trainer)
    return why_not_slim(trainer.model, settings)


class SlimSaves:
    """Writes the frozen weights into shards of their own, once, and links those into later checkpoints."""

    def __init__(self, trainer: ManagedTrainer) -> None:
        self.trainer = trainer
        self._shards = SharedShards()
        self._in_shards: dict[str, Fingerprint | None] | None = None  # the frozen weights as the shards have them

    def begin(self, fingerprints: Fingerprints, resumed: Verification | None) -> None:
        """Note the frozen weights at the start, and take over a resumed checkpoint's shards. All ranks call it."""
        ranks.run_without_timeout(partial(self._adopt_shards, resumed, fingerprints))
        self._in_shards = self._of_frozen(fingerprints)

    def _adopt_shards(self, resumed: Verification | None, fingerprints: Fingerprints) -> None:
        """Reuse a resumed checkpoint's frozen shards, if just verified and holding what is frozen now, in its dtype."""
        if resumed is None:
            return
        expected, tensors = self.trainer.expected_weights(), resumed.tensors
        groups = expected.groups(key for key in tensors if is_shared(tensors[key].tensor.path))
        names = {expected.first_name[name] for group in groups for name in group.names}
        has_same_values = all(matches_in_order(group, tensors, fingerprints) for group in groups)
        if has_same_values and names == set(frozen_names(self.trainer.model)):
            self._shards.adopt(resumed.path, resumed.scanner)

    def checkpoint(self, folder: Path) -> AbstractContextManager[None]:
        """A context for a whole checkpoint, in which the engine leaves the frozen weights out of its own files."""
        frozen = set(frozen_names(self.trainer.model, aliases=True))
        return self.trainer.engine.saving_slim(self.trainer.wrapped, frozen, folder)

    @contextmanager
    def weights(self, folder: Path, live: Fingerprints, scanner: Scanner) -> Iterator[None]:
        """A context for the checkpoint's save_model(), which then writes only what is not in the shared shards."""
        trainer = self.trainer
        frozen = set(frozen_names(trainer.model, aliases=True))
        afresh = self._must_write_frozen(folder, live, scanner)

        def write_shards(writer: ShardWriter, pieces: list[Piece]) -> None:
            frozen_keys = set(KeyMap(trainer.model).keys_of(frozen, among=[piece.key for piece in pieces]))
            trainable = [piece for piece in pieces if piece.key not in frozen_keys]
            shared = [piece for piece in pieces if piece.key in frozen_keys] if afresh else None
            self._shards.write(writer, trainable, shared, scanner)

        def write_model(write: Step, output_dir: str, state_dict: dict[str, torch.Tensor] | None = None) -> None:
            if not trainer.args.should_save:
                return
            for old in [*folder.glob("model*.safetensors"), *folder.glob(SAFETENSORS_INDEX)]:
                old.unlink()
            model = unwrapped(trainer.model)
            with around(model, "save_pretrained", partial(save_through_writer, write_shards, model)):
                write(output_dir, state_dict=state_dict)

        with trainer.around(write_model=write_model), ExitStack() as undo:
            if not afresh:
                undo.enter_context(trainer.engine.gathering_without(trainer.wrapped, frozen))
            yield

    def _must_write_frozen(self, folder: Path, live: Fingerprints, scanner: Scanner) -> bool:
        """Whether, on any rank, the shards are missing or damaged, or no longer hold what is frozen."""

        def can_link() -> bool:
            return not self.trainer.args.should_save or self._shards.can_link_into(folder, scanner)

        is_linkable = ranks.run_without_timeout(can_link)
        # A callback may have thawed or frozen more, or written to a frozen weight.
        before, self._in_shards = self._in_shards, self._of_frozen(live)
        is_unchanged = before is not None and before == self._in_shards
        return ranks.on_any(not (is_linkable and is_unchanged))

    def _of_frozen(self, fingerprints: Fingerprints) -> dict[str, Fingerprint | None] | None:
        """The fingerprints of the weights that are frozen now, or None if none could be taken."""
        if not fingerprints:
            return None
        return {name: fingerprints.get(name) for name in frozen_names(self.trainer.model)}
