"""slim_checkpoints under Trainer."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ..checkpoints.fingerprints import take_fingerprints
from ..checkpoints.slim import SharedShards
from ..engines import ranks
from ..engines.deepspeed import DeepSpeed, checkpointing_without, disarm_consolidation, gathering_without
from ..findings import Finding
from ..models.tree import has_adapters, plain_name, pretrained_models, unwrapped
from .context import Context, show


class Slimmer:
    def __init__(self, context: Context, resumed_from: Path | None) -> None:
        self.context, self.handle = context, context.handle
        self.enabled = context.freezing is not None and context.freezing.slim_checkpoints
        self.shards = SharedShards()
        self.in_shards: object = None
        if self.enabled and (reason := self._obstacle()):
            self.enabled = False
            show([Finding("slim", "warning", f"Checkpoints are saved in full, not slim: {reason}.")])
        # Only shards that were just verified are trusted; others are written afresh.
        if self.enabled and resumed_from is not None and context.verifying:
            ranks.patiently(lambda: self.shards.adopt(resumed_from) if self.handle.args.should_save else None)

    def begin(self) -> None:
        self.in_shards = self._frozen_now() if self.enabled else None

    def _frozen_now(self) -> object:
        """A callback may thaw or freeze more, or write to a frozen weight, and the shards would then be stale."""
        context, sharded = self.context, self.handle.engine.shards_weights
        values = take_fingerprints(self.handle.model, context.blueprint(), sharded, frozen_only=True)
        return context.frozen_names(), values

    def _obstacle(self) -> str | None:
        handle, engine = self.handle, self.handle.engine
        obstacles = {
            "nothing is frozen": not self.context.frozen_names(),
            "an adapter checkpoint holds no base weights to begin with": has_adapters(handle.model),
            "the model is not a transformers model": "" not in pretrained_models(handle.model),
            "the model is quantized": self.context.blueprint().is_quantized,
            "this Trainer saves its own way": handle.saves_its_own_way,
            "save_safetensors is off": not getattr(handle.args, "save_safetensors", True),
            "FSDP resumes from a whole copy of its own": engine.shards_weights and not isinstance(engine, DeepSpeed),
            "ZeRO-3 has no 16-bit gather on save": isinstance(engine, DeepSpeed) and not engine.saves_whole_weights,
        }
        return next((reason for reason, applies in obstacles.items() if applies), None)

    @contextmanager
    def saving(self, folder: Path) -> Iterator[None]:
        if not self.enabled:
            yield
            return
        handle, frozen = self.handle, set(self.context.frozen_names(aliases=True))
        can_link = ranks.patiently(lambda: not handle.args.should_save or self.shards.can_link_into(folder))
        before, self.in_shards = self.in_shards, self._frozen_now()
        afresh = ranks.on_any(not can_link or before != self.in_shards)
        with ExitStack() as undo:
            undo.enter_context(handle.around("write_model", partial(self._write, frozen, afresh)))
            if isinstance(handle.engine, DeepSpeed):
                undo.enter_context(checkpointing_without(handle.wrapped, frozen))
                if handle.engine.shards_weights and not afresh:
                    undo.enter_context(gathering_without(handle.wrapped, frozen))
            yield
        if isinstance(handle.engine, DeepSpeed) and handle.is_first_on_machine:
            disarm_consolidation(folder)

    def _write(
        self, frozen: set[str], afresh: bool, write: Callable[..., None], folder: str, state_dict: Any = None
    ) -> None:
        if not self.handle.args.should_save:
            return
        state = unwrapped(self.handle.model).state_dict() if state_dict is None else state_dict
        trainable = {key: tensor for key, tensor in state.items() if plain_name(key) not in frozen}
        shared = {key: tensor for key, tensor in state.items() if key not in trainable} if afresh else None
        self.shards.save(Path(folder), lambda part: write(folder, state_dict=part), trainable, shared)
