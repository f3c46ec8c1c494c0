"""The search for the best runs that a machine can hold.

Each kind of run starts with every saving that it could use, and trains as much as then fits. The savings that it turns
out not to need are taken off again, the most harmful first.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from ...config.words import FlagReader
from ...freezing.experts import find_expert_blocks
from ...freezing.spacing import spacings
from ...models.tree import is_within, modules_by_path
from ...storage.streamable import why_layer_is_too_large
from ...text import size
from ...versions import installed
from ..fitting import Fit, first_that_fits, possible_among
from ..memory.optimizer_bytes import optimizer_family
from ..memory.quantized_bytes import can_stream
from ..plan_request import Request
from ..planned_model import ModelSource
from .candidates import Candidate
from .drafts import ADAFACTOR, EIGHT_BIT, USUAL_OPTIMIZER, Draft
from .recipe_ranking import in_order, is_beaten, worth_showing

_OTHER_LOSSES_OF_AXOLOTL = ("liger_cross_entropy", "chunked_cross_entropy", "cut_cross_entropy")
_MOST_SAMPLES_PER_STEP = 32  # to hide copies, where the user has not chosen a batch size


class RecipeSearch:
    """Searches for the best variants of the user's run that fit the machine."""

    def __init__(self, source: ModelSource, request: Request) -> None:
        self.source = source
        self.request = request
        self.asked = request.run
        self.machine = source.machine
        self.base = source.estimator(self.asked.loading)
        self.depth = self.base.selector.stack.depth
        self._candidate = cache(partial(Candidate, source, request))
        self._token_modules = source.token_modules if request.data.has_new_tokens else ()
        self.near_misses: list[Candidate] = []  # with no streaming, and too large only by their activations

    def best(self) -> list[Candidate]:
        """Return the candidates to show, best first."""
        found = [self._hide_copies(self._drop_weight_savings(draft)) for draft in self._fullest_of_each_kind()]
        shown = worth_showing(map(self._candidate, dict.fromkeys(found)))
        # Each saving of activations needs a new trace, so they are tried on these few alone.
        return in_order(self._candidate(self._drop_activation_savings(candidate.draft)) for candidate in shown)

    def obstacle(self) -> str:
        """Say what keeps the least demanding recipe off this machine, and what to do."""
        machine = self.machine
        usual = "Shorten the samples, or use more GPUs or a smaller model."
        smallest_of_each = [self._candidate(drafts[-1]) for drafts in self._kinds() if drafts[-1].streams]
        streamed = [candidate for candidate in smallest_of_each if candidate.can_be_planned]
        if not streamed:
            return usual
        smallest = streamed[-1]
        estimate = smallest.estimate
        stream = smallest.estimator.storage(smallest.run.settings, estimate.n).stream
        if reason := why_layer_is_too_large(stream, machine.gpu):
            return reason
        if smallest.trial.on_gpu is not Fit.WELL:
            layers = size(estimate.parts["gathered_layers"])
            return f"The smallest needs {size(estimate.total)} of GPU memory, {layers} of it for two layers. {usual}"
        if machine.host and estimate.host_bytes > machine.host:
            return f"The smallest needs {size(estimate.host_bytes)} of host memory."
        return f"The smallest needs {size(smallest.disk_bytes)} of disk."

    def _fullest_of_each_kind(self) -> list[Draft]:
        """Return for each kind of run the draft that trains most and still fits.

        A kind is left out if none of its drafts fits, or if an earlier kind's choice beats the best that might.
        """
        found: list[Draft] = []
        for drafts in self._kinds():
            possible = possible_among(drafts, self._candidate)
            if not possible:
                continue
            fullest = self._candidate(possible[0])
            if is_beaten(fullest, by=map(self._candidate, found)):
                continue
            if fitting := first_that_fits(possible, self._candidate):
                found.append(fitting)
            if fitting != fullest.draft and not (fullest.draft.streams or fullest.draft.n):
                self.near_misses.append(fullest)
        return found

    def _kinds(self) -> Iterator[list[Draft]]:
        """Yield each kind of run as a list of drafts, from the one that trains most to the one that trains least.

        A kind is a method (whole layers, LoRA or 4-bit LoRA) with a placement of the weights (on the GPUs, or
        streamed). Its drafts differ only in which layers are frozen.
        """
        asked, settings = self.asked, self.asked.settings
        stored_quantization = self.source.estimator(replace(asked.loading, bits=None)).quantization
        is_stored_quantized = stored_quantization is not None
        has_other_plugins = "--plugins" in settings.not_modelled and not settings.argument("use_liger_kernel")
        has_other_loss = any(map(FlagReader(self.request.flags).is_on, _OTHER_LOSSES_OF_AXOLOTL))
        has_other_kernels = settings.chunked_loss or has_other_plugins or has_other_loss
        can_use_liger = self.base.liger_applies and not (has_other_kernels or settings.argument("use_cpu"))
        # The other savings on activations are a Draft's defaults.
        lean = Draft(liger=can_use_liger, token_modules=self._token_modules)
        can_be_streamed = can_stream(stored_quantization) and not settings.compiles

        can_shard = (settings.world_size or 1) > 1 and not is_stored_quantized
        placements = []  # the weights stay on the GPUs, or are streamed
        if not asked.options.stream_weights:
            placements.append(replace(lean, zero_stage=3 if can_shard else 0))
        if can_be_streamed:
            placements.append(replace(lean, streams=True))

        if asked.loading.lora_rank is None and not is_stored_quantized:
            yield from self._whole_layer_kinds(placements)
        if not installed("peft"):
            return
        targets = self._lora_targets()
        if not (is_stored_quantized or self.source.is_unpacked):
            qlora = replace(lean, lora=True, lora_targets=targets, four_bit=True)
            # bitsandbytes cannot pack fused experts, so streaming a mixture in 4 bits would gain nothing.
            is_worth_streaming = can_be_streamed and not self._has_fused_experts
            sharded = [replace(qlora, zero_stage=3)] if can_shard else []
            yield [qlora, *sharded, *([replace(qlora, streams=True)] if is_worth_streaming else [])]
        for placement in placements:
            frozen_counts = range(self.depth) if placement.streams else [0]
            yield [replace(placement, lora=True, lora_targets=targets, n=n) for n in frozen_counts]

    @property
    def _has_fused_experts(self) -> bool:
        return any(self.base.selector.weights[name].ndim == 3 for name in self.base.experts)

    def _lora_targets(self) -> tuple[str, ...]:
        """All linear layers or, beside fused experts, the names of the attention's.

        PEFT would adapt those experts too, and then holds a second copy of a layer's, and a gradient as large.
        """
        model, selector = self.base.model, self.base.selector
        if not self._has_fused_experts:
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
        if not placements:
            return
        for placement in placements:
            # bitsandbytes cannot step FSDP2's weights.
            optim = USUAL_OPTIMIZER if placement.uses_fsdp(self.request) else EIGHT_BIT
            full = replace(placement, optim=optim)
            # Only one GPU streams the layers that train. Masters would double what those take, and what is copied.
            streams_trained = placement.streams and (self.asked.settings.world_size or 1) == 1
            if streams_trained:
                full = replace(full, masters=self._needs_masters(full))
            partly_frozen = replace(full, frozen_head=self._freezable_head(), slim=self.machine.disk is not None)
            if not placement.streams:
                yield [full]
            yield [full] * streams_trained + self._at_each_spacing(partly_frozen)
        if not self._needs_masters(partly_frozen):  # of the last placement
            yield self._at_each_spacing(replace(partly_frozen, masters=False, optim=ADAFACTOR))

    def _needs_masters(self, draft: Draft) -> bool:
        """Whether only fp32 masters can keep small updates, or the user or the engine wants them."""
        is_in_bf16 = self.source.dtype(draft.applied_to(self.request).loading) == torch.bfloat16
        options = self.asked.options
        return bool(options.trainable_dtype or options.rounding == "nearest" or draft.zero_stage or not is_in_bf16)

    def _at_each_spacing(self, draft: Draft) -> list[Draft]:
        """Return a copy of the draft for each choice of trainable layers, from the most layers to the fewest."""
        return [replace(draft, n=n, train_every=k) for n, k in spacings(self.depth)]

    def _freezable_head(self) -> str | None:
        """Return the head's path, if it has a weight of its own and the user has not asked for that to train."""
        if self.asked.options.untie_head or self._token_modules:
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
        users_optimizer = settings.argument("optim")
        if optimizer_family(users_optimizer) == "adamw":  # another family would want another learning rate
            changes.append({"optim": users_optimizer})
        changes.append({"frozen_head": None})
        users_stage = 3 if settings.fsdp is not None else settings.zero_stage
        for stage in () if draft.four_bit else (2, 0):
            if users_stage <= stage < draft.zero_stage:
                changes.append({"zero_stage": stage})
        changes.append({"slim": False})
        return self._apply_those_that_fit(draft, changes)

    def _hide_copies(self, draft: Draft) -> Draft:
        """Accumulate more, if that hides a streamed run's copies and the user has not chosen a batch size."""
        if not draft.streams or self.request.has_own_batch_size:
            return draft
        wanted = min(self._candidate(draft).speed.accumulation_to_hide or 0, _MOST_SAMPLES_PER_STEP)
        if wanted <= self.asked.settings.samples_per_step:
            return draft
        return self._apply_those_that_fit(draft, [{"samples_per_step": 2 ** math.ceil(math.log2(wanted))}])

    def _drop_activation_savings(self, draft: Draft) -> Draft:
        """Undo each of a batch of 1, Liger and checkpointing, if the user did not ask for it and the run still fits."""
        settings = self.asked.settings
        changes = [
            {"batch_of_one": draft.streams},  # streaming has a better use for the room
            {"liger": settings.argument("use_liger_kernel") and draft.liger},
            {"checkpointing": settings.checkpointing or draft.streams},
        ]
        return self._apply_those_that_fit(draft, changes)

    def _apply_those_that_fit(self, draft: Draft, changes: list[dict[str, Any]]) -> Draft:
        """Try each change to the draft's fields in turn, and keep it if the run still fits."""
        for change in changes:
            changed = replace(draft, **change)
            if changed != draft and not self._candidate(changed).is_far_too_large and self._candidate(changed).fits():
                draft = changed
        return draft
