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
    Patterns,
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
    unknown-key does-not-fit host-memory missing-block removed-key misplaced-key narrow-fit not-modelled
    idle-key long-warmup generation-config missing-metric best-model-reversed lora-targets adapter-frozen no-labels
    shifted-labels padding-scored eos-never-scored stop-token-missing double-bos no-chat-template new-tokens-frozen
    resume-ignored resume-finished resume-rate resume-batch resume-schedule lost-template lost-stop-token
    adapter-misfit equals-base twin-tokens lost-in-save packing-leak loss-scale shared-keys
    best-model-unsaved lost-code lost-processor other-run""".split()


def _option(default: object, parse: Callable[[Any, str], object], help: str, **flag: object) -> Any:
    """Declare an option as a dataclass field. `parse(value, option_name)` checks a value and converts it.

    The keywords in `flag` shape the option's command-line flag:
    - `name`: what follows "--freeze_", if not the field's name;
    - `type`: the flag's type, if the default does not imply it;
    - `brings`: another class of options, whose flags are declared right after this one.
    """
    return field(default=default, metadata={"parse": parse, "help": help, **flag})


def _parse_lint_codes(given: Patterns, option: str) -> tuple[str, ...]:
    """Split the lint codes to ignore into a tuple, and raise for any that no rule has."""
    codes = split_names(given, option)
    for code in codes:
        if code not in LINT_CODES:
            hint = suggestion(code, LINT_CODES) or f" The codes are: {', '.join(LINT_CODES)}."
            raise FreezeError(f"Cannot ignore {code!r}: no rule has that code.{hint}")
    return codes


def _either(first: str, second: str) -> Callable[[object, str], str]:
    """Make a parser that accepts these two words, and raises for anything else."""

    def parse(given: object, option: str) -> str:
        if given not in (first, second):
            raise FreezeError(f"{option} can be {first!r} or {second!r}, not {given!r}.")
        return str(given)

    return parse


def _parse_float32(given: object, option: str) -> str:
    """Accept any name for float32, and no other dtype."""
    if dtype_name(given) != "float32":
        raise FreezeError(f"{option} can only be 'float32', not {given!r}.")
    return "float32"


@dataclass(frozen=True)
class Options:
    """A group of options that parses each value when it is created, so a bad one is refused before a model loads."""

    def __post_init__(self) -> None:
        for option in fields(self):
            given = getattr(self, option.name)
            is_optional = option.default is None
            if is_optional and (given is None or means_off(given)):
                value = None
            else:
                parse = option.metadata["parse"]
                value = parse(given, option.name)
            object.__setattr__(self, option.name, value)  # the dataclass is frozen


@dataclass(frozen=True)
class VerifyOptions(Options):
    """The options of VerifyCheckpoints."""

    on_corrupt: str = _option("stop", _either("stop", "warn"), "On a corrupt save or a diverged run: stop or warn.")
    resume_at_new_rate: bool = _option(False, switch, "On resume, use this run's learning rate, not the checkpoint's.")


@dataclass(frozen=True)
class LintOptions(Options):
    """The options of LintConfig."""

    ignore: tuple[str, ...] = _option((), _parse_lint_codes, "Lint codes to silence.", name="lint_ignore")
    strict: bool = _option(False, switch, "Stop on any lint warning.", name="lint_strict")


@dataclass(frozen=True)
class FreezeOptions(Options):
    """The options of FreezeTopN."""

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
    trainable_dtype: str | None = _option(
        None, _parse_float32, "float32: fp32 masters for what trains, in a 16-bit model."
    )
    rounding: str | None = _option(
        None, _either("stochastic", "nearest"), "How an update enters a bf16 weight: stochastic or nearest."
    )
    untie_head: bool = _option(False, switch, "Give a tied head its own trainable copy; the embeddings stay frozen.")
    stream_weights: bool = _option(False, switch, "Keep the layers that do not fit off the GPU, and pass them through.")
    train_every: int | str = _option(
        1,
        parse_spacing,
        "After the first N, train only the last layer and every k-th before it: k, or auto.",
        type=int | str | None,
    )

    @property
    def is_auto(self) -> bool:
        """Whether the planner has yet to choose `n` or `train_every`."""
        return AUTO in (self.n, self.train_every)

    @property
    def only_checks(self) -> bool:
        """Whether they freeze and stream nothing. No number in the run then changes unasked."""
        return self.n == 0 and self.train_every == 1 and not self.also and not self.stream_weights

    @property
    def keeps_small_updates(self) -> bool:
        """Whether updates to bf16 weights are to be kept from rounding away."""
        return self.rounding == "stochastic" or (self.rounding is None and not self.only_checks)

    def decided(self, n: Amount, train_every: int | str) -> "FreezeOptions":
        """Return a copy in which each option that is "auto" has the given value instead."""
        return replace(
            self,
            rounding=self.rounding or "stochastic",  # even if nothing is frozen, so that a larger GPU learns no less
            n=n if self.n == AUTO else self.n,
            train_every=train_every if self.train_every == AUTO else self.train_every,
        )


def any_keeps_small_updates(asked: list[Options]) -> bool:
    """Whether a run with these options keeps updates to bf16 weights from rounding away."""
    return any(isinstance(options, FreezeOptions) and options.keeps_small_updates for options in asked)
