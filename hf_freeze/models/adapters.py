"""All that this package knows of PEFT: its names, its files and its switches."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from ..findings import FreezeError
from ..text import cause
from ..versions import require_extra
from .patching import replaced

ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
ADAPTER_CONFIG = "adapter_config.json"


def has_adapters(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))


def belongs_to_adapter(model: Any, name: str) -> bool:
    """An adapter's weights have its name in theirs."""
    return not adapter_configs(model).keys().isdisjoint(name.split("."))


def is_saved_with_adapter(model: Any, name: str) -> bool:
    saves_biases = any(getattr(config, "bias", "none") != "none" for config in adapter_configs(model).values())
    return belongs_to_adapter(model, name) or (saves_biases and name.endswith("bias"))


def loads_as_nothing(key: str) -> bool:
    """PEFT passes over such a key of an adapter's file without a word."""
    if "." not in key:
        return False  # a soft prompt
    return not key.startswith("base_model.") or key.startswith("base_model.model." * 2)


def told_to_train(paths: Iterable[str]) -> list[str]:
    """The modules that the user named in modules_to_save, or gave trainable tokens."""
    return [path.rpartition(".")[0] for path in paths if path.endswith((".original_module", ".token_adapter"))]


def is_read_by_save(name: str) -> bool:
    """Whether PEFT needs this weight to save an adapter, even if it is frozen."""
    return any(part in name for part in ("modules_to_save", "original_module", "token_adapter"))


def names_by_saved_key(names: Iterable[str]) -> dict[str, str]:
    """PEFT leaves the adapter's own name out of the keys that it saves."""
    keys = ((re.sub(r"(\.modules_to_save)?\.default(?=\.|$)", "", name), name) for name in names)
    return {prefix + key: name for key, name in keys if key != name for prefix in ("", "base_model.model.")}


def base_model_name(name: str) -> str:
    return name.removeprefix("base_model.model.").replace(".base_layer.", ".")


def other_lora_half(key: str) -> str | None:
    match = re.fullmatch(r"(.*\.lora_)([AB])\.weight", key)
    return match and f"{match[1]}{'B' if match[2] == 'A' else 'A'}.weight"


def may_start_at_zero(key: str) -> bool:
    """An adapter starts as no change at all, which takes zeros."""
    return bool(re.search(r"lora_|adapter|^base_model\.", key)) and ".lora_A." not in key


def lora_scalings(model: Any) -> list[dict[str, float]]:
    """LoRA keeps its alpha outside the weights."""
    return [scaling for m in model.modules() if isinstance(scaling := vars(m).get("scaling"), dict) and scaling]


def adapter_switches(layers: Iterable[Any]) -> Any:
    """Which adapters act in these layers now. DPO runs a model a second time with them off or swapped."""
    parts = (part for block in layers for part in block.modules())
    layer = next((part for part in parts if hasattr(type(part), "disable_adapters")), None)
    return layer and (layer.disable_adapters, getattr(layer, "active_adapters", None))


def merging_layers(model: Any) -> list[Any]:
    """Those whose merge() adds an adapter into a base weight."""
    return [module for module in model.modules() if all(hasattr(type(module), n) for n in ("merge", "get_base_layer"))]


def parametrized_by_adapters(model: Any) -> list[Any]:
    """The base modules to whose weight LoRA is added, in that weight's dtype, for each call: fused experts."""
    return [layer.get_base_layer() for layer in merging_layers(model) if hasattr(layer, "parameter_name")]


def read_by_adapters(model: Any) -> list[Any]:
    """The base modules whose weight an adapter may read without calling them, as DoRA does. Plain LoRA does not."""
    return [layer.get_base_layer() for layer in merging_layers(model) if getattr(layer, "lora_variant", True)]


@contextmanager
def without_input_casts(model: Any) -> Iterator[None]:
    """Under autocast, adapters on quantized layers take their input as it comes."""
    with ExitStack() as undo:
        for layer in merging_layers(model):
            undo.enter_context(replaced(layer, "cast_input_dtype_enabled", False))
        yield


def adapter_configs(model: Any) -> dict[str, Any]:
    return dict(getattr(model, "peft_config", None) or {})


def with_adapters(model: Any, configs: dict[str, Any], wrapped: bool) -> Any:
    """On the meta device: in a PeftModel if `wrapped`, or else as transformers adds them."""
    for index, (name, config) in enumerate(configs.items()):
        from peft import get_peft_model

        config.init_lora_weights = True  # the other ways read the base weights
        if wrapped and not index:
            model = get_peft_model(model, config, name)
        else:
            model.add_adapter(adapter_name=name, **{"peft_config" if wrapped else "adapter_config": config})
    return model


def with_lora(model: Any, rank: int, targets: Sequence[str]) -> Any:
    require_extra("peft", "Planning a LoRA run")
    from peft import LoraConfig, get_peft_model

    modules = "all-linear" if list(targets) == ["all-linear"] else list(targets) or None
    try:
        return get_peft_model(model, LoraConfig(r=rank, target_modules=modules))
    except ValueError as error:
        raise FreezeError(f"Cannot place the LoRA adapters ({cause(error)}). See --lora_target_modules.") from error
