"""An optimizer step's time: the GPU's work, and the waits for the link, the disk, other GPUs and an offload."""

import math
from dataclasses import dataclass
from functools import cached_property

from ...config.dialect import setting
from ...config.settings import RunSettings
from ...text import size
from ..data_lengths import DataLengths
from ..hardware import Machine
from ..memory.memory_estimate import Estimator
from ..memory.model_states import engine_name
from ..memory.run_memory import Estimate
from ..memory.sharded_states import USUAL_GPUS_PER_MACHINE, fsdp_shards
from ..memory.streamed_bytes import Streaming, hidden_bytes_of_a_token
from ..memory.trained_on_host import HostTraining
from ..tracing.operations import Operations
from .kernel_time import Cause, Seconds, link_seconds, memory_seconds, seconds_on

# What a plan cannot know of a machine.
UNPINNED_BYTES_PER_SECOND = 6.9e9  # the H100's link
CACHE_BYTES_PER_SECOND = 1e9  # the H100 machine's disk (1.5), host copy (4.6) and unpinned link (6.9), in a row
NETWORK_GB_PER_SECOND = 25  # for each GPU, between machines
HOST_ADAM_PARAMETERS_PER_SECOND = 1e9  # on each machine
# With Adam, widening, the step in fp32 and rounding move 96 bytes an element, where a step in bf16 moves 14.
_TRAFFIC_OF_STOCHASTIC_ROUNDING = 96 / 14
_WAITS = (Cause.LINK, Cause.DISK, Cause.PEERS, Cause.OFFLOAD)
_NOTABLE_WAIT = 0.2  # of a step


@dataclass(frozen=True)
class Speed:
    """The predicted speed of a run whose samples have the lengths of its data, or else all the planned length."""

    step_seconds: float
    tokens_per_second: float  # of all ranks together
    cause: Cause  # the bottleneck
    remedy: str
    waiting_share: float  # of a step, in which the GPU is idle
    accumulation_to_hide: int | None  # the copies of streamed layers that backward crosses, if there are any
    cached_step_seconds: float  # once the first N layers' output comes from the cache

    @property
    def bottleneck(self) -> str:
        """Words for what limits the speed, and for what would lift that."""
        return f"{self.cause.value}; {self.remedy}"


def predict_speed(
    machine: Machine,
    estimator: Estimator,
    settings: RunSettings,
    estimate: Estimate,
    streaming: Streaming | None,
    lengths: DataLengths | None = None,
) -> Speed:
    """Predict the speed of the run that has this estimate of its memory."""
    fill = lengths.fill(estimator.seq_len, settings.argument("per_device_train_batch_size")) if lengths else 1
    return _StepTimer(machine, estimator, settings, estimate, streaming, fill).speed()


class _StepTimer:
    """Adds up one optimizer step of one rank. Its batches have the share `fill` of the planned length."""

    def __init__(
        self,
        machine: Machine,
        estimator: Estimator,
        settings: RunSettings,
        estimate: Estimate,
        streaming: Streaming | None,
        fill: float,
    ) -> None:
        self.card, self.disk_speed = machine.card, machine.disk_speed
        self.estimator, self.settings, self.fill = estimator, settings, fill
        self.estimate, self.streaming = estimate, streaming
        self.work = estimator.work(settings, estimate.n)
        self.first_crossed = estimator.select(estimate.n).first_crossed
        self.ranks = settings.world_size or 1
        self.batches: int = settings.argument("gradient_accumulation_steps")
        self.forward_passes = self.batches * (1 + settings.task.extra_passes)
        self.batch_tokens = fill * estimator.seq_len * settings.sequences_per_batch

    def speed(self) -> Speed:
        """Time the step, and find its bottleneck."""
        prefix = self._prefix()
        step = Seconds()
        for part in (prefix, *self._crossed_layers(), self._outside_layers()):
            step.add(part)
        step.wait_for(Cause.PEERS, self._communication())
        step[Cause.OFFLOAD] += self._offload()
        step[Cause.LINK] += self._round_trips
        step[Cause.CACHE] += self._cache_traffic()
        step[Cause.MEMORY] += self._updates()

        longest_wait = max(_WAITS, key=step.__getitem__)
        cause = longest_wait if step[longest_wait] >= _NOTABLE_WAIT * step.total else max(step, key=step.__getitem__)
        return Speed(
            step_seconds=step.total,
            tokens_per_second=self.batches * self.batch_tokens * self.ranks / step.total,
            cause=cause,
            remedy=self._remedy(cause),
            waiting_share=sum(step[wait] for wait in _WAITS) / step.total,
            accumulation_to_hide=self.accumulation_to_hide,
            cached_step_seconds=step.total - prefix.total,
        )

    # The GPU's own work

    def _layers(self, layers: list[Operations], passes: float) -> Seconds:
        """Time so many passes through these layers."""
        seconds = Seconds()
        timed: dict[int, Seconds] = {}  # layers of one role share their operations
        for operations in layers:
            if id(operations) not in timed:
                timed[id(operations)] = seconds_on(self.card, operations, self.fill)
            seconds.add(timed[id(operations)], passes)
        return seconds

    def _prefix(self) -> Seconds:
        """Time the layers that backward does not reach. A copy of one serves a window, which may span steps."""
        seconds = self._layers(self.work.forward[: self.first_crossed], self.forward_passes)
        if self.streaming:
            copies = self.forward_passes * self.batch_tokens / self.streaming.tokens_per_window
            self._wait_for_copies(seconds, copies * self.streaming.prefix_bytes)
        return seconds

    def _crossed_layers(self) -> tuple[Seconds, Seconds]:
        """Time the other layers, going forward and going backward."""
        forward = self._layers(self.work.forward[self.first_crossed :], self.forward_passes)
        backward = self._layers(self.work.backward, self.batches)
        if self.streaming:
            bytes_per_batch = self.streaming.crossed_bytes / self.streaming.batches_per_copy
            # What backward has read waits for forward in the room of the layers' inputs, if the step is one sweep.
            read_already = self.streaming.waiting_inputs if self.streaming.shares_copies else 0
            trained_per_batch = self.streaming.trained_bytes / self.streaming.batches_per_copy
            passes = self.forward_passes
            forward.wait_for(*self._copy_time(passes * bytes_per_batch, read_already, passes * trained_per_batch))
            backward.wait_for(*self._copy_time(self.batches * bytes_per_batch, 0, self.batches * trained_per_batch))
        return forward, backward

    def _outside_layers(self) -> Seconds:
        # This has the head's backward pass in it too, of which an extra forward pass is about a third.
        return self._layers([self.work.outside], self.batches * (1 + self.settings.task.extra_passes / 3))

    def _updates(self) -> float:
        """Time the adding up of gradients, their clipping, and the optimizer."""
        parts = self.estimate.parts
        accumulating = 3 * (self.batches - 1) * (parts["gradients"] + self._on_host.weight_bytes)
        clipping = 3 * parts["gradients"]
        stepping: float = parts["gradients"] + 2 * (parts["trainable_weights"] + parts["optimizer_state"])
        if self.estimator.storage(self.settings, self.estimate.n).rounded:
            stepping *= _TRAFFIC_OF_STOCHASTIC_ROUNDING
        return memory_seconds(self.card, accumulating + clipping + stepping)

    # Waiting

    @cached_property
    def _on_host(self) -> HostTraining:
        return self.estimator.host_training(self.settings, self.estimate.n)

    @cached_property
    def _round_trips(self) -> float:
        """Time the clipping and the stepping of what trains on the host. The way to the device is the busier one."""
        weights = self._on_host.weight_bytes
        clipping = weights  # or only the norm, which a run that clips has from backward
        unscaling = 2 * weights if self.settings.precision == "fp16" else 0  # and the norm after that
        # With no sweep, each micro-batch's gradients go to memory that is not pinned.
        summing = 0 if self.settings.may_sweep else self.batches * weights / UNPINNED_BYTES_PER_SECOND
        to_device = clipping + unscaling + self._on_host.n_bytes
        return link_seconds(self.card.host_gb_per_second, to_device) + summing

    def _copy_time(self, n_bytes: float, read_already: float = 0, trained_bytes: float = 0) -> tuple[Cause, float]:
        """Time the copying of frozen and of trainable bytes, and say whether the link or the disk is the slower."""
        assert self.streaming is not None
        on_link = link_seconds(self.card.host_gb_per_second, n_bytes + trained_bytes)
        on_disk = (n_bytes * self.streaming.share_in_files - read_already) / self.disk_speed
        return (Cause.DISK, on_disk) if on_disk > on_link else (Cause.LINK, on_link)

    def _wait_for_copies(self, computing: Seconds, n_bytes: float) -> None:
        computing.wait_for(*self._copy_time(n_bytes))

    @cached_property
    def accumulation_to_hide(self) -> int | None:
        """How many micro-batches take as long to go forward through the crossed layers as those take to copy.

        The optimizer's copies are never hidden. They count as hidden once they are no notable share of a step.
        """
        if not (self.streaming and (self.streaming.crossed_bytes or self.streaming.trained_bytes)):
            return None
        _, copying = self._copy_time(self.streaming.crossed_bytes, 0, self.streaming.trained_bytes)
        forward = self._layers(self.work.forward[self.first_crossed :], 1).total
        both_ways = forward + self._layers(self.work.backward, 1).total
        return math.ceil(max(copying / forward, self._round_trips / (_NOTABLE_WAIT * both_ways)))

    @cached_property
    def _gathered_bytes(self) -> float:
        """The 16-bit weights that a step needs in its forward and backward passes, counted for each."""
        selection = self.estimator.select(self.estimate.n)
        crossed_share = 1 - self.first_crossed / selection.stack.depth
        return 2 * selection.total_parameters * (self.forward_passes + self.batches * crossed_share)

    def _communication(self) -> float:
        """Time all that a rank sends to the others in a step."""
        settings, engine = self.settings, engine_name(self.settings)
        gradients = 2 * self.estimate.trainable_parameters
        if engine == "DDP":
            sent: float = 2 * self.estimate.parts["gradients"]  # an all-reduce sends them twice
        elif engine == "FSDP":
            sent = self._gathered_bytes + gradients
        elif engine == "ZeRO-3":
            sent = self._gathered_bytes + self.batches * gradients
        elif engine == "ZeRO-2":
            sent = (self.batches + 1) * gradients
        else:
            sent = 2 * gradients
        group = fsdp_shards(settings) if engine == "FSDP" else self.ranks
        rate = self.card.peer_gb_per_second
        if group > self._ranks_per_machine:
            rate = min(rate, NETWORK_GB_PER_SECOND)
        return link_seconds(rate, sent * (group - 1) / group)

    @property
    def _ranks_per_machine(self) -> int:
        return min(self.ranks, self.settings.ranks_per_machine or USUAL_GPUS_PER_MACHINE)

    def _offload(self) -> float:
        """Time an engine's copies to and from the host, and the optimizer there. None of it is taken to be hidden."""
        copied, stepping = 0.0, 0.0
        if self.settings.offloaded("optimizer"):
            own_parameters = self.estimate.trainable_parameters / self.ranks
            copied += 2 * own_parameters * (self.batches + 1)
            stepping = own_parameters * self._ranks_per_machine / HOST_ADAM_PARAMETERS_PER_SECOND
        if self.settings.offloaded("param"):
            copied += self._gathered_bytes / self.ranks
        return link_seconds(self.card.host_gb_per_second, copied) + stepping

    def _cache_traffic(self) -> float:
        """Time the writing of the first N layers' output to the cache, or its reading."""
        if not (self.estimator.options.cache_dir and self.first_crossed):
            return 0
        return self.batches * self.batch_tokens * hidden_bytes_of_a_token(self.estimator) / CACHE_BYTES_PER_SECOND

    # Advice

    def _remedy(self, cause: Cause) -> str:
        """Say what would lift this bottleneck."""
        if cause in (Cause.LINK, Cause.DISK):
            return self._remedy_for_copies(cause)
        if cause is Cause.MEMORY and self.estimator.liger_applies and not self.settings.argument("use_liger_kernel"):
            return "Liger's fused kernels or a larger micro-batch would lift it"
        return {
            Cause.ARITHMETIC: "only freezing more of the first layers, or a faster GPU, would lift it",
            Cause.FP32: f"{setting(fp16=True) if self.settings.old_gpu else setting(bf16=True)} would lift it",
            Cause.MEMORY: "a larger micro-batch, or a faster GPU, would lift it",
            Cause.LAUNCHES: "a larger micro-batch would lift it",
            Cause.PEERS: "a larger micro-batch, or less sharding, would lift it",
            Cause.CACHE: "a faster drive would lift it",
            Cause.OFFLOAD: "freezing enough layers to do without it would lift it",
        }[cause]

    def _remedy_for_copies(self, cause: Cause) -> str:
        streaming = self.streaming
        if streaming is None:  # only some of the optimizer's state is on the host
            return "more accumulation would lift it"
        if cause is Cause.DISK:
            remedy = f"{size(streaming.in_files)} more of free host memory, or a faster drive, would lift it"
            if self.accumulation_to_hide and streaming.shares_copies:
                remedy += ", as would more accumulation"
            return remedy
        if self.accumulation_to_hide and streaming.shares_copies:
            return f"{setting(gradient_accumulation_steps=self.accumulation_to_hide)} would hide that"
        return "a larger micro-batch, or a 4-bit base, would lift it"
