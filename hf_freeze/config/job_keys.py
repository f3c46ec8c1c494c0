"""Putting a recipe's keys on top of a user's own, and leaving out those that change nothing."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from .commands import Command, read_command
from .flag_names import LENGTHS, NAMES, RARE_SPELLINGS, our_name
from .flags import FLAGS
from .frameworks import Framework, Keys
from .parsing import dtype_name
from .trainer_arguments import DEFAULTS
from .words import Flags, as_flags


def in_users_spelling(keys: Keys, flags: Collection[str]) -> dict[str, Any]:
    """Rename each key to what the user calls that setting, such as an older release's `train_type`."""
    users_spelling = {_setting_of(name): name for name in flags}
    return {key if key in flags else users_spelling.get(_setting_of(key), key): value for key, value in keys.items()}


def _setting_of(key: str) -> str:
    return "seq_len" if key in LENGTHS else our_name(key)


def overridden(flags: Flags, keys: Keys) -> Flags:
    """Return the flags with these keys set, or taken out if they are None."""
    keys = in_users_spelling(keys, flags)
    kept = {name: values for name, values in flags.items() if name not in keys}
    return kept | as_flags(keys)


def needed_keys(keys: Keys, flags: Flags, framework: Framework, repeats: bool = False) -> dict[str, Any]:
    """Return those of a recipe's keys that are worth adding to the user's `flags`.

    A key is left out if the run is the same without it, and it is at its default or the user has it already. With
    `repeats`, one that the user has already stays, so that the keys also work alone.

    So `fp16: false` goes for Trainer, but `gradient_checkpointing: false` stays for TRL, where the default is true.
    The keys are tried one at a time, since two may say the same and one of them has to stay.
    """
    # Typed flags may be in the planner's own spelling, or in another framework's.
    needed = in_users_spelling(keys, flags.keys() & RARE_SPELLINGS if repeats else flags)
    meaning = _meaning(overridden(flags, needed), framework)
    for key, value in list(needed.items()):
        others = {name: item for name, item in needed.items() if name != key}
        if value is None or key in FLAGS:
            is_idle = key not in flags and _is_default(key, value)
        else:
            is_understood = key in NAMES or key in DEFAULTS
            may_go = _is_default(key, value) or (key in flags and not repeats)
            is_idle = is_understood and may_go and _meaning(overridden(flags, others), framework) == meaning
        if is_idle:
            needed = others
    return needed


def _is_default(key: str, value: object) -> bool:
    """Whether a value is ours or Trainer's default for the key, or turns it off."""
    if value is None:
        return True
    if key in FLAGS:
        return bool(value == FLAGS[key].option.default)
    if our_name(key) == "learning_rate":
        return False  # axolotl has no default
    return value is False or value == DEFAULTS.get(our_name(key))


def _meaning(flags: Flags, framework: Framework) -> Command:
    """Read flags into a form that is equal for those that describe the same run."""
    command = read_command(flags, needs_rank=False, framework=framework)
    loading = replace(command.loading, dtype=dtype_name(command.loading.dtype))
    # Our own flags are among those that it does not know.
    command = replace(command, implied={}, harmless=[], unknown=[], not_modelled=[])
    return replace(command, loading=loading, arguments=DEFAULTS | command.arguments)
