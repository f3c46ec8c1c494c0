"""The --freeze_* flags, which need neither torch nor transformers to be read and checked."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from ..findings import FreezeError
from ..lint.check import checked_codes
from ..options import DEFAULT_CACHE_SIZE, FreezeOptions, LintOptions, Request, VerifyOptions, switch

Options = FreezeOptions | VerifyOptions | LintOptions


def _flag(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass
class FreezeFlags:
    # HfArgumentParser reads the second type of a union, so str has to stand there.
    freeze_top_layers: int | str | float | None = _flag(
        None, "Layers to freeze, from the input side: 40, -8 (all but the last 8), 0.5 (a share), or auto."
    )
    freeze_also: list[str] | None = _flag(None, "More module paths to freeze, such as '*.mlp.experts'.")
    freeze_keep: list[str] | None = _flag(None, "Module paths to leave trainable, such as embed_tokens.")
    freeze_layers_path: str | None = _flag(None, "The list of layers, where it cannot be found.")
    freeze_verify: bool = _flag(True, "Verify every checkpoint.")
    freeze_on_corrupt: str = _flag("stop", "On a corrupt save or a diverged run: stop or warn.")
    freeze_lint: bool = _flag(True, "Lint the config before training.")
    freeze_lint_ignore: list[str] | None = _flag(None, "Lint codes to silence.")
    freeze_lint_strict: bool = _flag(False, "Stop on any lint warning.")
    freeze_slim_checkpoints: bool = _flag(False, "Write frozen weights once, and link them into later checkpoints.")
    freeze_cache_dir: str | None = _flag(None, "Keep the frozen prefix's output in this folder.")
    freeze_cache_size: str = _flag(DEFAULT_CACHE_SIZE, "The cap on that folder.")
    freeze_seq_len: int | None = _flag(None, "The longest sequence, for auto, if the data does not show it.")
    freeze_gpu_memory: str | None = _flag(None, "Memory of each GPU, for auto, instead of what is detected.")


def options_from(flags: FreezeFlags) -> list[Options]:
    """Checks every value. Nothing is asked for unless there is something to freeze."""
    if flags.freeze_top_layers is None and not flags.freeze_also:
        for item in fields(FreezeFlags):
            if getattr(flags, item.name) not in (item.default, [], False):
                raise FreezeError(f"--{item.name} has no effect without --freeze_top_layers (0 freezes nothing).")
        return []
    n = 0 if flags.freeze_top_layers is None else flags.freeze_top_layers
    freezing = FreezeOptions.of(
        Request.of(n, flags.freeze_also, flags.freeze_keep, flags.freeze_layers_path),
        flags.freeze_verify,
        flags.freeze_lint,
        flags.freeze_slim_checkpoints,
        flags.freeze_cache_dir,
        flags.freeze_cache_size,
        flags.freeze_seq_len,
        flags.freeze_gpu_memory,
    )
    verifying = VerifyOptions(flags.freeze_on_corrupt)
    linting = LintOptions(checked_codes(flags.freeze_lint_ignore), switch(flags.freeze_lint_strict, "lint_strict"))
    # The defaults come along anyway, and leaving them out lets a script pass callbacks of its own.
    options: list[Options] = [freezing]
    options += [verifying] if freezing.verify and verifying != VerifyOptions() else []
    return options + ([linting] if freezing.lint and linting != LintOptions() else [])


def take_flags(words: Sequence[str]) -> tuple[FreezeFlags, list[str]]:
    """Our flags, and the rest of a command line untouched."""
    defaults = {item.name: item for item in fields(FreezeFlags)}
    values: dict[str, Any] = {}
    rest, pending = [], list(words)
    while pending:
        word = pending.pop(0)
        flag, equals, attached = word.partition("=")
        name = flag[2:].replace("-", "_") if flag.startswith("--") else ""
        item = defaults.get(name.removeprefix("no_"))
        if item is None or (name.startswith("no_") and item.default is not True):
            rest.append(word)
            continue
        is_list = item.type == list[str] | None
        given = [attached] if equals else []
        while not (equals or name.startswith("no_")) and pending and _is_value(pending[0]) and (is_list or not given):
            given.append(pending.pop(0))
        if item.type is bool:
            values[item.name] = switch(given[0], flag) if given else not name.startswith("no_")
        elif not given:
            raise FreezeError(f"{flag} needs a value. {item.metadata['help']}")
        else:
            values[name] = [*values.get(name, ()), *given] if is_list else given[0]
    return FreezeFlags(**values), rest


def _is_value(word: str) -> bool:
    return not word.startswith("-") or word[1:2].isdecimal()
