"""The steps before the first batch: choosing N, freezing, storage, and readying the engine."""

import re
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import nn

from ..checkpoints.losses import lost_in_saves
from ..config.options import FreezeOptions
from ..config.request import mark_as_frozen
from ..config.settings import RunSettings
from ..engines import ranks
from ..findings import Finding, FreezeError, tell, tolerating_failure
from ..freezing.apply import earlier_freeze, freeze_weights, model_parts
from ..freezing.head import head_that_servers_drop, is_head_tied, record_split_head, untie_head
from ..freezing.new_tokens import frozen_new_tokens
from ..freezing.quantized import check_quantized_are_frozen
from ..freezing.report import describe, no_layer_trains
from ..freezing.selection import Selection, select
from ..models.tree import frozen_names
from ..planning import hardware
from ..planning.live import LivePlanner
from ..storage.held_weights import HeldWeights
from ..storage.storage_plan import LoadedWeights, StoragePlan, plan_storage
from ..storage.stream_plan import refuse_placed_model
from ..storage.streamed_model import agree_between_ranks, streamer_of
from ..text import some, spans
from .managed import ManagedTrainer
from .settings import describe_run

_DTYPE_CLASH = re.compile("dtype|scalar type|BFloat16|Half")


class ModelSetup:
    def __init__(self, trainer: ManagedTrainer) -> None:
        self.trainer, self.options = trainer, trainer.freezing or FreezeOptions(0)
        self.storage = StoragePlan()

    @property
    def settings(self) -> RunSettings:
        return describe_run(self.trainer)[0]

    @property
    def choice(self) -> tuple[int, int]:
        """The N and the spacing in force."""
        return (selection.n, selection.train_every) if (selection := self.trainer.history.selection) else (0, 1)

    @cached_property
    def planner(self) -> LivePlanner:
        trainer, were_trainable = self.trainer, self.trainer.history.were_trainable
        return LivePlanner(trainer.model, trainer.dataset, self.options, were_trainable, trainer.args.device)

    def before_placement(self) -> None:
        """What each rank can do by itself, and with no N yet under "auto". An engine that shards places it later."""
        trainer = self.trainer
        if not trainer.freezing:
            return
        self._untie()
        selection = None if self.options.is_auto else self._freeze(self.options)
        # With no N, what will train is narrowed too, so that is for a model that would otherwise fill the card.
        is_due = selection or self._room_left() < self._weight_bytes() / 4
        if self.options.stream_weights or (is_due and not trainer.engine.shards_weights):
            # Masters wait for train(), so that until then the model is the one that was loaded.
            options = replace(self.options, trainable_dtype=None)
            # So do the layers that backward crosses: whether they must go to the device is not known yet.
            settings = replace(self.settings.with_arguments(gradient_checkpointing=True), checkpointed_by_hand=(True,))
            plan = self._plan_storage(selection, options, settings)
            HeldWeights.of(trainer.model).apply(trainer.model, plan, device=trainer.args.device)

    @ranks.failing_together()
    def freeze_and_hold(self, resumed: tuple[int, int] | None) -> None:
        """All ranks call it. It may be called again, and changes only what has drifted since."""
        trainer, options = self.trainer, self.options
        if not trainer.freezing:
            return
        self._untie()
        if options.is_auto:
            earlier = trainer.history.selection
            known = ranks.gather(resumed or (earlier and (earlier.request.n, earlier.train_every)))[0]
            options = options.decided(*known or self.planner.choose(self.settings))
        selection = self._freeze(options)
        if not trainer.is_sharded:
            # Rank 0 decides, since the others may hold placeholders until the engine sends them its weights.
            self.storage = ranks.from_first_rank(lambda: self._plan_for_training(selection, options))
            held = HeldWeights.of(trainer.model)
            held.apply(trainer.model, self.storage, trainer.engine.shards_weights, trainer.args.device)

    def prepare_streaming(self) -> None:
        """All ranks call it."""
        if streamer := streamer_of(self.trainer.model):
            agree_between_ranks(streamer)
            ranks.run_without_timeout(streamer.take_embedding_digests)
            tell(ranks.run_without_timeout(streamer.pin_if_room), *self.storage.stream.notes)
        elif self.options.stream_weights:
            tell(Finding("stream", "note", "nothing is streamed: no layer is wholly frozen, or all fit on the device"))

    def _untie(self) -> None:
        trainer = self.trainer
        if not (self.options.untie_head and is_head_tied(trainer.model)):
            return
        if trainer.history.engine_built and trainer.engine.fixes_what_trains:
            raise FreezeError(f"{trainer.engine.name} was built with the head tied. Untie it in a new Trainer.")
        HeldWeights.of(trainer.model).apply(trainer.model, StoragePlan())  # the copy is of the weight as it was loaded
        untie_head(trainer.model, trainer.optimizer)

    def _freeze(self, options: FreezeOptions) -> Selection:
        trainer, history = self.trainer, self.trainer.history
        earlier = history.selection if trainer.is_sharded else None  # FSDP1 no longer shows the shapes to select from
        selection = earlier if earlier and earlier.request == options else select(trainer.model, options)
        check_quantized_are_frozen(trainer.model, selection)
        newly_frozen = set(selection.frozen).difference(frozen_names(trainer.model), history.were_trainable)
        if no_longer := history.were_trainable.difference(selection.requested):
            raise FreezeError(
                f"This Trainer has frozen {some(sorted(no_longer))} for an earlier request, and its optimizer leaves "
                "them out. To train them, call model.requires_grad_(True) and make a new Trainer."
            )
        if newly_frozen and history.engine_built and trainer.engine.fixes_what_trains:
            raise FreezeError(
                f"{trainer.engine.name} was built for an earlier train() call, and cannot let go of more weights now. "
                "Save the model, and make a new Trainer with FreezeTopN."
            )
        freeze_weights(trainer.model, selection)
        history.selection, history.were_trainable = selection, history.were_trainable | newly_frozen
        mark_as_frozen()
        return selection

    def _plan_storage(
        self, selection: Selection | None, options: FreezeOptions, settings: RunSettings, room: float = 0
    ) -> StoragePlan:
        model, device = self.trainer.model, self.trainer.args.device
        plan = plan_storage(LoadedWeights.in_memory(model, device), selection, options, settings, room)
        if options.stream_weights and not self.trainer.history.is_placed_by_us:
            refuse_placed_model(model, device, is_streamed=streamer_of(model) is not None)
            self.trainer.history.is_placed_by_us = True
        return plan

    def _plan_for_training(self, selection: Selection, options: FreezeOptions) -> StoragePlan:
        plan = self._plan_storage(selection, options, self.settings)
        if not (plan.stream.crossed or plan.stream.kept):
            return plan
        evaluation = self.trainer.eval_dataset, self.trainer.args.per_device_eval_batch_size
        room = self.planner.room_to_spare(self.settings, selection, *evaluation)
        if plan.stream.kept and (room is None or room < 0):
            layers = spans({part.layer or 0 for part in plan.stream.kept})
            raise FreezeError(
                f"Backward crosses frozen weights in layers {layers}, and they can be streamed only under gradient "
                "checkpointing of every layer. Pass --gradient_checkpointing, with no every_n_layers."
            )
        return self._plan_storage(selection, options, self.settings, room) if room else plan

    @ranks.tolerating_together("The search for weights that a save would lose")
    def warn_of_losses(self) -> None:
        tell(*record_split_head(self.trainer.model), *head_that_servers_drop(self.trainer.model))
        if not self.trainer.saves_its_own_way:
            tell(*lost_in_saves(self.trainer.model))

    @ranks.tolerating_together("The report")
    def report(self, selection: Selection) -> None:
        trainer, held = self.trainer, HeldWeights.of(self.trainer.model)

        def state_bytes(weight: nn.Parameter) -> int:
            # A 16-bit gradient beside three fp32 tensors, or a gradient and two moments.
            item_size = 4 if self.options.trainable_dtype else held.loaded_dtype(weight).itemsize
            return 14 if trainer.engine.casts_weights else 3 * item_size

        tell(describe(trainer.model, selection, state_bytes), *self.storage.notes)
        tell(*frozen_new_tokens(trainer.model, selection, trainer.tokenizer))
        tell(*earlier_freeze(trainer.model, selection), *no_layer_trains(trainer.model, selection))

    def prepare_engine(self, selection: Selection) -> None:
        """Mend the engine's settings. All ranks call it, and must end with the same ones, so a failure there raises."""
        trainer = self.trainer
        if trainer.history.engine_built:
            return
        search = partial(model_parts, trainer.model, selection)
        if parts := ranks.result_on_all_or_none("The search for parts that the engine must know", search):
            tell(*ranks.pooled(trainer.engine.prepare(parts)))

    def prune_optimizer(self) -> None:
        trainer, selection = self.trainer, self.trainer.history.selection
        if selection and trainer.optimizer is not None and not trainer.engine.casts_weights:
            trainer.history.pruned.prune(trainer.optimizer, trainer.model, selection)

    @tolerating_failure("Our advice on this error")
    def explain(self, error: RuntimeError) -> None:
        """Add to the message, and leave the type: callers catch it by that."""
        if isinstance(error, torch.OutOfMemoryError):
            error.args = (f"{error}\nhf_freeze: {self.planner.after_running_out(self.settings, *self.choice)}",)
        elif self.storage.dtypes.keys() - self.storage.masters.keys() and _DTYPE_CLASH.search(str(error)):
            hint = "If that is the cause, pass store_16bit=False (--freeze_store_16bit false)."
            error.args = (f"{error}\nhf_freeze: frozen weights are held in 16 bits. {hint}",)

    def _weight_bytes(self) -> int:
        streamer = streamer_of(self.trainer.model)
        resident = set(self.trainer.model.parameters()).difference(streamer.weights if streamer else ())
        return sum(weight.numel() * weight.element_size() for weight in resident)

    def _room_left(self) -> float:
        return hardware.room_left(self.options.gpu_memory, self.trainer.args.device, self._weight_bytes())

    def release_weights(self) -> None:
        if not HeldWeights.of(self.trainer.model).release(self._room_left(), self.trainer.engine.fixes_what_trains):
            tell("no room to widen the frozen weights again; they stay in 16 bits, and compute and save as fp32")
