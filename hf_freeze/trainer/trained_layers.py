"""Under stream_weights: which trainable layers stay on the device, and the errors for a run that fits nowhere."""

from collections.abc import Iterable
from dataclasses import replace

from torch import nn

from ..config.dialect import option, setting
from ..config.options import FreezeOptions
from ..config.settings import RunSettings
from ..config.stepping import Stepping
from ..findings import FreezeError
from ..freezing.selection import Selection
from ..models.tree import parameters_by_name, tensors_in
from ..planning import hardware
from ..planning.host_advice import ways_to_fit
from ..planning.live_planner import LivePlanner
from ..planning.memory.memory_estimate import Estimator
from ..planning.memory.optimizer_bytes import optimizer_family
from ..planning.memory.state_bytes import Weight
from ..planning.memory.trained_on_host import LEAST_SHARE_TO_MOVE, HostTraining, training_bytes
from ..storage import host_memory
from ..storage.choose_storage import LoadedWeights, why_trained_layers_stay, with_trained_on_host
from ..storage.storage_plan import StoragePlan
from ..text import size
from .managed import ManagedTrainer

# Of the device. With no prediction at hand, what takes more is taken not to fit.
_SHARE_THAT_SURELY_FITS = 0.5


class TrainedLayers:
    """Weighs one run's trainable weights against the device and the host."""

    def __init__(
        self, trainer: ManagedTrainer, selection: Selection, options: FreezeOptions, settings: RunSettings
    ) -> None:
        self._trainer, self._selection, self._settings = trainer, selection, settings
        self._weights = parameters_by_name(trainer.model)
        on_gpu = trainer.args.device.type == "cuda"
        self._limit = hardware.memory_limit(options.gpu_memory, on_gpu)
        self._capacity = hardware.memory_limit(None, on_gpu)  # since a lower gpu_memory is to stop no run
        self._loaded = LoadedWeights.in_memory(trainer.model, trainer.args.device)

    def held_back(self, plan: StoragePlan) -> StoragePlan:
        """The plan for the time before train(): the layers stay on the host if they may turn out not to fit."""
        settings = replace(self._settings, own_stepping=Stepping.ELEMENTS)  # the optimizer may yet be replaced
        if reason := why_trained_layers_stay(settings):
            self._refuse_if_too_large(plan, reason)
            return plan
        streaming_all = self._keeping(plan, 0)
        return streaming_all if self._takes_more_than(_SHARE_THAT_SURELY_FITS, streaming_all) else plan

    def streamed_if_needed(self, plan: StoragePlan, planner: LivePlanner) -> StoragePlan | None:
        """The plan with what does not fit left on the host, or None if all that trains stays on the device."""
        if reason := why_trained_layers_stay(self._settings):
            self._refuse_if_too_large(plan, reason)
            return None
        streaming_all = self._keeping(plan, 0)
        if not self._takes_more_than(LEAST_SHARE_TO_MOVE, streaming_all):
            return None
        evaluation = self._trainer.eval_dataset, self._trainer.args.per_device_eval_batch_size
        if_unknown = 0 if self._takes_more_than(_SHARE_THAT_SURELY_FITS, streaming_all) else None
        kept = planner.trained_layers_kept(self._settings, self._selection, *evaluation, if_unknown=if_unknown)
        if kept is None:
            return None
        streaming = self._keeping(plan, kept)
        is_host_too_small = self.bytes_to_come(streaming) > host_memory.room()
        # An optimizer that is not made yet may turn out to need all weights at once.
        if (is_host_too_small or self._trainer.behaviour.makes_own_optimizer) and self._gpu_may_hold_all(planner):
            return None
        if is_host_too_small:
            raise self._host_is_too_small(streaming, planner)
        return streaming

    def bytes_to_come(self, plan: StoragePlan) -> int:
        """What training will yet take of the host, beside the weights and the state that are in its memory now."""
        states = getattr(self._trainer.bare_optimizer, "state", {})
        of_plan = [states.get(self._weights[name]) for name in (*plan.stream.trained_names, *plan.stream.waiting_state)]
        state_bytes = sum(tensor.nbytes for tensor in tensors_in(of_plan) if tensor.is_cpu)
        return max(0, int(self._on_host(plan).beyond(self._held_per_element(plan)) - state_bytes))

    def _held_per_element(self, plan: StoragePlan) -> float:
        weights = [self._weights[name] for name in plan.stream.trained_names]
        return self._trainer.held_weights.memory_per_element(weights)

    def _keeping(self, plan: StoragePlan, trained_kept: int) -> StoragePlan:
        return with_trained_on_host(plan, self._loaded, self._selection, trained_kept)

    def _described(self, names: Iterable[str], plan: StoragePlan) -> list[Weight]:
        dtypes = self._loaded.dtypes | plan.dtypes
        tables = {module.weight for module in self._trainer.model.modules() if isinstance(module, nn.Embedding)}
        weights = {name: self._weights[name] for name in names}
        return [Weight(tuple(w.shape), dtypes[name].itemsize, True, None, w in tables) for name, w in weights.items()]

    def _on_host(self, plan: StoragePlan) -> HostTraining:
        weights = self._described(plan.stream.trained_names, plan)
        return HostTraining(weights, self._described(plan.stream.waiting_state, plan), self._settings.argument("optim"))

    def _takes_more_than(self, share_of_device: float, plan: StoragePlan) -> bool:
        return self._limit is not None and self._on_host(plan).n_bytes > share_of_device * self._limit

    def _refuse_if_too_large(self, plan: StoragePlan, why_on_device: str) -> None:
        """Raise if what trains fills the GPU before anything is computed."""
        optim = self._settings.argument("optim")
        if self._trainer.behaviour.makes_own_optimizer or not optimizer_family(optim):
            optim = "sgd"  # it may keep no state at all
        needed = training_bytes(self._described(self._selection.trainable, plan), optim)
        if self._capacity and needed > self._capacity:
            raise FreezeError(
                f"What trains takes at least {size(needed)} with its gradients and its optimizer's state, and the GPU "
                f"has {size(self._capacity)}. {why_on_device}"
            )

    def _estimator(self, planner: LivePlanner) -> Estimator:
        return planner.estimator_at_any_length.with_options(train_every=self._selection.train_every)

    def _gpu_may_hold_all(self, planner: LivePlanner) -> bool:
        needed = self._estimator(planner).with_all_trained_on_device(self._settings, self._selection.n).total
        return needed <= (self._capacity or self._limit or 0)

    def _host_is_too_small(self, plan: StoragePlan, planner: LivePlanner) -> FreezeError:
        room, fixes = host_memory.room(), []
        ways = ways_to_fit(
            self._estimator(planner), self._settings, self._selection.n, room, self._held_per_element(plan)
        )
        if ways.n:
            fixes.append(f"freeze {ways.n} layers with {option(f'FreezeTopN({ways.n})', freeze_top_layers=ways.n)}")
        if ways.optim:
            is_own = self._settings.own_stepping is not None or self._trainer.behaviour.makes_own_optimizer
            fixes.append(f"{'leave out your own optimizer and ' if is_own else ''}pass {setting(optim=ways.optim)}")
        if ways.without_masters:
            fixes.append("leave out trainable_dtype, as bf16 weights keep small updates without it")
        advice = f"To fit, {', or '.join(fixes)}." if fixes else "`hf-freeze plan` has recipes with LoRA."
        return FreezeError(
            f"What trains does not fit the GPU, and needs {size(self.bytes_to_come(plan))} more of CPU RAM; "
            f"{size(room)} is free. {advice}"
        )
