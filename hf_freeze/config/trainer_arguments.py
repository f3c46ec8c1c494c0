"""Trainer's arguments that we know, and reading them from an object, a mapping or flags."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..findings import FreezeError
from .parsing import switch
from .values import number

_LONG_FLAG = re.compile(r"--[A-Za-z]")  # two dashes and a letter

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
    "optim_args": "",
    "bf16": False,
    "fp16": False,
    "bf16_full_eval": False,
    "fp16_full_eval": False,
    "use_cpu": False,
    "save_only_model": False,
    "gradient_checkpointing": False,
    "activation_checkpointing": False,
    "torch_compile": False,
    "use_liger_kernel": False,
    "gradient_checkpointing_kwargs": "",
    "activation_checkpointing_kwargs": "",
    "liger_kernel_config": "",
    "torch_compile_backend": "",
    "torch_compile_mode": "",
    "deepspeed": "",
    "fsdp": "",
    "fsdp_config": "",
}


def split_flags(words: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield (name, values) for each flag of a command line, with `--a-b` spelt `a_b`.

    Words before the first flag are dropped.
    """
    name = None
    values: list[str] = []
    for word in words:
        if _LONG_FLAG.match(word):
            if name is not None:
                yield name, values
            flag, equals, attached_value = word[2:].partition("=")
            name = flag.replace("-", "_")
            values = [attached_value] if equals else []
        elif word.strip() not in ("", "\\"):  # a pasted command may still have its line continuations
            values.append(word)
    if name is not None:
        yield name, values


def known_arguments(source: object) -> dict[str, Any]:
    """Return the arguments in DEFAULTS that a TrainingArguments, a mapping or a list of flags gives."""
    arguments: dict[str, Any] = {}
    if isinstance(source, (list, tuple)):
        for name, values in split_flags(source):
            if name in DEFAULTS:
                arguments[name] = _parse_argument(name, values)
        return arguments

    for name in DEFAULTS:
        value = source.get(name) if isinstance(source, Mapping) else getattr(source, name, None)
        if value is not None:
            arguments[name] = getattr(value, "value", value)  # Trainer holds some as enums
    return arguments


def _parse_argument(name: str, values: list[str]) -> bool | int | float | str:
    """Convert the words after one of Trainer's flags to the type of its default."""
    kind = type(DEFAULTS[name])
    if name == "fsdp":  # takes several words, or none
        return " ".join(values) if values else "true"
    if kind is bool:
        return not values or switch(values[0], f"--{name}")

    if values:
        if kind is str:
            return values[0]
        value = number(values[0])
        if value is not None and kind is float:
            return float(value)
        if value is not None and value == int(value):
            return int(value)
    expected = {int: "a whole number", float: "a number", str: "a value"}[kind]
    raise FreezeError(f"--{name} takes {expected}, not {' '.join(values)!r}.")
