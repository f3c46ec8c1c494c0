"""Under stream_weights: which trainable layers stay on the device, and the errors for a run that fits nowhere."""

import torch

from ..config.dialect import option, setting
from ..config.options import FreezeOptions
from ..config.settings import RunSettings
from ..findings import FreezeError
from ..freezing.selection import Selection
from ..models.lazy_weight import is_lazy
from ..models.tree import parameters_by_name, tensors_in
from ..planning import hardware, host_advice
from ..planning.live_planner import LivePlanner
from ..planning.memory.state_bytes import Weight
from ..planning.memory.trained_on_host import LEAST_SHARE_TO_MOVE, HostTraining, training_bytes
from ..storage import host_memory
from ..storage.choose_storage import why_trained_layers_stay
from ..storage.storage_plan import StoragePlan
from ..text import size
from .managed import ManagedTrainer


class TrainedLayers:
    """Weighs one run's trainable weights against the device and the host."""

    def __init__(self, trainer: ManagedTrainer, selection: Selection, options: FreezeOptions) -> None:
        self._trainer, self._selection = trainer, selection
        self._weights = parameters_by_name(trainer.model)
        self._recast = trainer.held_weights.recast
        self._on_gpu = trainer.args.device.type == "cuda"
        self._limit = hardware.memory_limit(options.gpu_memory, self._on_gpu)

    def _described(self, names: tuple[str, ...], plan: StoragePlan) -> list[Weight]:
        described = []
        for name in names:
            dtype = plan.dtypes.get(name) or self._recast.loaded_dtype(self._weights[name])
            described.append(Weight(tuple(self._weights[name].shape), dtype.itemsize, True, layer=None))
        return described

    def _on_host(self, plan: StoragePlan, settings: RunSettings) -> HostTraining:
        weights, only_state = plan.stream.trained_names, plan.stream.waiting_state
        return HostTraining(
            self._described(weights, plan), self._described(only_state, plan), settings.argument("optim")
        )

    def take_more_than(self, share: float, streaming_all: StoragePlan, settings: RunSettings) -> bool:
        """Whether all that could go to the host would take more than this share of the device."""
        return self._limit is not None and self._on_host(streaming_all, settings).n_bytes > share * self._limit

    def refuse_if_too_large(self, plan: StoragePlan, settings: RunSettings) -> None:
        """Raise if they have to stay on the device, and fill it before anything is computed."""
        reason = why_trained_layers_stay(settings)
        capacity = hardware.memory_limit(None, on_gpu=True) if self._on_gpu else self._limit
        needed = training_bytes(self._described(self._selection.trainable, plan), settings.argument("optim"))
        if reason and capacity and needed > capacity:
            raise FreezeError(
                f"What trains takes {size(needed)} with its gradients and its optimizer's state, and the GPU has "
                f"{size(capacity)}. {reason}"
            )

    def count_on_device(self, planner: LivePlanner, streaming_all: StoragePlan, settings: RunSettings) -> int | None:
        """How many of the layers stay on the device, or None if all that trains does, with all its state."""
        if not self.take_more_than(LEAST_SHARE_TO_MOVE, streaming_all, settings):
            return None
        evaluation = self._trainer.eval_dataset, self._trainer.args.per_device_eval_batch_size
        if_unknown = 0 if self.take_more_than(0.5, streaming_all, settings) else None
        return planner.trained_layers_kept(settings, self._selection, *evaluation, if_unknown=if_unknown)

    def host_has_room(self, planner: LivePlanner, plan: StoragePlan, settings: RunSettings) -> bool:
        """Whether the plan fits the host. Raises if it does not, unless the GPU alone may just hold the run."""
        needed = self._on_host(plan, settings).n_bytes
        available = host_memory.room() + self._bytes_held_already(plan)
        if needed <= available:
            return True
        estimator = planner.estimator_at_any_length.with_options(train_every=self._selection.train_every)
        if estimator.with_all_trained_on_device(settings, self._selection.n).total <= (self._limit or 0):
            return False
        ways = host_advice.ways_to_fit(estimator.without_tracing(), settings, self._selection.n, available)
        fixes = []
        if ways.n:
            fixes.append(f"freeze {ways.n} layers with {option(f'FreezeTopN({ways.n})', freeze_top_layers=ways.n)}")
        if ways.optim:
            fixes.append(f"pass {setting(optim=ways.optim)}")
        if ways.without_masters:
            fixes.append("leave out trainable_dtype, as bf16 weights keep small updates without it")
        fix = f"To fit, {', or '.join(fixes)}." if fixes else "`hf-freeze plan` has recipes with LoRA."
        raise FreezeError(
            f"What trains does not fit the GPU, and needs {size(needed)} of CPU RAM; {size(available)} is free. {fix}"
        )

    def bytes_to_come(self, plan: StoragePlan, settings: RunSettings) -> int:
        """What gradients and the optimizer's state will yet take of the host."""
        return max(0, self._on_host(plan, settings).n_bytes - self._bytes_held_already(plan))

    def _bytes_held_already(self, plan: StoragePlan) -> int:
        """Of what the plan leaves on the host, the weights and the state that are in its memory now."""
        weights = [self._weights[name] for name in plan.stream.trained_names]
        pinning = self._trainer.held_weights.streamer.pinning
        held: list[torch.Tensor] = [w for w in weights if w.is_cpu and not is_lazy(w) and pinning.is_in_memory(w)]
        states = getattr(self._trainer.bare_optimizer, "state", {})
        for weight in (*weights, *(self._weights[name] for name in plan.stream.waiting_state)):
            held += [tensor for tensor in tensors_in(states.get(weight)) if tensor.is_cpu]
        return sum(tensor.nbytes for tensor in held)
