"""A model's structure without its weights, from a Hub id, a folder or a config.json."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from torch import nn

from ..findings import FreezeError
from ..text import cause, suggestion
from ..versions import is_transformers_4
from .hub import explaining_hub_errors
from .patching import replaced

MAX_CONFIG_BYTES = 16 * 2**20


def load_config(source: str | Path, trust_remote_code: bool = False) -> Any:
    from transformers import CONFIG_MAPPING, AutoConfig

    raw = _read_config(str(source))
    kind = raw.get("model_type")
    remote = isinstance(raw.get("auto_map"), dict) and "AutoConfig" in raw["auto_map"]
    known = isinstance(kind, str) and kind in CONFIG_MAPPING
    if remote and not known and not trust_remote_code:
        raise FreezeError(f"{source} needs its own code to be run. If you trust it, pass --trust_remote_code.")
    if not known and not remote:
        raise FreezeError(
            f"{source} has model_type {kind!r}, which the installed transformers does not know."
            f"{suggestion(str(kind), CONFIG_MAPPING.keys())} A newer model needs a newer transformers."
        )
    try:
        with without_upstream_logs():
            if remote and trust_remote_code:
                home = Path(source).parent if Path(source).is_file() else source
                return AutoConfig.from_pretrained(home, trust_remote_code=True)
            # A named kernel would be fetched and run, and has no bearing on the structure.
            settings = {key: value for key, value in raw.items() if not key.endswith("attn_implementation")}
            return CONFIG_MAPPING[kind].from_dict(settings)
    except Exception as error:
        raise FreezeError(f"The config of {source} is not valid for {kind!r}: {cause(error)}") from error


def build_on_meta(config: Any, trust_remote_code: bool = False, dtype: torch.dtype = torch.float32) -> nn.Module:
    """The class that the config names, or else the usual one for training it."""
    import transformers

    named: Any = getattr(transformers, str((config.architectures or [""])[0]), None)
    autos = ["AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForSeq2SeqLM", "AutoModel"]
    try:
        with on_meta():
            if hasattr(named, "_from_config"):
                model = named._from_config(config, dtype=dtype)
            else:
                remote = getattr(config, "auto_map", None) or {} if trust_remote_code else {}
                auto = next(a for a in autos if a in remote or type(config) in getattr(transformers, a)._model_mapping)
                model = getattr(transformers, auto).from_config(config, trust_remote_code=bool(remote), dtype=dtype)
        model.tie_weights()
    except Exception as error:
        raise FreezeError(f"Cannot build a {config.model_type} model from its config: {cause(error)}") from error
    return model


def _read_config(source: str) -> dict[str, Any]:
    path = Path(source)
    if path.is_dir():
        path = path / "config.json"
    elif not path.exists():
        with explaining_hub_errors(source):
            path = Path(huggingface_hub.hf_hub_download(source, "config.json"))
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise ValueError("it is larger than the limit of 16 MiB")
        raw = json.loads(path.read_bytes(), object_hook=_special_float)
    except (OSError, ValueError, RecursionError) as error:
        raise FreezeError(f"Cannot read a model config from {path}: {cause(error)}") from error
    if not isinstance(raw, dict):
        raise FreezeError(f"{path} is not a model config: it holds no JSON object.")
    return raw


def _special_float(entry: dict[str, Any]) -> Any:
    """transformers 5 writes infinity as {"__float__": "Infinity"}."""
    return float(str(entry["__float__"])) if set(entry) == {"__float__"} else entry


@contextmanager
def on_meta() -> Iterator[None]:
    home = "transformers.modeling_utils" if is_transformers_4() else "transformers.initialization"
    with apart_from_the_run(), torch.device("meta"), import_module(home).no_init_weights():
        yield


@contextmanager
def apart_from_the_run() -> Iterator[None]:
    """For making a second model: it takes none of a run's random numbers, and ZeRO-3 does not partition it."""
    from transformers.integrations import deepspeed

    with (
        without_upstream_logs(),
        torch.random.fork_rng(devices=[]),
        replaced(deepspeed, "_hf_deepspeed_config_weak_ref", None),
    ):
        yield


@contextmanager
def without_upstream_logs() -> Iterator[None]:
    """Upstream's advice about a model that will never run is only noise."""
    previous = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous)


def attention_of(config: Any) -> str | None:
    """None for what is not a transformers config."""
    return getattr(config, "_attn_implementation", None)


def use_eager_attention(config: Any) -> None:
    config._attn_implementation = "eager"
