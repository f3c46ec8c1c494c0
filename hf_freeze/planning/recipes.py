"""The best runs that a machine can hold, by the quality that they keep and then by speed.

Each kind of run starts with every saving that it could use, and trains as much as then fits. The savings that it turns
out not to need are taken off again, the most harmful first.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

from torch import nn

from ..findings import FreezeError
from ..freezing.experts import find_expert_blocks
from ..freezing.spacing import spacings
from ..models.tree import is_within, modules_by_path
from ..storage.streamable import why_layer_is_too_large
from ..text import size, some, spans
from ..versions import installed
from .drafts import ADAFACTOR, EIGHT_BIT, USUAL_OPTIMIZER, Draft, Run, flags_for
from .estimate import Estimate, Estimator
from .limits import comfortable_limit
from .quantization import can_stream
from .source import ModelSource
from .streaming import Streaming

_MOST_RECIPES = 3
_FAR_TOO_LARGE = 1.2  # times the GPU's memory


@dataclass(frozen=True)
class Recipe:
    """A run that fits the machine, and the flags that give it."""

    name: str
    layers: list[int]  # in which something trains
    whole_layers: int  # how many train in full
    trainable_parameters: int
    gpu_bytes: int  # with the overhead
    host_bytes: int
    disk_bytes: int
    flags: str
    caveats: list[str]


class Quality(IntEnum):
    """How well a kind of run learns, best first. It follows the quality benchmark, which has not measured ROUNDED."""

    FULL = 0
    MOST_LAYERS = 1  # LoRA on all of them, or half of them whole
    SPACED = 2  # a tenth or more
    ROUNDED = 3  # a 4-bit base, or no fp32 masters
    FEW_LAYERS = 4


class _Planned(NamedTuple):
    """A draft's run, and its estimate."""

    run: Run
    estimator: Estimator
    estimate: Estimate
    streaming: Streaming | None


class RecipeSearch:
    """Searches for the best variants of the user's run that fit the machine."""

    def __init__(self, source: ModelSource, asked: Run) -> None:
        self.source = source
        self.asked = asked
        self.machine = source.machine
        self.base = source.estimator(asked.loading)
        self.depth = self.base.selector.stack.depth
        self._planned = cache(self._plan)

    def best(self) -> list[Recipe]:
        """Return the best few recipes, best first."""
        drafts = [self._drop_weight_savings(draft) for draft in self._fullest_of_each_kind()]
        distinct = dict.fromkeys(drafts)
        ranked = sorted(distinct, key=lambda draft: (self._quality(draft), self._step_time(draft)))
        unbeaten = []
        for index, draft in enumerate(ranked):
            if not self._is_beaten(draft, by=ranked[:index]):
                unbeaten.append(draft)
        # Each saving of activations needs a new trace, so they are tried on the best few alone.
        return [self._recipe(self._drop_activation_savings(draft)) for draft in unbeaten[:_MOST_RECIPES]]

    def obstacle(self) -> str:
        """Say what keeps the least demanding recipe off this machine, and what to do."""
        machine = self.machine
        usual = "Shorten the samples, or use more GPUs or a smaller model."
        streamed = [drafts[-1] for drafts in self._kinds() if drafts[-1].streams and self._can_be_planned(drafts[-1])]
        if not streamed:
            return usual
        run, estimator, estimate, _ = self._planned(streamed[-1])
        if reason := why_layer_is_too_large(estimator.storage(run.settings, estimate.n).stream, machine.gpu):
            return reason
        if estimate.total > comfortable_limit(run.settings, machine.gpu):
            layers = size(estimate.parts["gathered_layers"])
            return f"The smallest needs {size(estimate.total)} of GPU memory, {layers} of it for two layers. {usual}"
        if machine.host and estimate.host_bytes > machine.host:
            return f"The smallest needs {size(estimate.host_bytes)} of host memory."
        return f"The smallest needs {size(self.source.disk_bytes(estimator, estimate))} of disk."

    def _can_be_planned(self, draft: Draft) -> bool:
        try:
            self._run_and_estimator(draft)
        except FreezeError:  # as when LoRA has no place in this model
            return False
        return True

    def _fullest_of_each_kind(self) -> list[Draft]:
        """Return for each kind of run the draft that trains most and still fits.

        A kind is left out if none of its drafts fits, or if an earlier kind's choice beats the best that might.
        """
        found: list[Draft] = []
        for drafts in self._kinds():
            # A kind's drafts need less and less memory, so bisection finds the first for which a test is true.
            # _might_fit is cheap. _fits needs a trace, so the two ends are tried before a search between them.
            first_possible = bisect_left(drafts, True, key=self._might_fit)
            possible = drafts[first_possible:]
            if not possible or self._is_beaten(possible[0], by=found):
                continue
            if self._fits(possible[0]):
                found.append(possible[0])
            elif self._fits(possible[-1]):
                first_fitting = bisect_left(possible, True, key=self._fits)
                found.append(possible[first_fitting])
        return found

    def _kinds(self) -> Iterator[list[Draft]]:
        """Yield each kind of run as a list of drafts, from the one that trains most to the one that trains least.

        A kind is a method (whole layers, LoRA or 4-bit LoRA) with a placement of the weights (on the GPUs, or
        streamed). Its drafts differ only in which layers are frozen.
        """
        asked, settings = self.asked, self.asked.settings
        stored_quantization = self.source.estimator(replace(asked.loading, bits=None)).quantization
        is_stored_quantized = stored_quantization is not None
        must_stream = asked.options.stream_weights
        can_use_liger = self.base.liger_applies and not (settings.chunked_loss or settings.argument("use_cpu"))
        lean = Draft(liger=can_use_liger)  # the other savings on activations are a Draft's defaults

        placements = []  # the weights stay on the GPUs, or are streamed
        if not must_stream:
            can_shard = (settings.world_size or 1) > 1 and not is_stored_quantized
            placements.append(replace(lean, zero_stage=3 if can_shard else 0))
        if can_stream(stored_quantization) and not settings.compiles:
            placements.append(replace(lean, streams=True))

        if asked.loading.lora_rank is None and not is_stored_quantized:
            yield from self._whole_layer_kinds(placements)
        if installed("peft"):
            targets = self._lora_targets()
            for placement in placements:
                frozen_counts = range(self.depth) if placement.streams else [0]
                yield [replace(placement, lora=True, lora_targets=targets, n=n) for n in frozen_counts]
            if not (is_stored_quantized or must_stream or self.source.is_unpacked):
                yield [replace(lean, lora=True, lora_targets=targets, four_bit=True)]

    def _lora_targets(self) -> tuple[str, ...]:
        """All linear layers or, beside fused experts, the names of the attention's.

        PEFT would adapt those experts too, and then holds a second copy of a layer's, and a gradient as large.
        """
        model, selector = self.base.model, self.base.selector
        if not any(selector.weights[name].ndim == 3 for name in self.base.experts):
            return Draft.lora_targets
        # Only in a layer with experts: PEFT takes the names of a dense layer's MLP to mean the experts too.
        block = find_expert_blocks(model, selector.stack)[0].path
        layer = next(path for path in selector.stack.layer_paths if is_within(block, path))
        names: dict[str, None] = {}  # in order, each once
        for path, module in modules_by_path(model).items():
            if isinstance(module, nn.Linear) and is_within(path, layer) and not is_within(path, block):
                names[path.rpartition(".")[2]] = None
        return tuple(names)

    def _whole_layer_kinds(self, placements: list[Draft]) -> Iterator[list[Draft]]:
        """Yield the kinds of run that train whole layers, with no adapter."""
        settings = self.asked.settings
        for placement in placements:
            uses_fsdp = placement.zero_stage and settings.fsdp is not None
            optim = USUAL_OPTIMIZER if uses_fsdp else EIGHT_BIT  # bitsandbytes cannot step FSDP2's weights
            full = replace(placement, optim=optim)
            if not placement.streams:
                yield [full]
            partly_frozen = replace(full, frozen_head=self._freezable_head(), slim=self.machine.disk is not None)
            yield self._at_each_spacing(partly_frozen)
        # The last placement is also tried without fp32 masters, which fp16 cannot do without.
        needs_masters = settings.old_gpu or self.asked.options.trainable_dtype or partly_frozen.zero_stage
        if not needs_masters:
            yield self._at_each_spacing(replace(partly_frozen, masters=False, optim=ADAFACTOR))

    def _at_each_spacing(self, draft: Draft) -> list[Draft]:
        """Return a copy of the draft for each choice of trainable layers, from the most layers to the fewest."""
        return [replace(draft, n=n, train_every=k) for n, k in spacings(self.depth)]

    def _freezable_head(self) -> str | None:
        """Return the head's path, if it has a weight of its own and the user has not asked for that to train."""
        if self.asked.options.untie_head:
            return None
        head = self.base.model.get_output_embeddings()
        selector = self.base.selector
        for path, module in modules_by_path(self.base.model).items():
            if module is head:
                weight = f"{path}.weight"
                return path if weight in selector.weights and weight not in selector.keep else None
        return None

    def _drop_weight_savings(self, draft: Draft) -> Draft:
        """Undo each of streaming, a small optimizer, a frozen head, sharding and slim saves, if the run still fits."""
        settings = self.asked.settings
        changes: list[dict[str, Any]] = [{"streams": self.asked.options.stream_weights and draft.streams}]
        if draft.optim != USUAL_OPTIMIZER:
            changes += [{"optim": EIGHT_BIT}, {"optim": USUAL_OPTIMIZER}]
        changes.append({"frozen_head": None})
        users_stage = 3 if settings.fsdp is not None else settings.zero_stage
        for stage in (2, 0):
            if users_stage <= stage < draft.zero_stage:
                changes.append({"zero_stage": stage})
        changes.append({"slim": False})
        return self._apply_those_that_fit(draft, changes)

    def _drop_activation_savings(self, draft: Draft) -> Draft:
        """Undo each of a batch of 1, Liger and checkpointing, if the user did not ask for it and the run still fits."""
        settings = self.asked.settings
        changes = [
            {"batch_of_one": False},
            {"liger": settings.argument("use_liger_kernel") and draft.liger},
            {"checkpointing": settings.checkpointing or draft.streams},
        ]
        return self._apply_those_that_fit(draft, changes)

    def _apply_those_that_fit(self, draft: Draft, changes: list[dict[str, Any]]) -> Draft:
        """Try each change to the draft's fields in turn, and keep it if the run still fits."""
        for change in changes:
            changed = replace(draft, **change)
            if changed != draft and not self._is_far_too_large(changed) and self._fits(changed):
                draft = changed
        return draft

    def _run_and_estimator(self, draft: Draft) -> tuple[Run, Estimator]:
        run = draft.applied_to(self.asked)
        return run, self.source.estimator(run.loading).with_options(**vars(run.options))

    def _plan(self, draft: Draft) -> _Planned:
        """Estimate a draft's memory in full. Call `self._planned`, which caches this."""
        run, estimator = self._run_and_estimator(draft)
        estimate, streaming = self.source.estimate(estimator, run.settings, draft.n)
        return _Planned(run, estimator, estimate, streaming)

    def _might_fit(self, draft: Draft) -> bool:
        """Whether the draft fits the GPU before its activations are counted. This needs no trace."""
        try:
            run, estimator = self._run_and_estimator(draft)
            at_least = estimator.without_activations(run.settings, draft.n).total
        except FreezeError:  # as when LoRA has no place in this model
            return False
        return at_least <= comfortable_limit(run.settings, self.machine.gpu)

    def _is_far_too_large(self, draft: Draft) -> bool:
        """Whether the rough formula already rules the draft out, which spares a trace."""
        run, estimator = self._run_and_estimator(draft)
        return estimator.without_tracing().estimate(run.settings, draft.n).total > _FAR_TOO_LARGE * self.machine.gpu

    def _fits(self, draft: Draft) -> bool:
        """Whether the draft trains something, and fits the GPU, the host and the disk."""
        if not self._might_fit(draft):
            return False
        run, estimator, estimate, _ = self._planned(draft)
        return (
            estimate.trainable_parameters > 0
            and estimate.total <= comfortable_limit(run.settings, self.machine.gpu)
            and estimate.host_bytes <= (self.machine.host or math.inf)
            and self.source.disk_bytes(estimator, estimate) <= (self.machine.disk or math.inf)
        )

    def _layers(self, draft: Draft) -> tuple[int, ...]:
        """Return the layers in which something trains."""
        _, estimator = self._run_and_estimator(draft)
        return estimator.select(draft.n).trainable_layers

    def _quality(self, draft: Draft) -> Quality:
        """Grade how well a draft would learn, by the share of layers that train and the precision of its weights."""
        trainable_layers = len(self._layers(draft))
        share = trainable_layers / self.depth
        least_share = 0.75 if draft.lora else 0.1
        if share < least_share or trainable_layers < min(3, self.depth):
            return Quality.FEW_LAYERS
        if draft.four_bit or not draft.masters:
            return Quality.ROUNDED
        if share == 1:
            return Quality.MOST_LAYERS if draft.lora else Quality.FULL
        if share >= 0.5 and not draft.lora:
            return Quality.MOST_LAYERS
        return Quality.SPACED

    def _is_beaten(self, draft: Draft, by: list[Draft]) -> bool:
        return any(self._beats(rival, draft) for rival in by)

    def _beats(self, rival: Draft, draft: Draft) -> bool:
        """Whether `rival` makes `draft` pointless, by having at least its quality and as many trainable layers.

        LoRA and whole layers never beat each other. A streamed rival beats a draft that does not stream only if
        that draft has the lowest quality.
        """
        if rival.lora != draft.lora:
            return False
        quality = self._quality(draft)
        if rival.streams and not draft.streams and quality < Quality.FEW_LAYERS:
            return False
        return self._quality(rival) <= quality and len(self._layers(rival)) >= len(self._layers(draft))

    def _step_time(self, draft: Draft, with_copies: bool = True) -> float:
        """Estimate a step's time, counted in forward passes of one layer."""
        run, estimator, estimate, streaming = self._planned(draft)
        copied_twice = set()  # streamed layers that backward crosses
        if with_copies:
            copied_twice = {part.layer for part in estimator.storage(run.settings, draft.n).stream.crossed}
        tokens = estimator.seq_len * run.settings.argument("per_device_train_batch_size")
        if streaming:
            tokens *= streaming.batches_per_copy
        time_of_two_copies = 2 * estimate.visit_tokens / tokens
        training = self._layers(draft)
        times = []
        for layer in range(draft.n, self.depth):
            passes = 2  # forward, and backward to its input
            if draft.checkpointing:
                passes += 1
            if layer in training:
                passes += 1  # on an H100, a layer took as long with adapters as whole
            times.append(max(passes, time_of_two_copies) if layer in copied_twice else passes)
        return draft.n + sum(times)  # the first n layers run forward only

    def _recipe(self, draft: Draft) -> Recipe:
        run, estimator, estimate, _ = self._planned(draft)
        layers = self._layers(draft)
        return Recipe(
            name=self._name(draft, layers),
            layers=list(layers),
            whole_layers=0 if draft.lora else len(layers),
            trainable_parameters=estimate.trainable_parameters,
            gpu_bytes=estimate.total,
            host_bytes=estimate.host_bytes,
            disk_bytes=self.source.disk_bytes(estimator, estimate),
            flags=flags_for(run, self.asked),
            caveats=list(self._caveats(draft)),
        )

    def _name(self, draft: Draft, layers: tuple[int, ...]) -> str:
        if draft.lora:
            method = "QLoRA" if draft.four_bit else "LoRA"
            return f"{method} on layers {spans(layers)}" if draft.n else f"{method} with nothing frozen"
        if len(layers) == self.depth:
            return "full tuning"
        return f"{len(layers)} of {self.depth} layers, whole"

    def _caveats(self, draft: Draft) -> Iterator[str]:
        """Yield what the user should know before taking this recipe."""
        run, estimator, estimate, streaming = self._planned(draft)
        slowdown = self._step_time(draft) / self._step_time(draft, with_copies=False)
        gaps = estimator.not_modelled(run.settings)
        if gaps:
            yield f"these figures leave out what is not modelled: {some(gaps, 9)}"
        if streaming:
            yield f"frozen weights are {streaming.place}"
        if streaming and streaming.loading.plain > streaming.loading.lazy:
            yield (
                "start it with `hf-freeze run`, or load it inside hf_freeze.lazy_weights(): otherwise loading takes "
                f"{size(streaming.loading.plain)} of host memory"
            )
        elif draft.streams:
            yield "start it with `hf-freeze run`, or load it with no device_map"
        if draft.lora and draft.lora_targets != Draft.lora_targets and self.asked.loading.lora_rank is None:
            yield "the experts get no adapters"
        if streaming and streaming.disk_limit:
            yield streaming.disk_limit
        elif streaming and slowdown > 1.1:
            yield (
                f"copying them makes a step about {slowdown:.1f} times as long on an H100's link; "
                f"--gradient_accumulation_steps {streaming.accumulation_to_hide} would hide that"
            )
        if draft.four_bit:
            yield "a 4-bit base changes the model"
        if not draft.masters:
            yield "with no fp32 masters, bf16 rounds small updates away: use a rate of 3e-4 or more"
        if draft.optim == ADAFACTOR:
            yield "Adafactor needs a rate of its own"
        if draft.frozen_head:
            yield "the head is frozen"
        if self._quality(draft) == Quality.FEW_LAYERS:
            yield "so few layers tend to learn clearly less"
        if not draft.zero_stage:
            if self.asked.settings.fsdp is not None:
                yield "run it without FSDP"
            elif self.asked.settings.deepspeed is not None:
                yield "run it without DeepSpeed"
        if draft.four_bit or draft.optim == EIGHT_BIT:
            yield "needs bitsandbytes"
        if draft.liger:
            yield "needs liger-kernel"
