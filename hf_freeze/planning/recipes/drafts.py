"""A run that the planner proposes: what it changes in the user's own, and the keys of a job that say so."""

import math
import os
from dataclasses import dataclass, replace
from typing import Any

from ...config.commands import read_command
from ...config.frameworks import ALL_LINEAR, AXOLOTL, LLAMA_FACTORY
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
        return Run(loading, self._options(request.run.options), self._with_engine(settings, request))

    def keys(self, request: Request) -> dict[str, Any]:
        """Return every key, in the user's framework, by which a job can differ from this draft."""
        asked = request.run
        options = self._options(asked.options)
        settings: dict[str, Any] = {
            "freeze_top_layers": options.n,
            "freeze_train_every": options.train_every,
            "freeze_stream_weights": options.stream_weights,
            "freeze_also": ",".join(options.also) or None,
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
        settings["dtype"] = "float16" if asked.settings.old_gpu else "bfloat16"
        settings |= self._arguments(request)
        if request.framework is AXOLOTL:
            settings = self._for_axolotl(settings, request)
        if request.framework is LLAMA_FACTORY and not self.lora:
            # Otherwise it casts every weight to fp32 on the GPU, before any is frozen.
            settings["pure_bf16"] = not asked.settings.old_gpu and self.zero_stage < 3
        return request.framework.spell(settings) | self._engine_keys(request)

    def _for_axolotl(self, settings: dict[str, Any], request: Request) -> dict[str, Any]:
        """Return the settings with what axolotl demands beside them."""
        settings = settings | {"batch_size": None}  # which it refuses beside an accumulation
        if self.lora and "lora_alpha" not in request.flags:  # it has no default
            settings.setdefault("lora_alpha", 2 * settings["lora_rank"])
        if self.liger and "--plugins" in request.run.settings.not_modelled:
            del settings["use_liger_kernel"]  # it is on already, and our keys would replace the other plugins
        return settings

    def _options(self, asked: FreezeOptions) -> FreezeOptions:
        """Return the user's freezing options with this draft's choices in them."""
        also = []
        for pattern in (*asked.also, self.frozen_head):
            if pattern and pattern not in also:
                also.append(pattern)
        # PEFT keeps adapters in fp32, and ZeRO and FSDP keep fp32 copies of their own.
        needs_our_masters = self.masters and not self.lora and not self.zero_stage
        options = replace(
            asked,
            n=self.n,
            train_every=self.train_every,
            stream_weights=self.streams,
            also=tuple(also),
            trainable_dtype="float32" if needs_our_masters else None,
            slim_checkpoints=self.slim or asked.slim_checkpoints,
        )
        # A run that freezes and streams nothing keeps small updates only if it is asked to.
        return replace(options, rounding="stochastic") if options.only_checks and not self.masters else options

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

    def uses_fsdp(self, request: Request) -> bool:
        """Whether it shards by FSDP, which a user of FSDP keeps. Anyone else gets DeepSpeed."""
        if not self.zero_stage or request.run.settings.fsdp is None:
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
