"""Build a model's structure without its weights, from a Hub id, a folder or a config.json."""

import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import huggingface_hub
import torch
from torch import nn

from ..findings import FreezeError
from ..text import cause, suggestion
from ..versions import is_transformers_4
from .hub import explaining_hub_errors
from .patching import replaced

if TYPE_CHECKING:
    from transformers import PretrainedConfig

MAX_CONFIG_BYTES = 16 * 2**20
# Tried in this order, for a config that names no class of transformers.
_AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForSeq2SeqLM", "AutoModel")


def load_config(source: str | Path, trust_remote_code: bool = False) -> "PretrainedConfig":
    """Load a model's config from a Hub id, a folder or a config.json."""
    return parse_config(read_config(str(source)), source, trust_remote_code)


def parse_config(raw: dict[str, Any], source: str | Path, trust_remote_code: bool) -> "PretrainedConfig":
    """Make a config of what a config.json holds. `source` is where any code of the model's own is."""
    from transformers import CONFIG_MAPPING
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    model_type = raw.get("model_type")
    has_remote_code = isinstance(raw.get("auto_map"), dict) and "AutoConfig" in raw["auto_map"]
    is_known = isinstance(model_type, str) and model_type in CONFIG_MAPPING
    if not is_known and has_remote_code and not trust_remote_code:
        raise FreezeError(f"{source} needs its own code to be run. If you trust it, pass --trust_remote_code.")
    if not is_known and not has_remote_code:
        raise FreezeError(
            f"{source} has model_type {model_type!r}, which the installed transformers does not know."
            f"{suggestion(str(model_type), CONFIG_MAPPING.keys())} A newer model needs a newer transformers."
        )
    folder_or_id = str(Path(source).parent if Path(source).is_file() else source)
    # A named attention kernel would be fetched and run, and has no bearing on the structure.
    settings = {key: value for key, value in raw.items() if not key.endswith("attn_implementation")}
    try:
        with without_upstream_logs():
            if has_remote_code and trust_remote_code:
                config_class = get_class_from_dynamic_module(raw["auto_map"]["AutoConfig"], folder_or_id)
            else:
                config_class = CONFIG_MAPPING[model_type]
            # Through JSON, which also gives transformers a copy to change.
            config = config_class.from_dict(json.loads(json.dumps(settings), object_hook=_decode_special_float))
        config.name_or_path = folder_or_id
        return config
    except Exception as error:
        raise FreezeError(f"The config of {source} is not valid for {model_type!r}: {cause(error)}") from error


def build_on_meta(
    config: "PretrainedConfig",
    trust_remote_code: bool = False,
    dtype: torch.dtype = torch.float32,
    auto_class: str | None = None,
) -> nn.Module:
    """Build a model on the meta device: with `auto_class`, as the class that the config names, or as is usual."""
    import transformers

    class_name = str(config.architectures[0]) if config.architectures else ""
    named_class: Any = getattr(transformers, class_name, None)
    try:
        with on_meta():
            if auto_class:
                model = _build_with_auto_class(config, trust_remote_code, dtype, [auto_class])
            elif hasattr(named_class, "_from_config"):
                model = named_class._from_config(config, dtype=dtype)
            else:
                own = auto_classes_for(class_name, config) if trust_remote_code else []
                model = _build_with_auto_class(config, trust_remote_code, dtype, own or _AUTO_CLASSES)
        model.tie_weights()
    except Exception as error:
        raise FreezeError(f"Cannot build a {config.model_type} model from its config: {cause(error)}") from error
    return model


def auto_classes_for(class_name: str, config: "PretrainedConfig") -> list[str]:
    """Return the auto classes that load a class of the model's own code, as its config says."""
    auto_map = getattr(config, "auto_map", None) or {}
    return [name for name, path in auto_map.items() if str(path).endswith(f".{class_name}")]


def _build_with_auto_class(
    config: "PretrainedConfig", trust_remote_code: bool, dtype: torch.dtype, names: Sequence[str]
) -> nn.Module:
    """Build the model with the first of these auto classes that supports the config."""
    import transformers

    remote_classes: dict[str, str] = {}
    if trust_remote_code:
        remote_classes = getattr(config, "auto_map", None) or {}
    for name in names:
        auto_class = getattr(transformers, name)
        if name in remote_classes or type(config) in auto_class._model_mapping:
            return auto_class.from_config(config, trust_remote_code=bool(remote_classes), dtype=dtype)
    raise LookupError("no auto class of transformers supports it")


def read_config(source: str) -> dict[str, Any]:
    """Return the JSON object in a config.json, downloading the file if `source` is not a local path."""
    path = Path(source)
    if path.is_dir():
        path = path / "config.json"
    elif not path.exists():
        with explaining_hub_errors(source):
            path = Path(huggingface_hub.hf_hub_download(source, "config.json"))
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise ValueError("it is larger than the limit of 16 MiB")
        raw = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise FreezeError(f"Cannot read a model config from {path}: {cause(error)}") from error
    if not isinstance(raw, dict):
        raise FreezeError(f"{path} is not a model config: it holds no JSON object.")
    return raw


def _decode_special_float(entry: dict[str, Any]) -> float | dict[str, Any]:
    """Turn {"__float__": "Infinity"}, which is how transformers 5 writes infinity, into a float."""
    if set(entry) == {"__float__"}:
        return float(str(entry["__float__"]))
    return entry


@contextmanager
def on_meta() -> Iterator[None]:
    """Create the modules of this block on the meta device, without initialising their weights."""
    module_name = "transformers.modeling_utils" if is_transformers_4() else "transformers.initialization"
    with isolated_from_training(), torch.device("meta"), import_module(module_name).no_init_weights():
        yield


@contextmanager
def isolated_from_training() -> Iterator[None]:
    """Let this block build a second model without using the run's random numbers, and without ZeRO-3 sharding it."""
    from transformers.integrations import deepspeed

    with (
        without_upstream_logs(),
        torch.random.fork_rng(devices=[]),
        replaced(deepspeed, "_hf_deepspeed_config_weak_ref", None),  # how transformers knows that ZeRO-3 is on
    ):
        yield


@contextmanager
def without_upstream_logs() -> Iterator[None]:
    """Silence logs and warnings in this block: advice about a model that will never run is only noise."""
    previous = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous)


def attention_of(config: object) -> str | None:
    """Return the config's attention implementation, such as "sdpa". None if it is not a transformers config."""
    return getattr(config, "_attn_implementation", None)


def use_eager_attention(config: "PretrainedConfig") -> None:
    """Make the models that have this config use eager attention."""
    config._attn_implementation = "eager"
