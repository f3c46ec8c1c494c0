"""Rules about what DeepSpeed or accelerate would refuse. A test holds them against those libraries' own parsers."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from ..config import keys
from ..config.parsing import FALSE_WORDS, TRUE_WORDS
from ..config.settings import RunSettings
from ..config.values import number
from ..findings import Finding, Severity
from ..versions import installed, older_than

_FIRST_UNKNOWN_DEEPSPEED = "0.21"  # from this release on, DeepSpeed may have keys that our lists lack


def _is_switch(value: object) -> bool:
    """Whether DeepSpeed reads the value as a bool."""
    if isinstance(value, str):
        return value.lower() in TRUE_WORDS + FALSE_WORDS
    return value in (0, 1)


def _is_number(value: object, least: float = -math.inf, most: float = math.inf) -> bool:
    """Whether DeepSpeed reads the value as a number in the range. It takes a bool for 0 or 1."""
    parsed = int(value) if isinstance(value, bool) else number(value)
    return parsed is not None and least <= parsed <= most


def _is_whole_number(value: object, least: float = -math.inf) -> bool:
    """Whether DeepSpeed reads the value as an int of at least `least`."""
    if isinstance(value, str) and "e" in value.lower():  # it takes 5e8, but not "5e8"
        return False
    parsed = int(value) if isinstance(value, bool) else number(value)
    return parsed is not None and parsed >= least and parsed == int(parsed)


class _Kind(NamedTuple):
    """A kind of value in `keys.STRICT`: its test, and how a message describes it."""

    accepts: Callable[[object], bool]
    description: str


_KINDS = {
    "switch": _Kind(_is_switch, "true or false"),
    "switch_or_null": _Kind(lambda value: value is None or _is_switch(value), "true or false"),
    "integer": _Kind(_is_whole_number, "a whole number"),
    "count": _Kind(partial(_is_whole_number, least=0), "a whole number, 0 or more"),
    "positive": _Kind(partial(_is_whole_number, least=1), "a whole number above 0"),
    "scale": _Kind(partial(_is_number, least=0), "a number, 0 or more"),
    "share": _Kind(partial(_is_number, least=0, most=1), "a number from 0 to 1"),
    "path": _Kind(lambda value: isinstance(value, str | None), "a path"),
    "any": _Kind(lambda _: True, ""),
}


def _strict_entries(settings: RunSettings) -> Iterator[tuple[str, str, object]]:
    """Yield (block, key, value) for each entry of the blocks in which DeepSpeed refuses unknown keys and bad values."""
    for block in keys.STRICT:
        written = settings.ds(block)
        if not isinstance(written, dict):
            continue
        for key, value in list(written.items())[: keys.MAX_KEYS_COMPARED]:
            if value != "auto":  # DeepSpeed drops such a key unread
                yield block, str(key), value


def missing_block(settings: RunSettings) -> Iterator[Finding]:
    """Report a DeepSpeed config that has no zero_optimization block."""
    config = settings.deepspeed
    if config is None or "zero_optimization" in config:
        return
    if any(keys.misspelt(config, ["zero_optimization"])):
        return  # a typo is reported when the file is read
    message = "The config has no zero_optimization block, so accelerate refuses it."
    fix = 'Add "zero_optimization": {"stage": 0}, or a higher stage.'
    yield settings.finding("missing-block", "error", "", message, fix)


def removed_key(settings: RunSettings) -> Iterator[Finding]:
    """Report each key that DeepSpeed has removed. It is only a warning if the installed release still takes it."""
    severity: Severity = "warning" if older_than("deepspeed", "0.20") else "error"
    for dotted_key in keys.REMOVED:
        block, _, key = dotted_key.rpartition(".")
        written = settings.ds(block) if block else settings.deepspeed
        if isinstance(written, dict) and key in written:
            message = f"{dotted_key} has been removed from DeepSpeed, which since 0.20 refuses a config that has it."
            yield settings.finding("removed-key", severity, dotted_key, message, "Delete it.")


def misplaced_key(settings: RunSettings) -> Iterator[Finding]:
    """Report keys that a strict block does not take, and ZeRO options that stand at the top level."""
    for block, key, _ in _strict_entries(settings):
        if key in keys.STRICT[block] or f"{block}.{key}" in keys.REMOVED:
            continue
        right_block = _block_that_takes(key)
        if right_block is None and keys.closest_key(key, keys.STRICT[block]):
            continue  # a typo is reported when the file is read
        yield _unexpected_key(settings, block, key, right_block)

    top_level = settings.deepspeed or {}
    for key in keys.STRICT["zero_optimization"]:
        if key in top_level:
            message = f"{key} stands outside zero_optimization, where DeepSpeed ignores it."
            yield settings.finding("misplaced-key", "warning", key, message, "Move it into that block.")


def _block_that_takes(key: str) -> str | None:
    """Name, for a message, the first DeepSpeed block that has this key. Return None if none has."""
    for block, known in keys.DEEPSPEED.items():
        if key in known:
            return block or "the top level"
    return None


def _unexpected_key(settings: RunSettings, block: str, key: str, right_block: str | None) -> Finding:
    """Build the finding for a key that `block` does not take."""
    severity: Severity = "error"
    outcome = "refuses"
    fix = "Delete it."
    if right_block is not None:
        fix = f"Move it to {right_block}, or delete it."
    elif installed("deepspeed") is not None and not older_than("deepspeed", _FIRST_UNKNOWN_DEEPSPEED):
        severity = "warning"  # the key may be a new one
        outcome = "may refuse"
    message = f"{block} takes no key {key!r:.60}, so DeepSpeed {outcome} the config."
    return settings.finding("misplaced-key", severity, f"{block}.{key}", message, fix)


def bad_value(settings: RunSettings) -> Iterator[Finding]:
    """Report each value of the wrong kind in a strict block, and each such block that is not a dict."""
    for block, key, value in _strict_entries(settings):
        dotted_key = f"{block}.{key}"
        kind = _KINDS[keys.STRICT[block].get(key, "any")]
        if not kind.accepts(value):
            yield _wrong_value(settings, dotted_key, kind.description)
        # DeepSpeed reads "3" as 3, and transformers as no stage at all.
        elif dotted_key == "zero_optimization.stage" and value not in (0, 1, 2, 3):
            yield _wrong_value(settings, dotted_key, "0, 1, 2 or 3, without quotes")
        elif key == "device" and key in keys.STRICT[block] and value not in ("none", "cpu", "nvme"):
            yield _wrong_value(settings, dotted_key, '"none", "cpu" or "nvme"')

    for block in keys.STRICT:
        if not _is_valid_block(block, settings.ds(block)):
            yield _wrong_value(settings, block, "a block, { ... }")


def _is_valid_block(name: str, written: object) -> bool:
    """Whether a strict block is a dict, is absent, or is a shorthand that DeepSpeed takes in place of a dict."""
    if isinstance(written, dict | None):
        return True
    if name == "zero_optimization":
        return isinstance(written, bool)
    is_nested = "." in name
    return is_nested and written == "auto"


def _wrong_value(settings: RunSettings, key: str, expected: str) -> Finding:
    """Build the finding for a key whose value is not what is `expected`."""
    message = f"{settings.spelling(key)} is {settings.ds(key)!r:.60}, and has to be {expected}."
    return settings.finding("bad-value", "error", key, message, f"Make it {expected}, or delete it.")
