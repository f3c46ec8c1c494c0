"""A run that the planner proposes: what it changes in the user's own, and the flags that say so."""

import shlex
from dataclasses import dataclass, replace
from typing import Any

from ..config.commands import Loading
from ..config.options import FreezeOptions
from ..config.settings import DEFAULTS, RunSettings
from ..config.sources import zero_config
from .advice import deepspeed_flag

USUAL_OPTIMIZER, EIGHT_BIT, ADAFACTOR = DEFAULTS["optim"], "adamw_bnb_8bit", "adafactor"
_LORA_RANK = 16


@dataclass(frozen=True)
class Run:
    loading: Loading
    options: FreezeOptions
    settings: RunSettings


@dataclass(frozen=True)
class Draft:
    lora: bool = False
    four_bit: bool = False
    masters: bool = True
    n: int = 0
    train_every: int = 1
    streams: bool = False
    frozen_head: str | None = None  # its path
    optim: str = USUAL_OPTIMIZER
    shards: int = 0  # as a ZeRO stage; a user of FSDP keeps FSDP
    small_batch: bool = True
    liger: bool = False
    checkpointing: bool = True
    slim: bool = False

    def applied_to(self, asked: Run) -> Run:
        loading, settings = asked.loading, asked.settings
        loading = replace(
            loading, dtype="float16" if settings.old_gpu else "bfloat16", bits=4 if self.four_bit else None
        )
        if self.lora and loading.lora_rank is None:
            loading = replace(loading, lora_rank=_LORA_RANK, lora_targets=("all-linear",))
        options = replace(
            asked.options,
            n=self.n,
            train_every=self.train_every,
            stream_weights=self.streams,
            also=tuple(dict.fromkeys(filter(None, (*asked.options.also, self.frozen_head)))),
            trainable_dtype="float32" if self.masters and not self.lora and not self.shards else None,
            slim_checkpoints=self.slim or asked.options.slim_checkpoints,
        )
        batch, steps = (
            settings.argument(name) for name in ("per_device_train_batch_size", "gradient_accumulation_steps")
        )
        by_fsdp = settings.fsdp is not None
        settings = settings.with_arguments(
            bf16=not settings.old_gpu,
            fp16=settings.old_gpu,
            gradient_checkpointing=self.checkpointing,
            per_device_train_batch_size=1 if self.small_batch else batch,
            gradient_accumulation_steps=steps * batch if self.small_batch else steps,
            optim=self.optim,
            use_liger_kernel=self.liger,
        )
        deepspeed = zero_config(self.shards) if self.shards and not by_fsdp else None
        return Run(
            loading, options, replace(settings, deepspeed=deepspeed, fsdp={} if self.shards and by_fsdp else None)
        )


def _flag_values(run: Run) -> dict[str, tuple[Any, Any]]:
    """Each flag's value, and the value that it has if it is left out."""
    loading, options = run.loading, run.options
    arguments = ("bf16", "fp16", "gradient_checkpointing", "per_device_train_batch_size", "gradient_accumulation_steps")
    return {
        "freeze_top_layers": (options.n, None),
        "freeze_train_every": (options.train_every, 1),
        "freeze_stream_weights": (options.stream_weights, False),
        "freeze_also": (",".join(options.also) or None, None),
        "freeze_trainable_dtype": (options.trainable_dtype, None),
        "freeze_slim_checkpoints": (options.slim_checkpoints, False),
        "use_peft": (loading.lora_rank is not None, False),
        "lora_r": (loading.lora_rank, None),
        "lora_target_modules": (loading.lora_targets or None, None),
        "load_in_4bit": (loading.bits == 4, False),
        "load_in_8bit": (loading.bits == 8, False),
        "dtype": (loading.dtype, None),
        **{name: (run.settings.argument(name), DEFAULTS[name]) for name in (*arguments, "optim", "use_liger_kernel")},
    }


def flags_for(run: Run, asked: Run) -> str:
    """They stand alone, and after the user's own flags they override those."""
    words, theirs = [], _flag_values(asked)
    for name, (value, default) in _flag_values(run).items():
        if value is not None and (value != default or theirs[name][0] != default):
            # A switch gets its value too, since TRL's --bf16 needs one.
            values = value if isinstance(value, tuple) else [str(value).lower() if isinstance(value, bool) else value]
            words += [f"--{name}", *map(str, values)]
    words += ["--fsdp", "full_shard auto_wrap"] if run.settings.fsdp is not None else []
    return " ".join([shlex.join(words), *([deepspeed_flag(run.settings.deepspeed)] if run.settings.deepspeed else [])])
