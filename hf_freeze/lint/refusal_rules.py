"""Rules about what DeepSpeed or accelerate would refuse. A test holds them against those libraries' own parsers."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from ..config import keys
from ..config.parsing import FALSE_WORDS, TRUE_WORDS
from ..config.settings import RunSettings, number
from ..findings import Finding, Severity
from ..versions import installed, older_than

_NEWEST_KNOWN = "0.21"


def _is_switch(value: Any) -> bool:
    return value.lower() in TRUE_WORDS + FALSE_WORDS if isinstance(value, str) else value in (0, 1)


def _is_number(least: float = -math.inf, most: float = math.inf, whole: bool = True) -> Callable[[Any], bool]:
    def test(value: Any) -> bool:
        is_exponent = whole and isinstance(value, str) and "e" in value.lower()
        value = int(value) if isinstance(value, bool) else number(value)
        return value is not None and least <= value <= most and not is_exponent and (not whole or value == int(value))

    return test


_KINDS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "switch": (_is_switch, "true or false"),
    "switch_or_null": (lambda value: value is None or _is_switch(value), "true or false"),
    "integer": (_is_number(), "a whole number"),
    "count": (_is_number(0), "a whole number, 0 or more"),
    "positive": (_is_number(1), "a whole number above 0"),
    "scale": (_is_number(0, whole=False), "a number, 0 or more"),
    "share": (_is_number(0, 1, whole=False), "a number from 0 to 1"),
    "path": (lambda value: isinstance(value, str | None), "a path"),
    "any": (lambda _: True, ""),
}


def _entries(settings: RunSettings) -> Iterator[tuple[str, str, Any]]:
    """Of the strict blocks. DeepSpeed drops a key whose value is "auto" unread."""
    for block in keys.STRICT:
        written = settings.ds(block)
        items = list(written.items())[:200] if isinstance(written, dict) else []
        yield from ((block, str(key), value) for key, value in items if value != "auto")


def missing_block(settings: RunSettings) -> Iterator[Finding]:
    config = settings.deepspeed
    if (
        config is not None
        and "zero_optimization" not in config
        and not any(keys.misspelt(config, ["zero_optimization"]))
    ):
        message = "The config has no zero_optimization block, so accelerate refuses it."
        yield settings.finding(
            "missing-block", "error", "", message, 'Add "zero_optimization": {"stage": 0}, or a higher stage.'
        )


def removed_key(settings: RunSettings) -> Iterator[Finding]:
    severity: Severity = "warning" if older_than("deepspeed", "0.20") else "error"
    for block, _, key in (dotted.rpartition(".") for dotted in keys.REMOVED):
        written, dotted = settings.ds(block) if block else settings.deepspeed, f"{block}.{key}".lstrip(".")
        if isinstance(written, dict) and key in written:
            message = f"{dotted} has been removed from DeepSpeed, which since 0.20 refuses a config that has it."
            yield settings.finding("removed-key", severity, dotted, message, "Delete it.")


def misplaced_key(settings: RunSettings) -> Iterator[Finding]:
    """A slip of the pen is reported where the file is read."""
    for block, key, _ in _entries(settings):
        dotted, homes = (
            f"{block}.{key}",
            [home or "the top level" for home, known in keys.DEEPSPEED.items() if key in known],
        )
        if key in keys.STRICT[block] or dotted in keys.REMOVED or (not homes and keys.meant(key, keys.STRICT[block])):
            continue
        may_be_new = not homes and installed("deepspeed") is not None and not older_than("deepspeed", _NEWEST_KNOWN)
        message = (
            f"{block} takes no key {key!r:.60}, so DeepSpeed {'may refuse' if may_be_new else 'refuses'} the config."
        )
        fix = f"Move it to {homes[0]}, or delete it." if homes else "Delete it."
        yield settings.finding("misplaced-key", "warning" if may_be_new else "error", dotted, message, fix)
    # Here they are not refused, but ignored.
    for key in (key for key in keys.STRICT["zero_optimization"] if key in (settings.deepspeed or ())):
        message = f"{key} stands outside zero_optimization, where DeepSpeed ignores it."
        yield settings.finding("misplaced-key", "warning", key, message, "Move it into that block.")


def bad_value(settings: RunSettings) -> Iterator[Finding]:
    def refused(key: str, wanted: str) -> Finding:
        message = f"{settings.spelling(key)} is {settings.ds(key)!r:.60}, and has to be {wanted}."
        return settings.finding("bad-value", "error", key, message, f"Make it {wanted}, or delete it.")

    for block, key, value in _entries(settings):
        test, wanted = _KINDS[keys.STRICT[block].get(key, "any")]
        if not test(value):
            yield refused(f"{block}.{key}", wanted)
        # DeepSpeed reads "3" as 3, and transformers as no stage at all.
        elif key == "stage" and block == "zero_optimization" and value not in (0, 1, 2, 3):
            yield refused(f"{block}.{key}", "0, 1, 2 or 3, without quotes")
        elif key == "device" and key in keys.STRICT[block] and value not in ("none", "cpu", "nvme"):
            yield refused(f"{block}.{key}", '"none", "cpu" or "nvme"')
    for block in keys.STRICT:
        written = settings.ds(block)
        is_shorthand = written == "auto" if "." in block else block == "zero_optimization" and isinstance(written, bool)
        if not isinstance(written, dict | None) and not is_shorthand:
            yield refused(block, "a block, { ... }")
