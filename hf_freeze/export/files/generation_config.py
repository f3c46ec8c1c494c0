"""The export's generation_config.json: the base's, with what the run changed, and a stop at the end token."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...checkpoints.files.loader_files import CONFIG, GENERATION_CONFIG
from ...checkpoints.files.stored_tensors import json_in
from ...checkpoints.verifying.serving_checks import Saved
from ...findings import Finding
from .small_files import edit_json, write_json, write_or_copy

_OF_THE_RUN = ("transformers_version", "_from_model_config", "use_cache", "output_attentions", "output_hidden_states")
_TOKEN_IDS = ("bos_token_id", "pad_token_id", "decoder_start_token_id", "forced_bos_token_id", "forced_eos_token_id")


def write_generation_config(target: Path, trained: dict[str, Any], base: Path | None) -> None:
    """Write it, if the run or the base has one. `trained` is the run's."""
    settings = json_in(base, GENERATION_CONFIG) if base else {}
    if settings and trained:
        before, after = _as_read(settings), _as_read(trained)
        changes = {key: after.get(key) for key in before.keys() | after.keys() if before.get(key) != after.get(key)}
        settings = {
            key: value for key, value in (settings | changes).items() if key not in changes or value is not None
        }
        if changes:
            settings.pop("_from_model_config", None)  # with it, transformers 4 may go back to config.json's values
    settings = settings or dict(trained)
    if settings.get("use_cache") is False:
        settings["use_cache"] = True
    if settings:
        write_or_copy(target / GENERATION_CONFIG, settings, base or target)


def _as_read(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that differ from the defaults of either release, each in one spelling."""
    from transformers import GenerationConfig

    defaults = getattr(GenerationConfig, "_get_default_generation_params", GenerationConfig().to_dict)()
    kept = {key: value for key, value in settings.items() if key not in _OF_THE_RUN and value != defaults.get(key)}
    stop_ids = kept.get("eos_token_id")
    if isinstance(stop_ids, list) and len(set(stop_ids)) == 1:  # Trainer makes a list of it
        kept["eos_token_id"] = stop_ids[0]
    return kept


def add_stop_at_end_token(target: Path) -> Iterator[Finding]:
    """Make generation stop at the tokenizer's end token. An adapter's save does not keep that."""
    saved, path = Saved(target, {}), target / GENERATION_CONFIG
    end_token = saved.tokenizers_end_token()
    if end_token and saved.stop_ids and end_token[1] not in saved.stop_ids:
        stop_ids = sorted(saved.stop_ids)
        if not path.exists():  # a new one hides the tokens that config.json names
            write_json(path, {key: token for key, token in saved.json(CONFIG).items() if key in _TOKEN_IDS})
        edit_json(path, {"eos_token_id": [end_token[1], *stop_ids]})
        yield Finding("lost-stop-token", "note", f"Generation now also stops at the tokenizer's {end_token[0]!r}.")
