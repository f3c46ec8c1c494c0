"""The --freeze_* flags, derived from the options."""

import argparse
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, Field, field, fields, make_dataclass
from itertools import pairwise
from typing import Any

from ..findings import FreezeError
from ..text import nearest
from .options import FreezeOptions, LintOptions, Options, VerifyOptions
from .parsing import means_off, switch


def _flags_of(kind: type[Options]) -> Iterator[tuple[str, tuple[type[Options], Field[Any]]]]:
    for option in fields(kind):
        yield f"freeze_{option.metadata.get('name', option.name)}", (kind, option)
        if "brings" in option.metadata:
            yield from _flags_of(option.metadata["brings"])


def _as_field(name: str, option: Field[Any]) -> tuple[str, Any, Any]:
    types = {bool: bool, str: str, tuple: list[str] | None}
    flag_type = option.metadata.get("type") or types.get(type(option.default), str | None)
    default = None if option.default in (MISSING, ()) else option.default
    return name, flag_type, field(default=default, metadata={"help": option.metadata["help"]})


FLAGS = dict(_flags_of(FreezeOptions))
FreezeFlags: Any = make_dataclass("FreezeFlags", [_as_field(name, option) for name, (_, option) in FLAGS.items()])


def values_for(kind: type[Options], flags: Any) -> dict[str, Any]:
    """The arguments of `kind` for which a flag has a value."""
    values = {option.name: getattr(flags, name) for name, (owner, option) in FLAGS.items() if owner is kind}
    return {name: value for name, value in values.items() if value is not None}


def options_from(flags: Any) -> list[Options]:
    """Checks every value. Nothing is asked for unless there is something to freeze."""
    if flags.freeze_top_layers is None and not flags.freeze_also and flags.freeze_train_every in (1, None):
        for name, (_, option) in FLAGS.items():
            value = getattr(flags, name)
            if value not in (option.default, None, []) and not means_off(value):
                raise FreezeError(f"--{name} has no effect without --freeze_top_layers (0 freezes nothing).")
        return []
    freezing = FreezeOptions(**{"n": 0, **values_for(FreezeOptions, flags)})
    options: list[Options] = [freezing]
    for kind, wanted in ((VerifyOptions, freezing.verify), (LintOptions, freezing.lint)):
        # The defaults come along anyway, and leaving them out lets a script pass callbacks of its own.
        if (companion := kind(**values_for(kind, flags))) != kind() and wanted:
            options.append(companion)
    return options


def flag_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name, (_, option) in FLAGS.items():
        shape: dict[str, Any] = {"metavar": "VALUE"}
        if isinstance(option.default, bool):
            shape = {"nargs": "?", "const": True, "metavar": "true|false"}
        elif option.default == ():
            shape |= {"nargs": "+", "action": "extend"}
        parser.add_argument(f"--{name}", help=option.metadata["help"], **shape)
        if option.default is True:
            parser.add_argument(f"--no_{name}", dest=name, action="store_false", help=argparse.SUPPRESS)
    return parser


def misspelt_flag(name: str) -> str | None:
    """The flag of ours that it just misses. Frameworks have freeze_* names of their own, which are further off."""
    name = name.replace("-", "_")
    near = nearest(name, FLAGS, limit=1, cutoff=0.9) if name.startswith("freeze") and name not in FLAGS else []
    return near[0] if near else None


def take_flags(words: Sequence[str], defaults: Mapping[str, list[str]] | None = None) -> tuple[Any, list[str]]:
    """Our flags, and the rest of a command line untouched. `defaults` are for those that it leaves out."""
    flags, parser, rest, unused = FreezeFlags(), flag_parser(), [], dict(defaults or {})
    # LLaMA-Factory takes key=value after its file.
    words = [f"--{word}" if "=" in word and word.partition("=")[0] in FLAGS else word for word in words]
    # One flag at a time, or argparse would take a script's `--a="b c"` for a value, and stop at its `--`.
    starts = [index for index, word in enumerate(words) if not index or re.match(r"-(?!\d)", word)]
    for first, *values in (words[start:end] for start, end in pairwise([*starts, len(words)])):
        flag, equals, attached = first.partition("=")
        name = flag[2:].replace("-", "_") if flag.startswith("--") else ""
        if name.removeprefix("no_") not in FLAGS:
            rest += [first, *values]
            continue
        unused.pop(name.removeprefix("no_"), None)
        try:
            rest += parser.parse_known_args([f"--{name}{equals}{attached}", *values], flags)[1]
        except argparse.ArgumentError as error:
            problem = "needs a value" if "expected" in error.message else "takes no value"
            raise FreezeError(f"{error.argument_name} {problem}. See `hf-freeze run --help`.") from error
    for name, values in unused.items():
        if len(values) > 1 and FLAGS[name][1].default != ():
            raise FreezeError(f"{name} takes one value, not a list.")
        parser.parse_args([f"--{name}={value}" for value in values], flags)
    for name in (name for name, (_, option) in FLAGS.items() if isinstance(option.default, bool)):
        setattr(flags, name, switch(getattr(flags, name), f"--{name}"))
    for name, (_, option) in FLAGS.items():
        if option.default is None and means_off(getattr(flags, name)):
            setattr(flags, name, None)
    return flags, rest
