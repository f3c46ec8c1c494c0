"""The best runs that a machine can hold, by the quality that they keep and then by speed.

Each kind of run starts with every saving that it could use, and trains as much as then fits. The savings that it turns
out not to need are taken off again, the most harmful first.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache
from typing import Any

from ..findings import FreezeError
from ..freezing.spacing import spacings
from ..models.tree import modules_by_path
from ..storage.stream_plan import TRL_WITHOUT_DEVICE_MAP
from ..text import some, spans
from ..versions import installed
from .drafts import ADAFACTOR, EIGHT_BIT, USUAL_OPTIMIZER, Draft, Run, flags_for
from .estimate import Estimate, Estimator, roomy
from .source import ModelSource

BEST_FEW = 3
_FAR_OFF = 1.2
LORA_ALONE = "LoRA with nothing frozen"


@dataclass(frozen=True)
class Recipe:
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
    """In the order of the quality benchmark, which has not measured the rounded ones."""

    FULL = 0
    MOST_LAYERS = 1  # LoRA on all of them, or half of them whole
    SPACED = 2  # a tenth or more
    ROUNDED = 3  # a 4-bit base, or no fp32 masters
    FEW_LAYERS = 4


class RecipeSearch:
    def __init__(self, source: ModelSource, asked: Run) -> None:
        self.source, self.asked, self.machine = source, asked, source.machine
        self.base = source.estimator(asked.loading)
        self.depth = self.base.selector.stack.depth
        self._planned = cache(self._plan)

    def best(self) -> list[Recipe]:
        drafts = [self._without_needless(draft, "weights") for draft in self._fullest()]
        drafts = sorted(dict.fromkeys(drafts), key=lambda draft: (self._quality(draft), self._work(draft)))
        worthy = [draft for index, draft in enumerate(drafts) if not any(self._beats(b, draft) for b in drafts[:index])]
        return [self._described(self._without_needless(draft, "activations")) for draft in worthy[:BEST_FEW]]

    def _fullest(self) -> list[Draft]:
        """Of each kind, the one that trains most."""
        asked, settings = self.asked, self.asked.settings
        is_quantized = self.source.estimator(replace(asked.loading, bits=None)).quantization is not None
        must_stream, can_stream = asked.options.stream_weights, not (is_quantized or settings.compiles)
        shards = 3 if (settings.world_size or 1) > 1 and not (must_stream or is_quantized) else 0
        lean = Draft(liger=self.base.liger_applies and not (settings.chunked_loss or settings.argument("use_cpu")))
        places = [replace(lean, shards=shards)] * (not must_stream) + [replace(lean, streams=True)] * can_stream
        kinds: list[list[Draft]] = []
        if asked.loading.lora_rank is None and not is_quantized:
            for place in places:
                # bitsandbytes cannot step FSDP2's weights.
                optim = USUAL_OPTIMIZER if place.shards and settings.fsdp is not None else EIGHT_BIT
                whole = replace(place, optim=optim, frozen_head=self._head(), slim=self.machine.disk is not None)
                kinds += [[replace(place, optim=optim)]] * (not place.streams) + [self._spaced(whole)]
            if not (
                settings.old_gpu or asked.options.trainable_dtype or whole.shards
            ):  # fp16 cannot do without masters
                kinds.append(self._spaced(replace(whole, masters=False, optim=ADAFACTOR)))
        if installed("peft"):
            adapted = [replace(place, lora=True) for place in places]
            adapted += [replace(lean, lora=True, four_bit=True)] * (not (is_quantized or must_stream))
            kinds += [[replace(draft, n=n) for n in range(self.depth if draft.streams else 1)] for draft in adapted]
        found: list[Draft] = []
        for drafts in kinds:
            possible = drafts[bisect_left(drafts, True, key=self._might_fit) :]
            if not possible or any(self._beats(draft, possible[0]) for draft in found):
                continue
            if self._fits(possible[0]):
                found.append(possible[0])
            elif self._fits(possible[-1]):
                found.append(possible[bisect_left(possible, True, key=self._fits)])
        return found

    def _spaced(self, draft: Draft) -> list[Draft]:
        return [replace(draft, n=n, train_every=k) for n, k in spacings(self.depth)]

    def _head(self) -> str | None:
        """Its path, if it would train and the user has said nothing of it."""
        head, options = self.base.model.get_output_embeddings(), self.asked.options
        path = next((path for path, module in modules_by_path(self.base.model).items() if module is head), None)
        is_wanted = options.untie_head or f"{path}.weight" in self.base.selector.keep
        return path if f"{path}.weight" in self.base.selector.weights and not is_wanted else None

    def _without_needless(self, draft: Draft, saved: str) -> Draft:
        """Savings of "activations" need a new trace each, so they are tried on the best few alone."""
        settings = self.asked.settings
        own_stage = 3 if settings.fsdp is not None else settings.zero_stage
        steps: dict[str, list[dict[str, Any]]] = {
            "weights": [
                {"streams": self.asked.options.stream_weights and draft.streams},
                *({"optim": optim} for optim in (EIGHT_BIT, USUAL_OPTIMIZER) if draft.optim != USUAL_OPTIMIZER),
                {"frozen_head": None},
                *({"shards": stage} for stage in (2, 0) if own_stage <= stage < draft.shards),
                {"slim": False},
            ],
            "activations": [
                {"small_batch": False},
                {"liger": settings.argument("use_liger_kernel") and draft.liger},
                {"checkpointing": settings.checkpointing or draft.streams},
            ],
        }
        for change in steps[saved]:
            plainer = replace(draft, **change)
            if plainer != draft and not self._is_far_off(plainer) and self._fits(plainer):
                draft = plainer
        return draft

    def _set_up(self, draft: Draft) -> tuple[Run, Estimator]:
        run = draft.applied_to(self.asked)
        return run, self.source.estimator(run.loading).with_options(**vars(run.options))

    def _plan(self, draft: Draft) -> tuple[Run, Estimator, Estimate, str]:
        run, estimator = self._set_up(draft)
        return run, estimator, *self.source.estimate(estimator, run.settings, draft.n)

    def _might_fit(self, draft: Draft) -> bool:
        try:
            run, estimator = self._set_up(draft)
            return estimator.without_activations(run.settings, draft.n).total <= roomy(run.settings, self.machine.gpu)
        except FreezeError:  # as when LoRA has no place in this model
            return False

    def _is_far_off(self, draft: Draft) -> bool:
        """By the rough formula, to spare a trace."""
        run, estimator = self._set_up(draft)
        return estimator.without_tracing().estimate(run.settings, draft.n).total > _FAR_OFF * self.machine.gpu

    def _fits(self, draft: Draft) -> bool:
        if not self._might_fit(draft):
            return False
        run, estimator, estimate, _ = self._planned(draft)
        return (
            estimate.trainable_parameters > 0
            and estimate.total <= roomy(run.settings, self.machine.gpu)
            and estimate.host_bytes <= (self.machine.host or math.inf)
            and self.source.disk_bytes(estimator, estimate) <= (self.machine.disk or math.inf)
        )

    def _layers(self, draft: Draft) -> range:
        return range(draft.n, self.depth, draft.train_every)

    def _quality(self, draft: Draft) -> Quality:
        share = len(self._layers(draft)) / self.depth
        if share < (0.75 if draft.lora else 0.1) or len(self._layers(draft)) < min(3, self.depth):
            return Quality.FEW_LAYERS
        if draft.four_bit or not draft.masters:
            return Quality.ROUNDED
        if share == 1 and not draft.lora:
            return Quality.FULL
        return Quality.MOST_LAYERS if share >= (1 if draft.lora else 0.5) else Quality.SPACED

    def _beats(self, better: Draft, other: Draft) -> bool:
        """Whether the other has nothing to offer: neither more layers, nor weights that stay on the card."""
        if better.lora != other.lora:
            return False
        is_resident = better.streams and not other.streams and self._quality(other) < Quality.FEW_LAYERS
        is_no_worse = self._quality(better) <= self._quality(other)
        return is_no_worse and not is_resident and len(self._layers(other)) <= len(self._layers(better))

    def _work(self, draft: Draft, copies: bool = True) -> float:
        """A step's time in forward passes of a layer. On an H100, a layer took as long with adapters as whole."""
        run, estimator, estimate, _ = self._planned(draft)
        tokens = estimator.seq_len * run.settings.argument("per_device_train_batch_size")
        crossed = {part.layer for part in estimator.storage(run.settings, draft.n).stream.crossed} if copies else ()
        passes = {i: 2 + draft.checkpointing + (i in self._layers(draft)) for i in range(draft.n, self.depth)}
        return draft.n + sum(
            max(work, 2 * estimate.visit_tokens / tokens * (i in crossed)) for i, work in passes.items()
        )

    def _described(self, draft: Draft) -> Recipe:
        run, estimator, estimate, place = self._planned(draft)
        layers, settings = self._layers(draft), self.asked.settings
        name = "full tuning" if len(layers) == self.depth else f"{len(layers)} of {self.depth} layers, whole"
        if draft.lora:
            name = "Q" * draft.four_bit + (f"LoRA on layers {spans(layers)}" if draft.n else LORA_ALONE)
        slowdown = self._work(draft) / self._work(draft, copies=False)
        from_files = estimate.host_bytes < estimate.streamed_bytes
        engine = "FSDP" if settings.fsdp is not None else "DeepSpeed" if settings.deepspeed is not None else None
        gaps = estimator.not_modelled(run.settings)
        caveats = {
            f"these figures leave out what is not modelled: {some(gaps, 9)}": gaps,
            f"frozen weights are {place}": place,
            f"load it with no device_map; for trl, add {TRL_WITHOUT_DEVICE_MAP}": draft.streams,
            f"copying them makes a step about {slowdown:.1f} times as long, on an H100's link": slowdown > 1.1
            and not from_files,
            "each step reads the frozen layers twice from the disk, which is many times slower": slowdown > 1.1
            and from_files,
            "a 4-bit base changes the model": draft.four_bit,
            "with no fp32 masters, bf16 rounds small updates away: use a rate of 3e-4 or more": not draft.masters,
            "Adafactor needs a rate of its own": draft.optim == ADAFACTOR,
            "the head is frozen": draft.frozen_head,
            "so few layers tend to learn clearly less": self._quality(draft) == Quality.FEW_LAYERS,
            f"run it without {engine}": engine and not draft.shards,
            "needs bitsandbytes": draft.four_bit or draft.optim == EIGHT_BIT,
            "needs liger-kernel": draft.liger,
        }
        return Recipe(
            name=name,
            layers=list(layers),
            whole_layers=0 if draft.lora else len(layers),
            trainable_parameters=estimate.trainable_parameters,
            gpu_bytes=estimate.total,
            host_bytes=estimate.host_bytes,
            disk_bytes=self.source.disk_bytes(estimator, estimate),
            flags=flags_for(run, self.asked),
            caveats=[caveat for caveat, applies in caveats.items() if applies],
        )
