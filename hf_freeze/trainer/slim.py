"""slim_checkpoints under Trainer."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from ..checkpoints.scanner import Scanner
from ..checkpoints.slim import SharedShards, is_shared, why_not_slim
from ..checkpoints.values import Fingerprints, matches_in_order
from ..checkpoints.verify import Verification
from ..engines import ranks
from ..findings import Finding, tell
from ..models.tree import frozen_names, unwrapped
from .managed import ManagedTrainer
from .settings import describe_run


def slim_saves(trainer: ManagedTrainer) -> "SlimSaves | None":
    if not (trainer.freezing and trainer.freezing.slim_checkpoints):
        return None
    args = trainer.args
    obstacles = {
        "nothing is frozen": not frozen_names(trainer.model),
        "this Trainer saves its own way": trainer.saves_its_own_way,
        "save_safetensors is off": not getattr(args, "save_safetensors", True),
        'a push never deletes files, so their shards would stay on the Hub (hub_strategy="end" pushes none)': (
            args.push_to_hub and args.hub_strategy != "end"
        ),
    }
    if reason := next(filter(obstacles.get, obstacles), why_not_slim(trainer.model, describe_run(trainer)[0])):
        tell(Finding("slim", "warning", f"Checkpoints are saved in full, not slim: {reason}."))
    return None if reason else SlimSaves(trainer)


class SlimSaves:
    def __init__(self, trainer: ManagedTrainer) -> None:
        self.trainer, self.shards = trainer, SharedShards()
        self.in_shards: object = None

    def _frozen(self, fingerprints: Fingerprints) -> object:
        return fingerprints and {name: fingerprints.get(name) for name in frozen_names(self.trainer.model)}

    def begin(self, fingerprints: Fingerprints, resumed: Verification | None) -> None:
        """Shards are taken over only if they were just verified, and hold what is now frozen, in the same dtype."""

        def adopt() -> None:
            if resumed is None:
                return
            expected, tensors = self.trainer.expected_weights(), resumed.tensors
            groups = expected.groups(key for key in tensors if is_shared(tensors[key].tensor.path))
            names = {expected.first_name[name] for group in groups for name in group.names}
            is_same = all(matches_in_order(group, tensors, fingerprints) for group in groups)
            if is_same and names == set(frozen_names(self.trainer.model)):
                self.shards.adopt(resumed.path, resumed.scanner)

        ranks.run_without_timeout(adopt)
        self.in_shards = self._frozen(fingerprints)

    def checkpoint(self, folder: Path) -> AbstractContextManager[None]:
        frozen = set(frozen_names(self.trainer.model, aliases=True))
        return self.trainer.engine.saving_slim(self.trainer.wrapped, frozen, folder)

    @contextmanager
    def weights(self, folder: Path, now: Fingerprints, scanner: Scanner) -> Iterator[None]:
        trainer, frozen = self.trainer, set(frozen_names(self.trainer.model, aliases=True))
        can_link = ranks.run_without_timeout(
            lambda: not trainer.args.should_save or self.shards.can_link_into(folder, scanner)
        )
        # A callback may have thawed or frozen more, or written to a frozen weight.
        before, self.in_shards = self.in_shards, self._frozen(now)
        afresh = ranks.on_any(not (can_link and now) or before != self.in_shards)

        def write_model(write: Callable[..., None], folder: str, state_dict: Any = None) -> None:
            if trainer.args.should_save:
                state = unwrapped(trainer.model).state_dict() if state_dict is None else state_dict
                self.shards.save(
                    Path(folder), lambda part: write(folder, state_dict=part), state, frozen, afresh, scanner
                )

        gathering = nullcontext() if afresh else trainer.engine.gathering_without(trainer.wrapped, frozen)
        with trainer.around(write_model=write_model), gathering:
            yield
