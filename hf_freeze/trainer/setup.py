"""The steps before the first batch: choosing N, freezing, storage, and readying the engine."""

import re
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import nn

from ..config.dialect import option, setting
from ..config.options import FreezeOptions
from ..config.request_in_environment import mark_as_frozen
from ..config.settings import RunSettings
from ..engines import ranks
from ..findings import Finding, FreezeError, tell, tolerating_failure
from ..freezing.apply import freeze_weights, frozen_by_us, model_parts, warn_if_still_frozen
from ..freezing.head import find_head, is_head_tied, untie_head
from ..freezing.optimizers import add_to_optimizer
from ..freezing.quantized import allow_saving, check_quantized_are_frozen
from ..freezing.report import describe, no_layer_trains
from ..freezing.selection import Selection, Selector, select
from ..freezing.token_needs import Exemptions
from ..models.known_code import unknown_code_in
from ..models.tree import frozen_names, parameters_by_name
from ..planning import hardware
from ..planning.live_planner import LivePlanner
from ..schedule.sweep_sizes import waiting_bytes
from ..storage.choose_storage import LoadedWeights, plan_storage
from ..storage.storage_plan import StoragePlan
from ..storage.streamable import refuse_placed_model, why_layer_is_too_large
from ..storage.streamer import Streamer
from ..text import some, spans
from .managed import ManagedTrainer
from .reference import notes_on_reference, share_with_reference
from .settings import describe_run
from .tokens import SEARCH, exemptions_for_data
from .trained_layers import TrainedLayers

Choice = tuple[int, int]  # N and the spacing
# Words in torch's errors for an operator that is given two dtypes.
_DTYPE_CLASH = re.compile("dtype|scalar type|BFloat16|Half")
# Under DeepSpeed a trainable element has a 16-bit gradient, an fp32 master and two fp32 moments.
_DEEPSPEED_STATE_BYTES = 14


class ModelSetup:
    """Brings a Trainer's model into the state that its options ask for."""

    def __init__(self, trainer: ManagedTrainer) -> None:
        self.trainer = trainer
        self.storage = StoragePlan()
        self._reserving: Streamer | None = None
        self._is_admitted = True  # to sweeps, as far as can be told before the run

    @property
    def options(self) -> FreezeOptions:
        """What the user has asked for, with whatever trains for the data's tokens."""
        asked, for_tokens = self.trainer.freezing or FreezeOptions(0), self.trainer.history.for_tokens
        return for_tokens.applied_to(asked) if for_tokens else asked

    @property
    def settings(self) -> RunSettings:
        settings, _findings = describe_run(self.trainer)
        return replace(settings, is_admitted=self._is_admitted)

    @property
    def choice(self) -> Choice:
        """The N and the spacing in force."""
        selection = self.trainer.history.selection
        return (selection.n, selection.train_every) if selection else (0, 1)

    @cached_property
    def planner(self) -> LivePlanner:
        trainer, were_trainable = self.trainer, self.trainer.history.were_trainable
        return LivePlanner(trainer.model, trainer.dataset, self.options, were_trainable, trainer.args.device)

    def before_placement(self) -> None:
        """Freeze, narrow and stream before the model is moved to its device, where it might not fit as it is.

        Each rank does this by itself. Under "auto" there is no N yet, and nothing is frozen.
        """
        trainer = self.trainer
        if not trainer.freezing:
            return
        self._untie()
        selection = None if self.options.is_auto else self._freeze(self.options)
        # With no N, what will train is narrowed too, so that is only for a model that would otherwise fill the card.
        is_worth_it = selection is not None or self._room_left() < self._resident_bytes() / 4
        narrows_now = is_worth_it and not trainer.engine.shards_weights  # such an engine places the model later
        if not (self.options.stream_weights or narrows_now):
            return
        # Masters wait for train(), so that until then the model is the one that was loaded.
        options = replace(self.options, trainable_dtype=None, rounding="nearest")
        # So do the layers that backward crosses: whether they must go to the device is not known yet.
        settings = replace(self.settings.with_arguments(gradient_checkpointing=True), checkpointed_by_hand=(True,))
        plan = self._plan_storage(selection, options, settings)
        if selection and options.stream_weights:
            plan = TrainedLayers(trainer, selection, options, settings).held_back(plan)
        trainer.held_weights.apply(trainer.model, plan, device=trainer.args.device)

    @ranks.failing_together()
    def freeze_and_hold(self, resumed: Choice | None, resumed_for_tokens: Exemptions | None) -> None:
        """Choose N if it is "auto", freeze, and cast and stream the weights for training. All ranks call it.

        `resumed` is the N and train_every of the checkpoint being resumed, which "auto" then takes over.
        `resumed_for_tokens` is what trained for its tokens, and is None unless the run resumes.
        It may be called again, and changes only what has drifted since.
        """
        trainer = self.trainer
        if not trainer.freezing:
            return
        self._untie()
        if trainer.history.shared_with_reference:
            trainer.history.shared_with_reference.undo_freezing_of_reference()
        if self.options.stream_weights:
            modules = list(trainer.model.modules())
            self._is_admitted = not (trainer.refusal_to_reorder(is_training=True) or unknown_code_in(modules))
        options = self._decided_options(resumed)
        if self._exempt_for_tokens(options, resumed_for_tokens):
            options = self._decided_options(resumed)
        selection = self._freeze(options)
        if not trainer.is_sharded:
            # Rank 0 decides, since the others may hold placeholders until the engine sends them its weights.
            self.storage = ranks.from_first_rank(lambda: self._plan_for_training(selection, options))
            trainer.held_weights.apply(trainer.model, self.storage, trainer.engine.shards_weights, trainer.args.device)
            share_with_reference(trainer)

    def _decided_options(self, resumed: Choice | None) -> FreezeOptions:
        """The options with a number for each "auto": the checkpoint's, an earlier call's, or else the planner's."""
        if not self.options.is_auto:
            return self.options
        earlier = self.trainer.history.selection
        known = resumed or (earlier and (earlier.request.n, earlier.train_every))
        n, train_every = ranks.gather(known)[0] or self.planner.choose(self.settings)
        return self.options.decided(n, train_every)

    def _exempt_for_tokens(self, options: FreezeOptions, resumed: Exemptions | None) -> bool:
        """Let train what the data's tokens need, if that is still to be decided. Returns whether anything does."""
        trainer, history = self.trainer, self.trainer.history
        if history.for_tokens is not None or history.engine_built:
            return False
        exemptions = resumed
        if exemptions is None and not options.only_checks:
            search = partial(exemptions_for_data, trainer, select(trainer.model, options))
            exemptions = ranks.result_on_all_or_none(SEARCH, search)
        history.for_tokens = exemptions or Exemptions()
        if not exemptions:
            return False
        self._untie()
        self._thaw(Selector(trainer.model, FreezeOptions(0, keep=exemptions.keep)).keep & frozen_by_us(trainer.model))
        vars(self).pop("planner", None)  # it knew the model as it was
        return True

    def _thaw(self, names: set[str]) -> None:
        """Undo our own freeze of these weights, which came before the data was seen."""
        weights = parameters_by_name(self.trainer.model)
        for name in sorted(names):
            weights[name].requires_grad_(True)
            add_to_optimizer(self.trainer.optimizer, weights[name], beside=weights[name])
        self.trainer.history.were_trainable -= names

    def _untie(self) -> None:
        """Give a tied head its own weight, if that was asked for."""
        trainer = self.trainer
        if not (self.options.untie_head and is_head_tied(trainer.model)):
            return
        if trainer.history.engine_built and trainer.engine.needs_fixed_trainable_set:
            raise FreezeError(f"{trainer.engine.name} was built with the head tied. Untie it in a new Trainer.")
        tied_weight = find_head(trainer.model).module.weight
        copy = untie_head(trainer.model, trainer.held_weights.recast.loaded_dtype(tied_weight))
        add_to_optimizer(trainer.optimizer, copy, beside=tied_weight)

    def _freeze(self, options: FreezeOptions) -> Selection:
        """Select the weights and freeze them. Raises if an earlier train() call rules that out."""
        trainer, history = self.trainer, self.trainer.history
        selection = history.selection
        # Once FSDP1 has sharded the model, it no longer shows the shapes to select from.
        if selection is None or not trainer.is_sharded or selection.request != options:
            selection = select(trainer.model, options)
        check_quantized_are_frozen(trainer.model, selection)
        allow_saving(trainer.model)

        if no_longer_requested := history.were_trainable.difference(selection.requested):
            raise FreezeError(
                f"This Trainer has frozen {some(sorted(no_longer_requested))} for an earlier request, and its "
                "optimizer leaves them out. To train them, call model.requires_grad_(True) and make a new Trainer."
            )
        newly_frozen = set(selection.frozen).difference(frozen_names(trainer.model), history.were_trainable)
        if newly_frozen and history.engine_built and trainer.engine.needs_fixed_trainable_set:
            raise FreezeError(
                f"{trainer.engine.name} was built for an earlier train() call, and cannot let go of more weights now. "
                "Save the model, and make a new Trainer with FreezeTopN."
            )
        freeze_weights(trainer.model, selection)
        history.selection = selection
        history.were_trainable = history.were_trainable | newly_frozen
        mark_as_frozen()
        return selection

    def _plan_storage(
        self, selection: Selection | None, options: FreezeOptions, settings: RunSettings, room: float = 0
    ) -> StoragePlan:
        """Plan for the real model. The first plan that streams also checks that the model is still on the host."""
        trainer = self.trainer
        loaded = LoadedWeights.in_memory(trainer.model, trainer.args.device)
        plan = plan_storage(loaded, selection, options, settings, room)
        limit = hardware.memory_limit(options.gpu_memory, trainer.args.device.type == "cuda")
        if reason := why_layer_is_too_large(plan.stream, limit):
            raise FreezeError(reason)
        if options.stream_weights and not trainer.history.is_placed_by_us:
            refuse_placed_model(trainer.model, trainer.args.device, trainer.held_weights.is_streaming)
            trainer.history.is_placed_by_us = True
        return plan

    def _plan_for_training(self, selection: Selection, options: FreezeOptions) -> StoragePlan:
        """The plan with as many layers on the device as there is room for: those that train, and then crossed ones."""
        settings = self.settings
        plan = self._plan_storage(selection, options, settings)
        if options.stream_weights:
            trained = TrainedLayers(self.trainer, selection, options, settings)
            if streaming := trained.streamed_if_needed(plan, self.planner):
                return streaming
        if not (plan.stream.crossed or plan.stream.kept):
            return plan
        evaluation = self.trainer.eval_dataset, self.trainer.args.per_device_eval_batch_size
        room = self.planner.room_to_spare(settings, selection, *evaluation)
        # With no room given, layers are kept only because they are not checkpointed.
        if plan.stream.kept and (room is None or room < 0):
            layers = spans({part.layer or 0 for part in plan.stream.kept})
            for_tokens = (self.trainer.history.for_tokens or Exemptions()).keep
            cause = f" to reach {some(for_tokens)}, which trains for new tokens" if for_tokens else ""
            raise FreezeError(
                f"Backward crosses frozen weights in layers {layers}{cause}, and they can be streamed only under "
                f"gradient checkpointing of every layer. Pass {setting(gradient_checkpointing=True)}, with no "
                "every_n_layers."
            )
        if room is None or room <= 0:
            return replace(plan, stream=replace(plan.stream, is_tight=self.planner.may_run_out(room)))
        keeping = self._plan_storage(selection, options, settings, room)
        if not (settings.is_swept and keeping.stream.crossed and keeping.stream.kept):
            return keeping
        room = self.planner.room_to_spare(replace(settings, is_admitted=False), selection, *evaluation)
        without_sweeps = plan.stream.keeping(room or 0)
        return keeping if without_sweeps == keeping.stream else replace(keeping, stream_without_sweeps=without_sweeps)

    def reserve_host_memory(self) -> None:
        """Tell the streamer what training will yet take of the host, so that pinning and sweeps leave that free."""
        trainer, selection = self.trainer, self.trainer.history.selection
        if selection and trainer.held_weights.is_streaming:
            to_come = TrainedLayers(trainer, selection, self.options, self.settings).bytes_to_come(self.storage)
            self._reserving = trainer.held_weights.streamer
            self._reserving.host_bytes_to_come = to_come

    def end_reservation(self) -> None:
        """Call it after an optimizer step, by when that memory has been taken."""
        if self._reserving:
            self._reserving.host_bytes_to_come, self._reserving = 0, None

    def make_room_for_checkpoints(self) -> None:
        """Stream the layers that were kept on the device in the room which sweeps leave, if there are any."""
        trainer, plan = self.trainer, self.storage.stream_without_sweeps
        if plan:
            self.storage = replace(self.storage, stream=plan, stream_without_sweeps=None)
            trainer.held_weights.place(trainer.model, plan, trainer.args.device)
            share_with_reference(trainer)

    @ranks.tolerating_together("The report")
    def report(self, selection: Selection) -> None:
        """Say what froze, and warn of what that makes impossible."""
        trainer, held = self.trainer, self.trainer.held_weights

        def state_bytes(weight: nn.Parameter) -> int:
            if trainer.engine.casts_weights:
                return _DEEPSPEED_STATE_BYTES
            item_size = 4 if self.storage.masters else held.recast.loaded_dtype(weight).itemsize
            return 3 * item_size  # a gradient and two moments

        tell(describe(trainer.model, selection, state_bytes), *self.storage.notes, *notes_on_reference(trainer))
        tell(*warn_if_still_frozen(trainer.model, selection), *no_layer_trains(trainer.model, selection))

    def prepare_streaming(self, selection: Selection) -> None:
        """Ready the streamed weights, and say where they are. All ranks call it."""
        held = self.trainer.held_weights
        if held.is_streaming:
            held.streamer.house_trained()
            self.reserve_host_memory()
            tell(*held.prepare_streaming(reserved=self._bytes_of_waiting_inputs(selection)), *self.storage.stream.notes)
        elif self.storage.stream.waiting_state:
            tell(*self.storage.stream.notes)
        elif self.options.stream_weights:
            tell(Finding("stream", "note", "nothing is streamed: no layer is wholly frozen, or all fit on the GPU"))

    def _bytes_of_waiting_inputs(self, selection: Selection) -> int:
        """About what the layers' inputs will take on the host in a step's sweep."""
        trainer, args = self.trainer, self.trainer.args
        if not self.storage.stream.is_swept_backward(self.settings):
            return 0
        samples = args.gradient_accumulation_steps * args.per_device_train_batch_size
        tokens = samples * self.planner.usual_length()
        hidden_bytes = tokens * trainer.hidden_bytes_per_token
        return waiting_bytes(hidden_bytes, kept_inputs=selection.stack.depth - selection.first_crossed)

    def prune_optimizer(self) -> None:
        """Take the frozen weights out of an optimizer that exists already. DeepSpeed leaves them out by itself."""
        trainer, selection = self.trainer, self.trainer.history.selection
        if selection and trainer.optimizer is not None and not trainer.engine.casts_weights:
            trainer.history.pruned.prune(trainer.optimizer, trainer.model, selection)

    def prepare_engine(self, selection: Selection) -> None:
        """Mend the engine's settings. All ranks call it, and must end with the same ones, so a failure there raises."""
        trainer = self.trainer
        if trainer.history.engine_built:
            return
        search = partial(model_parts, trainer.model, selection)
        if parts := ranks.result_on_all_or_none("The search for parts that the engine must know", search):
            tell(*ranks.gather_unique(trainer.engine.prepare(parts)))

    @tolerating_failure("Our advice on this error")
    def add_advice_to(self, error: RuntimeError) -> None:
        """Add a line to an error that we may know the cure for. Its type stays, since callers catch it by that."""
        has_narrowed = bool(self.storage.dtypes.keys() - self.storage.masters.keys())
        if isinstance(error, torch.OutOfMemoryError):
            advice = self.planner.out_of_memory_advice(self.settings, *self.choice)
        elif has_narrowed and _DTYPE_CLASH.search(str(error)):
            turn_off = option("store_16bit=False", freeze_store_16bit=False)
            advice = f"frozen weights are held in 16 bits. If that is the cause, pass {turn_off}."
        else:
            return
        error.args = (f"{error}\nhf_freeze: {advice}",)

    def restore_dtypes(self) -> None:
        """After training, give the weights the dtypes that they were loaded in, if there is room."""
        keep_masters = self.trainer.engine.needs_fixed_trainable_set
        if not self.trainer.held_weights.restore_dtypes(self._room_left(), keep_masters):
            tell("no room to widen the frozen weights again; they stay in 16 bits, and compute and save as fp32")

    def _resident_bytes(self) -> int:
        """The size of the weights that are not streamed."""
        resident = set(self.trainer.model.parameters()).difference(self.trainer.held_weights.streamer.weights)
        return sum(weight.numel() * weight.element_size() for weight in resident)

    def _room_left(self) -> float:
        """The device's spare bytes, beside its peak use so far or the resident weights, whichever is more."""
        return hardware.room_left(self.options.gpu_memory, self.trainer.args.device, self._resident_bytes())
