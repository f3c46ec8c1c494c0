"""One description of a run's effective settings, for the linter and the planner."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..findings import Finding, FreezeError, Severity
from .parsing import TRUE_WORDS, positive_int, switch, to_number

_MOST_LAYERS = 4096

# The arguments that bear on a rule or on memory, with Trainer's defaults. A default's type is the flag's type.
DEFAULTS: dict[str, Any] = {
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 1,
    "max_steps": -1,
    "learning_rate": 5e-5,
    "weight_decay": 0.0,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_epsilon": 1e-8,
    "max_grad_norm": 1.0,
    "warmup_steps": 0.0,
    "lr_scheduler_type": "linear",
    "optim": "adamw_torch_fused",
    **dict.fromkeys(("bf16", "fp16", "bf16_full_eval", "fp16_full_eval", "use_cpu", "save_only_model"), False),
    **dict.fromkeys(("gradient_checkpointing", "activation_checkpointing", "torch_compile"), False),
    "use_liger_kernel": False,
    **dict.fromkeys(("gradient_checkpointing_kwargs", "activation_checkpointing_kwargs", "liger_kernel_config"), ""),
    **dict.fromkeys(("torch_compile_backend", "torch_compile_mode", "deepspeed", "fsdp", "fsdp_config"), ""),
}


def truth(value: Any) -> bool:
    return value.strip().lower() in TRUE_WORDS if isinstance(value, str) else bool(value)


def number(value: Any) -> float | None:
    value = to_number(value) if isinstance(value, str) else value
    usable = isinstance(value, (int, float)) and not isinstance(value, bool) and abs(value) < math.inf
    return value if usable else None


def lookup(config: Any, key: str) -> Any:
    for part in key.split("."):
        config = config.get(part) if isinstance(config, Mapping) else None
    return config


def split_flags(words: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """A pasted command line as (name, values), with `--a-b` spelt `a_b`. Words before the first flag are dropped."""
    name, values = None, list[str]()
    for word in [*words, "--end"]:
        if re.match(r"--[A-Za-z]", word):
            if name is not None:
                yield name, values
            flag, equals, value = word[2:].partition("=")
            name, values = flag.replace("-", "_"), [value] if equals else []
        elif word.strip() not in ("", "\\"):
            values.append(word)


def known_arguments(source: Any) -> dict[str, Any]:
    """The arguments in DEFAULTS that a TrainingArguments, a mapping or a list of flags gives."""
    if isinstance(source, (list, tuple)):
        return {name: _typed(name, values) for name, values in split_flags(source) if name in DEFAULTS}
    given = source if isinstance(source, Mapping) else {name: getattr(source, name, None) for name in DEFAULTS}
    return {name: getattr(given[name], "value", given[name]) for name in DEFAULTS if given.get(name) is not None}


def _typed(name: str, values: list[str]) -> Any:
    kind = type(DEFAULTS[name])
    if name == "fsdp":
        return " ".join(values) if values else "true"
    if kind is bool:
        return not values or switch(values[0], f"--{name}")
    value: Any = (values[0] if kind is str else number(values[0])) if values else None
    if value is None or (kind is int and value != int(value)):
        expected = {int: "a whole number", float: "a number", str: "a value"}[kind]
        raise FreezeError(f"--{name} takes {expected}, not {' '.join(values)!r}.")
    return kind(value)


@dataclass(frozen=True)
class ModelFacts:
    trainable_dtypes: frozenset[str]
    typical_weight: float = 0.0135  # the median magnitude at the usual initial deviation of 0.02
    partitioned_at_load: bool | None = None
    n_bytes: int = 0


@dataclass(frozen=True)
class OffloadVerdict:
    """The planner's word on a run that offloads."""

    fits_without: bool
    n_without: int | None  # the fewest frozen layers with which it fits without


@dataclass(frozen=True)
class RunSettings:
    arguments: Mapping[str, Any] = field(default_factory=dict)  # only those that are known
    typed_by_user: bool = False  # they came as flags, so even one at its default was meant
    deepspeed: Mapping[str, Any] | None = None
    fsdp: Mapping[str, Any] | None = None  # keys without their "fsdp_" prefix
    world_size: int | None = None
    data_parallel: bool = False  # one process drives several GPUs through nn.DataParallel
    ranks_per_machine: int | None = None
    checkpointed_by_hand: tuple[bool, ...] = ()  # for each layer, where the model has some switched off
    padded: bool = False  # a batch of several samples mixes lengths
    chunked_loss: bool = False  # TRL's
    old_gpu: bool = False  # before Ampere: no bf16, and no flash attention
    not_modelled: tuple[str, ...] = ()  # what bears on memory in ways that the planner does not know
    total_steps: int | None = None
    rate_curve: Sequence[float] | None = None  # the user's own scheduler, sampled evenly over the run
    model: ModelFacts | None = None
    offload_verdict: OffloadVerdict | None = None
    places: Mapping[str, tuple[str, int | None]] = field(default_factory=dict)  # where each dotted key was written
    spellings: Mapping[str, str] = field(default_factory=dict)  # accelerate's own name for a DeepSpeed key

    def argument(self, name: str) -> Any:
        return self.arguments.get(name, DEFAULTS[name])

    def with_arguments(self, **changes: Any) -> "RunSettings":
        return replace(self, arguments={**self.arguments, **changes})

    def ds(self, key: str) -> Any:
        return lookup(self.deepspeed, key)

    def zero(self, key: str) -> Any:
        """A ZeRO option, with or without its "stage3_" prefix."""
        value = self.ds(f"zero_optimization.stage3_{key}")
        return self.ds(f"zero_optimization.{key}") if value is None else value

    @property
    def zero_stage(self) -> int:
        if self.ds("zero_optimization") is True:
            return 1
        return 2 if self.zero("stage") == "auto" else int(number(self.zero("stage")) or 0)

    @property
    def saves_whole_weights(self) -> bool:
        gathers = (self.zero(f"gather_{bits}_weights_on_model_save") for bits in ("16bit", "fp16"))
        return self.zero_stage != 3 or any(map(truth, gathers))

    @property
    def precision(self) -> str | None:
        """ "bf16", "fp16" or None."""
        for name in ("bf16", "fp16"):
            if truth(self.ds(f"{name}.enabled")) or self.argument(name):
                return name
        return None

    @property
    def checkpointing(self) -> bool:
        by_trainer = self.argument("gradient_checkpointing") or self.argument("activation_checkpointing")
        return bool(by_trainer or truth(lookup(self.fsdp, "activation_checkpointing")))

    def _keywords(self, name: str) -> Mapping[str, Any]:
        """An argument that is a dict, or on a command line JSON."""
        given = self.argument(name) or {}
        try:
            return dict(json.loads(given) if isinstance(given, str) else given)
        except (ValueError, TypeError, RecursionError) as error:
            raise FreezeError(f"--{name} takes a JSON object, not {given!r}.") from error

    @property
    def checkpointing_keywords(self) -> Mapping[str, Any]:
        return self._keywords("activation_checkpointing_kwargs") or self._keywords("gradient_checkpointing_kwargs")

    @property
    def checkpoint_pattern(self) -> tuple[bool, ...]:
        """Whether each layer is checkpointed. It repeats through the depth."""
        if not self.checkpointing:
            return (False,)
        every = positive_int(self.checkpointing_keywords.get("every_n_layers", 1), "every_n_layers")
        return self.checkpointed_by_hand or (True, *[False] * (min(every, _MOST_LAYERS) - 1))

    @property
    def fused_loss(self) -> str | None:
        """Whose loss does without the full logits: "TRL", "Liger" or None."""
        by_liger = self._keywords("liger_kernel_config").get("fused_linear_cross_entropy", True)
        return "TRL" if self.chunked_loss else "Liger" if by_liger and self.argument("use_liger_kernel") else None

    @property
    def compiles(self) -> bool:
        return any(self.argument(f"torch_compile{suffix}") for suffix in ("", "_backend", "_mode"))

    def offloads(self, what: str) -> dict[str, str]:
        """The keys that ask to offload "optimizer" or "param", each with its device."""
        asked = {}
        device = str(self.zero(f"offload_{what}.device")).lower()
        if device in ("cpu", "nvme"):
            asked[f"zero_optimization.offload_{what}.device"] = device
        for old in ("cpu_offload",) if what == "optimizer" else ("cpu_offload_param", "cpu_offload_params"):
            if truth(self.zero(old)):
                asked[f"zero_optimization.{old}"] = "cpu"
        for key in ("offload_params", "cpu_offload"):
            if truth(lookup(self.fsdp, key)):
                asked[key] = "cpu"
        return asked

    def offloaded(self, what: str) -> bool:
        """Whether that offload takes effect."""
        in_effect = self.fsdp is not None or self.zero_stage >= (1 if what == "optimizer" else 3)
        return in_effect and bool(self.offloads(what))

    def spelling(self, key: str) -> str:
        return self.spellings.get(key, key)

    def finding(self, code: str, severity: Severity, key: str | None, message: str, fix: str) -> Finding:
        """A finding placed at a key, or else at the closest block around it. A --flag has a place in a job's file."""
        while key and key not in self.places and not key.startswith("--"):
            key = key.rpartition(".")[0]
        file, line = (None, None) if key is None else self.places.get(key, (None, None))
        return Finding(code, severity, message, fix, file, line)
