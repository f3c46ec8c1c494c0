"""Naming a setting in advice as the user would write it: as a key of their job's file, a flag, or Python."""

import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from .frameworks import FRAMEWORKS, TRAINER, Framework, Keys
from .request_in_environment import requested_dialect


class Dialect(NamedTuple):
    """The framework that a run is written for, and whether it is written as a file or as flags."""

    framework: Framework
    has_job_file: bool


_spoken: ContextVar[Dialect | None] = ContextVar("dialect", default=None)


@contextmanager
def speaking(dialect: Dialect) -> Iterator[None]:
    """Word the advice of this block in a dialect. Outside one, it is that of the command under `hf-freeze run`."""
    token = _spoken.set(dialect)
    try:
        yield
    finally:
        _spoken.reset(token)


def _current() -> Dialect | None:
    """The dialect in use, or None in a script that was not started by `hf-freeze run`."""
    requested = requested_dialect()
    if _spoken.get() is None and requested:
        key, has_job_file = requested
        return Dialect(FRAMEWORKS[key], has_job_file)
    return _spoken.get()


def _framework() -> Framework:
    dialect = _current()
    return dialect.framework if dialect else TRAINER


def setting(**settings: Any) -> str:
    """Spell settings, given by our names, as the user's keys or else as flags."""
    framework, has_job_file = _current() or Dialect(TRAINER, has_job_file=False)
    if has_job_file:
        return ", ".join(f"{key}: {_as_text(value)}" for key, value in framework.spell(settings).items())
    return flags_for(**settings)


def flags_for(**settings: Any) -> str:
    """Spell settings, given by our names, as flags of the user's framework."""
    framework = _framework()
    keys = framework.spell(settings)
    if framework.needs_own_script:  # whose switches need no value
        return " ".join(f"--{key}" if value is True else as_command_line({key: value}) for key, value in keys.items())
    return as_command_line(keys)


def option(in_python: str, **settings: Any) -> str:
    """Spell settings as `setting` does. A script of the user's own gets the words `in_python` too."""
    if _current() is None:
        return f"{in_python} ({setting(**settings)})"
    return setting(**settings)


def new_rate_option() -> str:
    """Spell the option that makes a resume use this run's learning rate."""
    return option("VerifyCheckpoints(resume_at_new_rate=True)", freeze_resume_at_new_rate=True)


def python_or_setting(in_python: str, **settings: Any) -> str:
    """Spell settings as `setting` does, but for a script of the user's own, which gets only the words `in_python`."""
    return in_python if _current() is None else setting(**settings)


def name_of(name: str) -> str | None:
    """Return the user's name for a setting of ours or of PEFT's, or None if their framework has no such setting.

    A script of their own gets our name.
    """
    framework = _framework()
    return name if framework.needs_own_script else framework.spelling(name)


def name_of_length() -> str | None:
    """Return the user's name for the longest sequence. In a script of their own it is most likely the tokenizer's."""
    return "max_length" if _framework().needs_own_script else name_of("seq_len")


def training_rows_of_tokens() -> str:
    """Advise how to let the rows of some tokens train beside an adapter."""
    only_rows = name_of("trainable_token_indices")
    advice = f"name the embedding and the head in {name_of('modules_to_save')}"
    return f"{advice}, or the tokens in {only_rows}" if only_rows else advice


def as_command_line(keys: Keys) -> str:
    """Spell a job's keys as flags. A key that has to go is left out."""
    words = []
    for key, value in keys.items():
        if value is not None:
            items = value if isinstance(value, list) else [value]
            words += [f"--{key}", *map(_as_text, items)]  # a switch gets its value too, since TRL's --bf16 needs one
    return shlex.join(words)


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)
