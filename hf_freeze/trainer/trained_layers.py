"""Under stream_weights: which trainable layers stay on the device, and the errors for a run that fits nowhere."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from ..config.dialect import option, setting
from ..config.options import FreezeOptions
from ..config.settings import RunSettings
from ..config.stepping import Stepping
from ..findings import FreezeError
from ..freezing.selection import Selection
from ..models.lazy_weight import is_lazy
from ..models.tree import parameters_by_name, tensors_in
from ..planning import hardware
from ..planning.host_advice import WaysToFit, ways_to_fit
from ..planning.live_planner import LivePlanner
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
        self._on_gpu = trainer.args.device.type == "cuda"
        self._limit = hardware.memory_limit(options.gpu_memory, self._on_gpu)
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
        return streaming if self._host_has_room(streaming, planner) else None

    def bytes_to_come(self, plan: StoragePlan) -> int:
        """What gradients and the optimizer's state will yet take of the host."""
        return max(0, self._on_host(plan).n_bytes - self._bytes_held_already(plan))

    def _keeping(self, plan: StoragePlan, trained_kept: int) -> StoragePlan:
        return with_trained_on_host(plan, self._loaded, self._selection, trained_kept)

    def _described(self, names: Iterable[str], plan: StoragePlan) -> list[Weight]:
        dtypes = self._loaded.dtypes | plan.dtypes
        return [Weight(tuple(self._weights[name].shape), dtypes[name].itemsize, True, layer=None) for name in names]

    def _on_host(self, plan: StoragePlan) -> HostTraining:
        weights = self._described(plan.stream.trained_names, plan)
        return HostTraining(weights, self._described(plan.stream.waiting_state, plan), self._settings.argument("optim"))

    def _takes_more_than(self, share_of_device: float, plan: StoragePlan) -> bool:
        return self._limit is not None and self._on_host(plan).n_bytes > share_of_device * self._limit

    def _refuse_if_too_large(self, plan: StoragePlan, why_on_device: str) -> None:
        """Raise if what trains fills the GPU before anything is computed. A lower gpu_memory stops no run."""
        capacity = hardware.memory_limit(None, self._on_gpu)
        needed = training_bytes(self._described(self._selection.trainable, plan), self._settings.argument("optim"))
        if capacity and needed > capacity:
            raise FreezeError(
                f"What trains takes {size(needed)} with its gradients and its optimizer's state, and the GPU has "
                f"{size(capacity)}. {why_on_device}"
            )

    def _host_has_room(self, plan: StoragePlan, planner: LivePlanner) -> bool:
        """Whether the plan fits the host. Raises if it does not, unless the GPU alone may just hold the run."""
        needed = self._on_host(plan).n_bytes
        available = host_memory.room() + self._bytes_held_already(plan)
        if needed <= available:
            return True
        settings, n = self._settings, self._selection.n
        estimator = planner.estimator_at_any_length.with_options(train_every=self._selection.train_every)
        if estimator.with_all_trained_on_device(settings, n).total <= (self._limit or 0):
            return False
        raise FreezeError(
            f"What trains does not fit the GPU, and needs {size(needed)} of CPU RAM; {size(available)} is free. "
            f"{_as_advice(ways_to_fit(estimator, settings, n, available))}"
        )

    def _bytes_held_already(self, plan: StoragePlan) -> int:
        """Of what the plan leaves on the host, the weights and the state that are in its memory now."""
        weights = [self._weights[name] for name in plan.stream.trained_names]
        pinning = self._trainer.held_weights.streamer.pinning
        held: list[torch.Tensor] = [w for w in weights if w.is_cpu and not is_lazy(w) and pinning.is_in_memory(w)]
        states = getattr(self._trainer.bare_optimizer, "state", {})
        for weight in (*weights, *(self._weights[name] for name in plan.stream.waiting_state)):
            held += [tensor for tensor in tensors_in(states.get(weight)) if tensor.is_cpu]
        return sum(tensor.nbytes for tensor in held)


def _as_advice(ways: WaysToFit) -> str:
    fixes = []
    if ways.n:
        fixes.append(f"freeze {ways.n} layers with {option(f'FreezeTopN({ways.n})', freeze_top_layers=ways.n)}")
    if ways.optim:
        fixes.append(f"pass {setting(optim=ways.optim)}")
    if ways.without_masters:
        fixes.append("leave out trainable_dtype, as bf16 weights keep small updates without it")
    return f"To fit, {', or '.join(fixes)}." if fixes else "`hf-freeze plan` has recipes with LoRA."
