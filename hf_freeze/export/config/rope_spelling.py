"""RoPE's settings as transformers 4 spells them. It ignores `rope_parameters`, and silently takes a base of 10,000."""

from typing import Any

from ...versions import is_transformers_4

ROPE = "rope_parameters"
# The keys that older configs have for each parameter. The first is written where a config has none of them.
_OLD_KEYS = {
    "rope_theta": ("rope_theta", "rotary_emb_base", "global_rope_theta"),
    "partial_rotary_factor": ("partial_rotary_factor", "rotary_pct"),
}
_OLD_KEYS_OF_SLIDING_LAYERS = ("rope_local_base_freq", "local_rope_theta")


def write_in_old_spelling(parameters: dict[str, Any], settings: dict[str, Any]) -> None:
    """Put these rope_parameters into a config's settings, under the older keys that it has."""

    def put(keys: tuple[str, ...], value: object) -> None:
        settings.update(dict.fromkeys([key for key in keys if key in settings] or keys[:1], value))

    if "sliding_attention" in parameters:  # there is a set for each type of layer
        put(_OLD_KEYS_OF_SLIDING_LAYERS, (parameters["sliding_attention"] or {}).get("rope_theta"))
    scaling = dict(parameters.get("full_attention") or {} if _is_by_layer_type(parameters) else parameters)
    for parameter, keys in _OLD_KEYS.items():
        if parameter in scaling:
            put(keys, scaling.pop(parameter))
    is_scaled = any(value != "default" for value in scaling.values())
    if is_scaled or "rope_scaling" in settings:
        settings["rope_scaling"] = scaling if is_scaled else None


def _is_by_layer_type(parameters: dict[str, Any]) -> bool:
    return any(isinstance(value, dict) for value in parameters.values())


def in_both_spellings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a config's settings with the older keys beside the rope_parameters of each part that has only those."""
    both = {key: in_both_spellings(value) if _is_a_part(key, value) else value for key, value in settings.items()}
    if isinstance(settings.get(ROPE), dict) and settings.keys().isdisjoint(_OLD_KEYS["rope_theta"]):
        write_in_old_spelling(settings[ROPE], both)
    return both


def _is_a_part(key: str, value: object) -> bool:
    return isinstance(value, dict) and key != ROPE


def readable_here(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a config's settings so that the installed transformers reads them as their writer meant them."""
    return in_both_spellings(settings) if is_transformers_4() else settings
