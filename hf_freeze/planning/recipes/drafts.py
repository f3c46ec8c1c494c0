"""A run that the planner proposes: what it changes in the user's own, and the keys of a job that say so."""

import math
import os
from dataclasses import dataclass, replace
from typing import Any

from ...config.commands import read_command
from ...config.frameworks import ALL_LINEAR
from ...config.frameworks.framework import RecipeFacts
from ...config.job_keys import overridden
from ...config.jobs import LAUNCHER_KEYS
from ...config.options import FreezeOptions
from ...config.settings import RunSettings
from ...config.sources import zero_config
from ...config.trainer_arguments import DEFAULTS
from ...config.values import lookup, truth
from ..memory.model_states import engine_name
from ..memory.sharded_states import shards_everything
from ..plan_request import Request, Run

USUAL_OPTIMIZER = DEFAULTS["optim"]
EIGHT_BIT = "adamw_bnb_8bit"
ADAFACTOR = "adafactor"
# As in the quality benchmark. Dropout in a frozen layer's adapter would also keep its copies from being shared.
_NEW_LORA = {"lora_rank": 16, "lora_alpha": 32, "lora_dropout": 0.0}
_ENGINE_KEYS = ("deepspeed", "fsdp", "fsdp_config", "fsdp_version", *LAUNCHER_KEYS)


@dataclass(frozen=True)
class Draft:
    """The choices that make up one candidate recipe."""

    lora: bool = False
    lora_targets: tuple[str, ...] = ALL_LINEAR  # unless the user has LoRA already
    four_bit: bool = False
    masters: bool = True  # trainable weights are kept in fp32
    n: int = 0
    train_every: int = 1
    streams: bool = False
    frozen_head: str | None = None  # its path
    token_modules: tuple[str, ...] = ()  # the embedding and the head, if the data has tokens that they must learn
    optim: str = USUAL_OPTIMIZER
    zero_stage: int = 0  # above 0, a user of FSDP keeps FSDP instead
    batch_of_one: bool = True
    samples_per_step: int | None = None  # on each rank, if not as many as the user's
    liger: bool = False
    checkpointing: bool = True
    slim: bool = False

    def applied_to(self, request: Request) -> Run:
        """Return the user's run with these choices made."""
        # It is read back from the job's keys, since each framework loads the model in its own way.
        flags = overridden(request.flags, self.keys(request))
        loading = read_command(flags, framework=request.framework).loading
        settings = request.run.settings.with_arguments(**self._arguments(request))
        settings = replace(settings, eval_batch_size=self._eval_batch_size(request))
        return Run(loading, self._options(request), self._with_engine(settings, request))

    def keys(self, request: Request) -> dict[str, Any]:
        """Return every key, in the user's framework, by which a job can differ from this draft."""
        asked = request.run
        options = self._options(request)
        settings: dict[str, Any] = {
            "freeze_top_layers": options.n,
            "freeze_train_every": options.train_every,
            "freeze_stream_weights": options.stream_weights,
            "freeze_also": ",".join(options.also) or None,
            "freeze_keep": ",".join(options.keep) or None,
            "freeze_trainable_dtype": options.trainable_dtype,
            "freeze_rounding": options.rounding,
            "freeze_slim_checkpoints": options.slim_checkpoints,
            "method": "qlora" if self.four_bit else "lora" if self.lora else "full",
        }
        if self.lora and asked.loading.lora_rank is None:
            settings |= {**_NEW_LORA, "lora_targets": self.lora_targets}
        elif self.lora:
            settings["lora_rank"] = asked.loading.lora_rank
            if asked.loading.lora_targets and isinstance(asked.loading.lora_targets, tuple):
                settings["lora_targets"] = asked.loading.lora_targets
        if self.lora and self.token_modules:
            settings["modules_to_save"] = tuple(dict.fromkeys(asked.loading.saved_modules + self.token_modules))
        settings["dtype"] = "float16" if asked.settings.old_gpu else "bfloat16"
        if self.four_bit and self.zero_stage:  # the scales are not sharded, so they had better be small
            settings |= {"bnb_4bit_quant_storage": settings["dtype"], "bnb_4bit_use_double_quant": True}
        settings |= self._arguments(request)
        if self._eval_batch_size(request) != asked.settings.eval_batch_size:
            settings["per_device_eval_batch_size"] = self._eval_batch_size(request)
        settings = request.framework.for_recipe(settings, RecipeFacts(request.flags, self.lora, self.zero_stage))
        return request.framework.spell(settings) | self._engine_keys(request)

    def _options(self, request: Request) -> FreezeOptions:
        """Return the user's freezing options with this draft's choices in them."""
        asked = request.own_options
        also = []
        for pattern in (*asked.also, self.frozen_head):
            if pattern and pattern not in also:
                also.append(pattern)
        # PEFT keeps adapters in fp32, and ZeRO and FSDP keep fp32 copies of their own.
        needs_our_masters = self.masters and not self.lora and not self.zero_stage
        # What it saves beside them stays in 16 bits.
        saves_modules = self.lora and not self.zero_stage and (self.token_modules or request.run.loading.saved_modules)
        if saves_modules and request.run.settings.old_gpu:
            needs_our_masters = True
        freezes_input = not self.lora and (self.n > 0 or self.train_every > 1)
        for_tokens = self.token_modules[:1] if freezes_input else ()
        options = replace(
            asked,
            n=self.n,
            train_every=self.train_every,
            stream_weights=self.streams,
            also=tuple(also),
            keep=tuple(dict.fromkeys(asked.keep + for_tokens)),
            trainable_dtype="float32" if needs_our_masters else None,
            slim_checkpoints=self.slim or asked.slim_checkpoints,
        )
        # A run that freezes and streams nothing keeps small updates only if it is asked to.
        trains_16_bits = not self.masters or (saves_modules and not needs_our_masters)
        return replace(options, rounding="stochastic") if options.only_checks and trains_16_bits else options

    def _arguments(self, request: Request) -> dict[str, Any]:
        """Return the arguments of Trainer's for mixed precision and for this draft's savings."""
        asked = request.run.settings
        # Trainer refuses its own checkpointing beside FSDP's.
        has_fsdps = self._keeps_engine(request) and truth(lookup(asked.fsdp, "activation_checkpointing"))
        batch_size = 1 if self.batch_of_one else asked.argument("per_device_train_batch_size")
        return {
            "bf16": not asked.old_gpu,
            "fp16": asked.old_gpu,
            "gradient_checkpointing": self.checkpointing and not has_fsdps,
            "per_device_train_batch_size": batch_size,
            "gradient_accumulation_steps": math.ceil((self.samples_per_step or asked.samples_per_step) / batch_size),
            "optim": self.optim,
            "use_liger_kernel": self.liger,
        }

    def _eval_batch_size(self, request: Request) -> int:
        """The user's, or one sample if this draft has to save on its batches."""
        asked = request.run.settings.eval_batch_size
        return min(asked, 1) if self.batch_of_one else asked

    def uses_fsdp(self, request: Request) -> bool:
        """Whether it shards by FSDP, which a user of FSDP keeps and QLoRA prefers. Anyone else gets DeepSpeed."""
        asked = request.run.settings
        is_wanted = asked.fsdp is not None or (self.four_bit and asked.deepspeed is None)
        if not (self.zero_stage and is_wanted):
            return False
        return request.framework.takes_fsdp_flag or self._keeps_engine(request)

    def _keeps_engine(self, request: Request) -> bool:
        """Whether the job's own engine is the one that this draft wants."""
        asked = request.run.settings
        if (
            not any(key in request.flags for key in _ENGINE_KEYS)
            or asked.offloaded("optimizer")
            or asked.offloaded("param")
        ):
            return False
        if asked.fsdp is None and asked.deepspeed is None:  # a launcher's file for plain DDP, with its machines
            launcher_files = [path for key in LAUNCHER_KEYS for path in request.flags.get(key, ())]
            return not self.zero_stage and any(map(os.path.isfile, launcher_files))
        if engine_name(asked) == "FSDP":
            return self.zero_stage == 3 and shards_everything(asked)
        return self.zero_stage > 0 and self.zero_stage == asked.zero_stage and "deepspeed" in request.flags

    def _with_engine(self, settings: RunSettings, request: Request) -> RunSettings:
        if self._keeps_engine(request):
            return settings
        if self.uses_fsdp(request):
            return replace(settings, deepspeed=None, fsdp={})
        return replace(settings, deepspeed=zero_config(self.zero_stage) if self.zero_stage else None, fsdp=None)

    def _engine_keys(self, request: Request) -> dict[str, Any]:
        if self._keeps_engine(request):
            return {}
        keys: dict[str, Any] = dict.fromkeys(_ENGINE_KEYS)
        if self.uses_fsdp(request):
            keys["fsdp"] = "full_shard auto_wrap"
        elif self.zero_stage:
            keys["deepspeed"] = zero_config(self.zero_stage)
        return keys
