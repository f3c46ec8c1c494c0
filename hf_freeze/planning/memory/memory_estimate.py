"""The memory of one run at any number of frozen layers, with as much on the device as there is room for."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from operator import attrgetter
from typing import Any

from ...config.settings import RunSettings
from ...models.quantizers import method_of
from ...storage.choose_storage import plan_storage, why_trained_layers_stay, with_trained_on_host
from ...storage.storage_plan import StoragePlan
from ..tracing.operations import Work
from .activation_peak import Peak, Peaks
from .memory_margins import streaming_limit
from .optimizer_bytes import optimizer_family, step_temporaries
from .quantized_bytes import packed_size, packed_weights
from .run_memory import ALLOCATOR_SHARE, Estimate, RunMemory
from .trained_on_host import LEAST_SHARE_TO_MOVE, HostTraining, training_bytes

_NO_PEAK = Peak(0, 0, 0)


class Estimator(RunMemory):
    """Chooses the weights' places as a run would, and estimates that run."""

    def with_options(self, **changes: Any) -> "Estimator":
        """Return a copy with other freezing options. It shares all that has been traced."""
        other = copy.copy(self)
        other.options = replace(self.options, **changes)
        return other

    def quantized(self, quantization: Mapping[str, Any] | None) -> "Estimator":
        """Return a copy for the model as this quantization_config would load it."""
        other = copy.copy(self)
        other.quantization = quantization
        other.loaded = copy.copy(self.loaded)
        other.loaded.packed = packed_weights(self.model, quantization, self.experts)
        return other

    def without_tracing(self) -> "Estimator":
        """Return a copy that takes activations from the rough formula."""
        other = copy.copy(self)
        other.peaks = Peaks(self.model, None)
        return other

    def not_modelled(self, settings: RunSettings) -> list[str]:
        """List what may make the run need less than its estimate, or more. Ask after estimating."""
        gaps = list(settings.not_modelled)
        if settings.compiles:
            gaps.append("torch.compile")
        if not optimizer_family(settings.argument("optim")):
            gaps.append(f"the optimizer {settings.argument('optim')}")
        if settings.checkpointing_keywords.get("offload"):
            gaps.append("offloaded activations")
        if settings.argument("use_liger_kernel") and not self.liger_applies:
            gaps.append("Liger on this architecture")
        if self.peaks.failure:
            gaps.append(f"this model's activations, which could not be traced ({self.peaks.failure})")
        if self.quantization is not None and packed_size(self.quantization) is None:
            gaps.append(f"{method_of(self.quantization)} quantization")
        return gaps

    def choices(self) -> list[int]:
        """List every n that leaves something to train."""
        return [n for n in range(self.selector.stack.depth) if self.select(n).trainable]

    def estimate(self, settings: RunSettings, n: int) -> Estimate:
        """Estimate the run's memory."""
        return self._estimate(settings, n, self.storage(settings, n))

    def work(self, settings: RunSettings, n: int) -> Work:
        """Return the operations of one micro-batch."""
        return self._work(settings, n, self.storage(settings, n))

    def without_activations(self, settings: RunSettings, n: int) -> Estimate:
        """Estimate a lower bound that needs no trace, by leaving out activations and logits."""
        resident = self._smallest_storage(settings, n)
        estimate = self._estimate(settings, n, resident, _NO_PEAK)
        if not self._may_stream_trained(settings, n, resident):
            return estimate
        streamed = self._estimate(settings, n, self._with_trained_on_host(resident, n, 0), _NO_PEAK)
        # The least that the host takes is for what the device cannot hold even now.
        on_host = max(0, estimate.total - (self.limit or 0)) / (1 + ALLOCATOR_SHARE)
        return replace(min(estimate, streamed, key=attrgetter("total")), host_bytes=int(on_host))

    def with_all_trained_on_device(self, settings: RunSettings, n: int) -> Estimate:
        """Estimate the run as it would be if only frozen weights could be streamed."""
        return self._estimate(settings, n, self._smallest_storage(settings, n))

    def room_to_spare(self, settings: RunSettings, n: int) -> float:
        """Return the bytes left for more tensors on the device, with all frozen layers streamed. May be negative."""
        smallest = self._smallest_storage(settings, n)
        room = self._room_beside(settings, n, smallest)
        # With all layers kept there is no sweep. And one that is narrowed could not go back, should sweeps end.
        is_narrowed = bool(self.loaded.narrowable) and settings.precision is not None and self.options.store_16bit
        if room > 0 and settings.is_swept and (is_narrowed or not smallest.stream.keeping(room).crossed):
            return max(0, self.room_to_spare(replace(settings, is_admitted=False), n))
        return room

    def _room_beside(self, settings: RunSettings, n: int, storage: StoragePlan, peak: Peak | None = None) -> float:
        needed = self._estimate(settings, n, storage, peak).total
        return (streaming_limit(settings, self.limit or 0) - needed) / (1 + ALLOCATOR_SHARE)

    def trained_layers_kept(
        self, settings: RunSettings, n: int, set_aside: Callable[[], float] = lambda: 0
    ) -> int | None:
        """Return how many trainable layers stay on the device, or None if all that trains does, with all its state.

        `set_aside` gives the bytes that layers must leave free, if not all fit.
        """
        resident = self._smallest_storage(settings, n)
        if not self._may_stream_trained(settings, n, resident):
            return None
        if self._room_beside(settings, n, resident, _NO_PEAK) >= 0 and self._room_beside(settings, n, resident) >= 0:
            return None
        streamed = self._with_trained_on_host(resident, n, 0)
        if not streamed.stream.trained or self._room_beside(settings, n, streamed, _NO_PEAK) <= 0:
            return 0
        # A layer cannot leave in mid-run with its state, so there has to be room even if sweeps end.
        room = self._room_beside(replace(settings, is_admitted=False), n, streamed) - set_aside()
        largest = self._trainable(max(streamed.stream.trained, key=attrgetter("n_bytes")).names, streamed)
        cost = training_bytes(largest, settings.argument("optim"))
        if not streamed.rounded:
            cost += int(step_temporaries(settings, largest))
        return max(0, int(room // cost))

    def host_training(self, settings: RunSettings, n: int) -> HostTraining:
        """Return what is on the host, of all that trains."""
        return self._on_host(settings, self.storage(settings, n))

    def _may_stream_trained(self, settings: RunSettings, n: int, resident: StoragePlan) -> bool:
        if not (self.options.stream_weights and self.limit) or why_trained_layers_stay(settings):
            return False
        movable = self._on_host(settings, self._with_trained_on_host(resident, n, 0))
        return movable.n_bytes > LEAST_SHARE_TO_MOVE * self.limit

    def _with_trained_on_host(self, storage: StoragePlan, n: int, trained_kept: int) -> StoragePlan:
        return with_trained_on_host(storage, self.loaded, self.select(n), trained_kept)

    def more_to_evaluate(self, settings: RunSettings, n: int, tokens: int) -> float:
        """Return the bytes that an evaluation batch of `tokens` tokens needs beyond a training step.

        Only logits are compared. Evaluation is taken to build them all, even if training uses a fused loss.
        """
        training_tokens = self.seq_len * settings.sequences_per_batch
        without_fused_loss = replace(settings.with_arguments(use_liger_kernel=False), chunked_loss=False)
        full_logits = self.estimate(without_fused_loss, n).parts["logits"]
        training_logits = self.estimate(settings, n).parts["logits"]
        return max(0, full_logits * tokens / training_tokens - training_logits)

    def storage(self, settings: RunSettings, n: int) -> StoragePlan:
        """Return how the weights are stored with `n` layers frozen: in which dtypes, and which are streamed."""
        # A plan asks again and again. Copies share the table, so the key has all that a copy may change.
        key = repr(settings), n, self.options, self.limit, self.seq_len, self.loaded, self.loading, self.peaks
        if key not in self._storages:
            self._storages[key] = self._choose_storage(settings, n)
        return self._storages[key]

    def _choose_storage(self, settings: RunSettings, n: int) -> StoragePlan:
        smallest = self._smallest_storage(settings, n)
        if (trained_kept := self.trained_layers_kept(settings, n)) is not None:
            return self._with_trained_on_host(smallest, n, trained_kept)
        if smallest.stream.crossed and self.limit:
            # A streamed layer that backward passes through is copied twice a step, so spare VRAM goes to keeping those.
            spare_bytes = self.room_to_spare(settings, n)
            return plan_storage(self.loaded, self.select(n), self.options, settings, spare_bytes)
        return smallest

    def _smallest_storage(self, settings: RunSettings, n: int) -> StoragePlan:
        """Plan the weights' storage with no frozen layer kept on the device that could be streamed."""
        return plan_storage(self.loaded, self.select(n), self.options, settings)
