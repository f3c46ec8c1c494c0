"""The --freeze_* flags: deriving them from the options, parsing them, and turning them back into options."""

import argparse
import re
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, Field, field, fields, make_dataclass
from typing import Any, NamedTuple

from ..findings import FreezeError
from ..text import nearest
from .options import FreezeOptions, LintOptions, Options, VerifyOptions
from .parsing import means_off, switch

_FLAG_START = re.compile(r"-(?!\d)")  # a dash that does not start a negative number
_FLAG_TYPE_BY_DEFAULT_TYPE = {bool: bool, str: str, tuple: list[str] | None}


class Flag(NamedTuple):
    """The option that a flag sets, and the class of options that has it."""

    owner: type[Options]
    option: Field[Any]

    @property
    def is_switch(self) -> bool:
        """Whether it takes true or false."""
        return isinstance(self.option.default, bool)

    @property
    def is_list(self) -> bool:
        """Whether it takes several values."""
        return self.option.default == ()


def _flags_of(owner: type[Options]) -> dict[str, Flag]:
    """Return by name the flags of a class of options, and of the classes that its options bring along."""
    flags = {}
    for option in fields(owner):
        name = option.metadata.get("name", option.name)
        flags[f"freeze_{name}"] = Flag(owner, option)
        if "brings" in option.metadata:
            flags.update(_flags_of(option.metadata["brings"]))
    return flags


def _field_spec(name: str, option: Field[Any]) -> tuple[str, Any, Any]:
    """Return a flag's name, type and field, as `make_dataclass` takes them."""
    derived_type = _FLAG_TYPE_BY_DEFAULT_TYPE.get(type(option.default), str | None)
    flag_type = option.metadata.get("type", derived_type)
    default = None if option.default in (MISSING, ()) else option.default
    return name, flag_type, field(default=default, metadata={"help": option.metadata["help"]})


FLAGS = _flags_of(FreezeOptions)
# A dataclass with a field for each flag. It is built at run time, so its instances are annotated as Any.
FreezeFlags: Any = make_dataclass("FreezeFlags", [_field_spec(name, flag.option) for name, flag in FLAGS.items()])


def values_for(kind: type[Options], flags: Any) -> dict[str, Any]:
    """Return the keywords for `kind` that a FreezeFlags has values for."""
    values = {}
    for name, flag in FLAGS.items():
        if flag.owner is kind and getattr(flags, name) is not None:
            values[flag.option.name] = getattr(flags, name)
    return values


def options_from(flags: Any) -> list[Options]:
    """Check every value in a FreezeFlags and return the options that it asks for: none, if it asks for nothing."""
    freezes = flags.freeze_top_layers is not None or flags.freeze_also or flags.freeze_train_every not in (1, None)
    if not freezes and flags.freeze_rounding != "stochastic":
        _refuse_flags_without_effect(flags)
        return []

    freezing = FreezeOptions(**{"n": 0, **values_for(FreezeOptions, flags)})
    verifying = VerifyOptions(**values_for(VerifyOptions, flags))
    linting = LintOptions(**values_for(LintOptions, flags))
    options: list[Options] = [freezing]
    # The defaults come along anyway, and leaving them out lets a script pass callbacks of its own.
    if freezing.verify and verifying != VerifyOptions():
        options.append(verifying)
    if freezing.lint and linting != LintOptions():
        options.append(linting)
    return options


def _refuse_flags_without_effect(flags: Any) -> None:
    """Raise for any flag that was set, in a run that freezes nothing."""
    for name, flag in FLAGS.items():
        value = getattr(flags, name)
        is_unset = value in (flag.option.default, None, []) or means_off(value)
        if not is_unset:
            raise FreezeError(f"--{name} has no effect without --freeze_top_layers (0 freezes nothing).")


def flag_parser() -> argparse.ArgumentParser:
    """Build a parser that knows only the --freeze_* flags."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name, flag in FLAGS.items():
        help_text = flag.option.metadata["help"]
        if flag.is_switch:
            parser.add_argument(f"--{name}", help=help_text, metavar="true|false", nargs="?", const=True)
        elif flag.is_list:
            parser.add_argument(f"--{name}", help=help_text, metavar="VALUE", nargs="+", action="extend")
        else:
            parser.add_argument(f"--{name}", help=help_text, metavar="VALUE")
        if flag.option.default is True:
            parser.add_argument(f"--no_{name}", dest=name, action="store_false", help=argparse.SUPPRESS)
    return parser


def misspelt_flag(name: str) -> str | None:
    """Return the flag of ours that `name` is a typo for, or None."""
    name = name.replace("-", "_")
    if not name.startswith("freeze") or name in FLAGS:
        return None
    # The cutoff is high because frameworks have freeze_* names of their own.
    matches = nearest(name, FLAGS, limit=1, cutoff=0.9)
    return matches[0] if matches else None


def take_flags(words: Sequence[str], defaults: Mapping[str, list[str]] | None = None) -> tuple[Any, list[str]]:
    """Split a command line into our flags, as a FreezeFlags, and all its other words, untouched.

    `defaults` has values for the flags that the command line leaves out.
    """
    flags = FreezeFlags()
    parser = flag_parser()
    other_words: list[str] = []
    remaining_defaults = dict(defaults or {})

    # One flag at a time, or argparse would take a script's `--a="b c"` for a value, and stop at its `--`.
    for first_word, *values in _group_by_flag(words):
        typed_flag, equals, attached_value = first_word.partition("=")
        name = typed_flag[2:].replace("-", "_")
        name_without_no = name.removeprefix("no_")
        if typed_flag.startswith("--") and name_without_no in FLAGS:
            remaining_defaults.pop(name_without_no, None)
            other_words += _parse_one_flag(parser, [f"--{name}{equals}{attached_value}", *values], flags)
        else:
            other_words += [first_word, *values]

    for name, values in remaining_defaults.items():
        if len(values) > 1 and not FLAGS[name].is_list:
            raise FreezeError(f"{name} takes one value, not a list.")
        parser.parse_args([f"--{name}={value}" for value in values], flags)

    _convert_on_and_off_words(flags)
    return flags, other_words


def _group_by_flag(words: Sequence[str]) -> list[list[str]]:
    """Cut a command line before each flag: `x --a 1 -b` gives [["x"], ["--a", "1"], ["-b"]]."""
    groups: list[list[str]] = []
    for word in words:
        key, equals, _ = word.partition("=")
        if equals and key in FLAGS:  # LLaMA-Factory takes key=value after its file
            word = f"--{word}"
        if not groups or _FLAG_START.match(word):
            groups.append([])
        groups[-1].append(word)
    return groups


def _parse_one_flag(parser: argparse.ArgumentParser, words: list[str], flags: Any) -> list[str]:
    """Store a flag's value in `flags`, and return the words after it that it does not take."""
    try:
        _, left_over = parser.parse_known_args(words, flags)
    except argparse.ArgumentError as error:
        problem = "needs a value" if "expected" in error.message else "takes no value"
        raise FreezeError(f"{error.argument_name} {problem}. See `hf-freeze run --help`.") from error
    return left_over


def _convert_on_and_off_words(flags: Any) -> None:
    """Make each switch a bool, and unset each optional flag that was given a word such as "none"."""
    for name, flag in FLAGS.items():
        value = getattr(flags, name)
        if flag.is_switch:
            setattr(flags, name, switch(value, f"--{name}"))
        elif flag.option.default is None and means_off(value):
            setattr(flags, name, None)
