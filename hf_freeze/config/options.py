"""Every option, declared once. The callbacks' arguments, the flags and plan_memory's keywords all come from here."""

from collections.abc import Callable
from dataclasses import KW_ONLY, MISSING, dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..findings import FreezeError
from ..text import suggestion
from .parsing import (
    AUTO,
    Amount,
    dtype_name,
    folder_path,
    means_off,
    module_path,
    parse_amount,
    parse_size,
    parse_spacing,
    positive_int,
    split_names,
    switch,
)

LINT_CODES = """fp16-weights conflict bad-value offload constant-lr scheduler-override decay-length inert-checkpointing
    inert-offload single-process zero-init bf16-rounding unloadable-save clipping-ignored syntax duplicate-key
    unknown-key does-not-fit host-memory missing-block removed-key misplaced-key narrow-fit not-modelled""".split()


def _option(default: Any, parse: Callable[[Any, str], Any], help: str, **flag: Any) -> Any:
    """`flag` has what the flag cannot derive: its `name`, its `type`, or the options that it `brings` along."""
    return field(default=default, metadata={"parse": parse, "help": help, **flag})


def _lint_codes(given: Any, option: str) -> tuple[str, ...]:
    codes = split_names(given, option)
    for code in (code for code in codes if code not in LINT_CODES):
        hint = suggestion(code, LINT_CODES) or f" The codes are: {', '.join(LINT_CODES)}."
        raise FreezeError(f"Cannot ignore {code!r}: no rule has that code.{hint}")
    return codes


def _stop_or_warn(given: Any, option: str) -> str:
    if given not in ("stop", "warn"):
        raise FreezeError(f"{option} can be 'stop' or 'warn', not {given!r}.")
    return str(given)


def _float32(given: Any, option: str) -> str:
    if dtype_name(given) != "float32":
        raise FreezeError(f"{option} can only be 'float32', not {given!r}.")
    return "float32"


@dataclass(frozen=True)
class Options:
    """Each value is parsed on the way in, so a bad one is refused before any model is looked at."""

    def __post_init__(self) -> None:
        for item in fields(self):
            given = getattr(self, item.name)
            is_unset = item.default is None and (given is None or means_off(given))
            object.__setattr__(self, item.name, None if is_unset else item.metadata["parse"](given, item.name))


@dataclass(frozen=True)
class VerifyOptions(Options):
    on_corrupt: str = _option("stop", _stop_or_warn, "On a corrupt save or a diverged run: stop or warn.")


@dataclass(frozen=True)
class LintOptions(Options):
    ignore: tuple[str, ...] = _option((), _lint_codes, "Lint codes to silence.", name="lint_ignore")
    strict: bool = _option(False, switch, "Stop on any lint warning.", name="lint_strict")


@dataclass(frozen=True)
class FreezeOptions(Options):
    """A new option goes last, since FreezeArguments takes its fields by position too."""

    n: Amount = _option(
        MISSING,
        parse_amount,
        "Layers to freeze, from the input side: 40, -8 (all but the last 8), 0.5 (a share), or auto.",
        name="top_layers",
        type=int | str | float | None,  # HfArgumentParser reads the second type of a union
    )
    _: KW_ONLY
    also: tuple[str, ...] = _option((), split_names, "More module paths to freeze, such as '*.mlp.experts'.")
    keep: tuple[str, ...] = _option((), split_names, "Module paths to leave trainable, such as embed_tokens.")
    layers_path: str | None = _option(None, module_path, "The list of layers, where it cannot be found.")
    verify: bool = _option(True, switch, "Verify every checkpoint.", brings=VerifyOptions)
    lint: bool = _option(True, switch, "Lint the config before training.", brings=LintOptions)
    slim_checkpoints: bool = _option(False, switch, "Write frozen weights once, and link them into later checkpoints.")
    cache_dir: Path | None = _option(None, folder_path, "Keep the frozen prefix's output in this folder.")
    cache_size: int = _option("100GB", parse_size, "The cap on that folder.")
    seq_len: int | None = _option(None, positive_int, "The longest sequence, if the data hides it.", type=int | None)
    gpu_memory: int | None = _option(None, partial(parse_size, card=True), "Of each GPU, instead of what is detected.")
    store_16bit: bool = _option(True, switch, "Under mixed precision, hold frozen fp32 matrices in 16 bits, if exact.")
    trainable_dtype: str | None = _option(None, _float32, "float32: fp32 masters for what trains, in a 16-bit model.")
    untie_head: bool = _option(False, switch, "Give a tied head its own trainable copy; the embeddings stay frozen.")
    stream_weights: bool = _option(False, switch, "Keep frozen weights off the GPU, and pass them through it by layer.")
    train_every: int | str = _option(
        1,
        parse_spacing,
        "After the first N, train only the last layer and every k-th before it: k, or auto.",
        type=int | str | None,
    )

    @property
    def is_auto(self) -> bool:
        return AUTO in (self.n, self.train_every)

    def decided(self, n: Amount, train_every: int | str) -> "FreezeOptions":
        """With these in place of "auto"."""
        chosen = {"n": n, "train_every": train_every}
        return replace(self, **{name: value for name, value in chosen.items() if getattr(self, name) == AUTO})  # type: ignore[arg-type]
