"""A run that the planner proposes: what it changes in the user's own, and the flags that say so."""

import shlex
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..config.commands import Loading
from ..config.options import FreezeOptions
from ..config.settings import DEFAULTS, RunSettings
from ..config.sources import zero_config
from .alternatives import deepspeed_flag

USUAL_OPTIMIZER = DEFAULTS["optim"]
EIGHT_BIT = "adamw_bnb_8bit"
ADAFACTOR = "adafactor"
_LORA_RANK = 16
_TRAINER_FLAGS = (
    "bf16",
    "fp16",
    "gradient_checkpointing",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "optim",
    "use_liger_kernel",
)


@dataclass(frozen=True)
class Run:
    """A training run: how the model is loaded, what is frozen, and the Trainer's settings."""

    loading: Loading
    options: FreezeOptions
    settings: RunSettings


@dataclass(frozen=True)
class Draft:
    """The choices that make up one candidate recipe."""

    lora: bool = False
    lora_targets: tuple[str, ...] = ("all-linear",)  # unless the user has LoRA already
    four_bit: bool = False
    masters: bool = True  # trainable weights are kept in fp32
    n: int = 0
    train_every: int = 1
    streams: bool = False
    frozen_head: str | None = None  # its path
    optim: str = USUAL_OPTIMIZER
    zero_stage: int = 0  # above 0, a user of FSDP keeps FSDP instead
    batch_of_one: bool = True
    liger: bool = False
    checkpointing: bool = True
    slim: bool = False

    def applied_to(self, asked: Run) -> Run:
        """Return the user's run with these choices made."""
        return Run(self._loading(asked), self._options(asked.options), self._settings(asked.settings))

    def _loading(self, asked: Run) -> Loading:
        """Return how to load the model: in 16 bits, and with this draft's quantization and LoRA."""
        dtype = "float16" if asked.settings.old_gpu else "bfloat16"
        bits = 4 if self.four_bit else None
        loading = replace(asked.loading, dtype=dtype, bits=bits)
        if self.lora and loading.lora_rank is None:
            return replace(loading, lora_rank=_LORA_RANK, lora_targets=self.lora_targets)
        return loading

    def _options(self, asked: FreezeOptions) -> FreezeOptions:
        """Return the user's freezing options with this draft's choices in them."""
        also = []
        for pattern in (*asked.also, self.frozen_head):
            if pattern and pattern not in also:
                also.append(pattern)
        # PEFT keeps adapters in fp32, and ZeRO and FSDP keep fp32 copies of their own.
        needs_our_masters = self.masters and not self.lora and not self.zero_stage
        return replace(
            asked,
            n=self.n,
            train_every=self.train_every,
            stream_weights=self.streams,
            also=tuple(also),
            trainable_dtype="float32" if needs_our_masters else None,
            slim_checkpoints=self.slim or asked.slim_checkpoints,
        )

    def _settings(self, asked: RunSettings) -> RunSettings:
        """Return the user's Trainer settings with mixed precision on, and this draft's savings and engine."""
        batch_size = asked.argument("per_device_train_batch_size")
        accumulation_steps = asked.argument("gradient_accumulation_steps")
        if self.batch_of_one:
            accumulation_steps *= batch_size  # keeps the effective batch size
            batch_size = 1
        settings = asked.with_arguments(
            bf16=not asked.old_gpu,
            fp16=asked.old_gpu,
            gradient_checkpointing=self.checkpointing,
            per_device_train_batch_size=batch_size,
            gradient_accumulation_steps=accumulation_steps,
            optim=self.optim,
            use_liger_kernel=self.liger,
        )
        if not self.zero_stage:
            return replace(settings, deepspeed=None, fsdp=None)
        # The draft shards. A user of FSDP keeps it, with its default options; anyone else gets DeepSpeed.
        if asked.fsdp is not None:
            return replace(settings, deepspeed=None, fsdp={})
        return replace(settings, deepspeed=zero_config(self.zero_stage), fsdp=None)


class _Flag(NamedTuple):
    """A flag's value in one run, and the value that it has if it is left out."""

    value: object
    default: object


def _flags_of(run: Run) -> dict[str, _Flag]:
    """Return each flag that a draft can set, but for the engine's."""
    loading, options = run.loading, run.options
    flags = {
        "freeze_top_layers": _Flag(options.n, None),
        "freeze_train_every": _Flag(options.train_every, 1),
        "freeze_stream_weights": _Flag(options.stream_weights, False),
        "freeze_also": _Flag(",".join(options.also) or None, None),
        "freeze_trainable_dtype": _Flag(options.trainable_dtype, None),
        "freeze_slim_checkpoints": _Flag(options.slim_checkpoints, False),
        "use_peft": _Flag(loading.lora_rank is not None, False),
        "lora_r": _Flag(loading.lora_rank, None),
        "lora_target_modules": _Flag(loading.lora_targets or None, None),
        "load_in_4bit": _Flag(loading.bits == 4, False),
        "load_in_8bit": _Flag(loading.bits == 8, False),
        "dtype": _Flag(loading.dtype, None),
    }
    for name in _TRAINER_FLAGS:
        flags[name] = _Flag(run.settings.argument(name), DEFAULTS[name])
    return flags


def flags_for(run: Run, asked: Run) -> str:
    """Return the command-line flags for `run`, to use alone or to append to the user's own command, `asked`.

    A flag at its default is left out, unless it has to override the user's value.
    """
    users_flags = _flags_of(asked)
    words = []
    for name, flag in _flags_of(run).items():
        is_default_in_both = flag.value == flag.default and users_flags[name].value == flag.default
        if flag.value is not None and not is_default_in_both:
            words += [f"--{name}", *_as_words(flag.value)]
    if run.settings.fsdp is not None:
        words += ["--fsdp", "full_shard auto_wrap"]
    flags = shlex.join(words)
    if run.settings.deepspeed:
        flags += f" {deepspeed_flag(run.settings.deepspeed)}"
    return flags


def _as_words(value: object) -> list[str]:
    """Spell a flag's value for the command line."""
    if isinstance(value, tuple):
        return [str(item) for item in value]
    if isinstance(value, bool):
        return [str(value).lower()]  # a switch gets its value too, since TRL's --bf16 needs one
    return [str(value)]
