"""All that this package knows of PEFT: its parameter names, its saved files and its layers."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..findings import FreezeError
from ..text import cause, some
from ..versions import is_transformers_4, require_extra
from .patching import around, replaced

if TYPE_CHECKING:
    from peft import PeftConfig, PeftModel
    from torch import nn

ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
ADAPTER_CONFIG = "adapter_config.json"
LOADED_FOR_INFERENCE = "The adapter was loaded for inference, so it is frozen and will not learn."
LOAD_FOR_TRAINING = "Pass is_trainable=True to PeftModel.from_pretrained or load_adapter."

# What a PeftModel puts before the base model's own names.
_PEFT_PREFIX = "base_model.model."
# What modules_to_save and trainable tokens put into a weight's name.
_COPYING_WRAPPER_PART = re.compile(r"\.(original_module|token_adapter|modules_to_save\.default)(?=\.|$)")
# A saved LoRA matrix, such as "...q_proj.lora_A.weight".
_LORA_MATRIX_KEY = re.compile(r"(?P<stem>.*\.lora_)(?P<half>[AB])\.weight")


def has_adapters(model: object) -> bool:
    """Whether the model has PEFT adapters, added by PEFT or by transformers."""
    return bool(getattr(model, "peft_config", None))


def adapter_configs(model: object) -> dict[str, "PeftConfig"]:
    """Return the config of each of the model's adapters, by the adapter's name."""
    return dict(getattr(model, "peft_config", None) or {})


def needs_backward_in_every_layer(model: object) -> bool:
    """Whether PEFT takes a batch's hooks off a checkpointed layer when a gradient leaves it, as it does for aLoRA."""
    return any(getattr(config, "alora_invocation_tokens", None) for config in adapter_configs(model).values())


def settings_as_json(config: "PeftConfig") -> dict[str, Any]:
    """Return what an adapter's config file would hold. In memory its targets are a set."""
    text = json.dumps(config.to_dict(), default=lambda value: sorted(value) if type(value) is set else str(value))
    return json.loads(text)


def adapters_in_use(model: "nn.Module") -> list[str]:
    """Return the names of the adapters that are active, or that have a weight that trains."""
    if not has_adapters(model):
        return []
    active = model.active_adapters
    in_use = set(active() if callable(active) else active)  # it is a method in transformers, and a property in PEFT
    for name, weight in model.named_parameters():
        in_use.update(name.split(".") if weight.requires_grad else ())
    return [name for name in adapter_configs(model) if name in in_use]


def is_loaded_for_inference(model: "nn.Module") -> bool:
    """Whether the model's adapters were loaded frozen, as PEFT does by default, and none has been thawed."""
    configs = adapter_configs(model).values()
    if not configs or not all(getattr(config, "inference_mode", False) for config in configs):
        return False
    return not any(
        weight.requires_grad and belongs_to_adapter(model, name) for name, weight in model.named_parameters()
    )


def named_targets(model: "nn.Module") -> set[str]:
    """Return the names that the adapters' configs list in target_modules. A regular expression lists none."""
    names: set[str] = set()
    for config in adapter_configs(model).values():
        targets = getattr(config, "target_modules", None)
        if targets and not isinstance(targets, str):
            names.update(targets)
    return names


def picks_layers(model: "nn.Module") -> bool:
    """Whether an adapter's config may choose among the layers: by their numbers, a pattern or an exclusion."""
    for config in adapter_configs(model).values():
        targets = getattr(config, "target_modules", None) or ()
        is_by_number = any(part.isdecimal() for target in targets for part in target.split("."))
        is_narrowed = getattr(config, "layers_to_transform", None) is not None or getattr(
            config, "exclude_modules", None
        )
        if isinstance(targets, str) or is_by_number or is_narrowed:
            return True
    return False


def adapted_paths(model: "nn.Module") -> list[str]:
    """Return the path of each module, or fused weight, that has an adapter."""
    paths: list[str] = []
    for path, module in model.named_modules():
        if hasattr(type(module), "get_base_layer"):
            weight = getattr(module, "parameter_name", None)
            paths += [base_model_name(path)] if weight is None else [base_model_name(f"{path}.{weight}"), path]
    return paths


def adapts_fused_weights(model: "nn.Module") -> bool:
    """Whether an adapter is on a bare weight, such as fused experts, and not on a module."""
    return any(
        hasattr(type(module), "get_base_layer") and hasattr(module, "parameter_name") for module in model.modules()
    )


def belongs_to_adapter(model: "nn.Module", name: str) -> bool:
    """Whether the named weight is an adapter's, which shows in the adapter's name being one part of it."""
    adapter_names = adapter_configs(model)
    return any(part in adapter_names for part in name.split("."))


def is_saved_with_adapter(model: "nn.Module", name: str) -> bool:
    """Whether the named weight goes into the adapter's file: its own weights, and biases if its config says so."""
    if belongs_to_adapter(model, name):
        return True
    configs = adapter_configs(model).values()
    saves_biases = any(getattr(config, "bias", "none") != "none" for config in configs)
    return saves_biases and name.endswith("bias")


@contextmanager
def saving_base_weights(model: "PeftModel", names: Collection[str], as_modules_to_save: list[str]) -> Iterator[None]:
    """A context in which an adapter's file gets these weights of the base too, and its config names these modules."""
    from peft import peft_model

    def with_base_weights(choose: Callable[..., Any], *args: Any, **options: Any) -> dict[str, Any]:
        state = options.get("state_dict") or model.state_dict()
        return {**choose(*args, **options), **{name: state[name] for name in sorted(names) if name in state}}

    with around(peft_model, "get_peft_model_state_dict", with_base_weights), ExitStack() as undo:
        for config in adapter_configs(model).values() if as_modules_to_save else ():
            modules = [*(config.modules_to_save or ()), *map(base_model_name, as_modules_to_save)]
            undo.enter_context(replaced(config, "modules_to_save", modules))
        yield


def set_dropout(model: "PeftModel", probability: float) -> None:
    """Give LoRA's layers dropout, unless some are on fused weights, where PEFT allows none."""
    from torch import nn

    if adapts_fused_weights(model):
        return
    model.peft_config["default"].lora_dropout = probability
    for layer in merging_layers(model):
        layer.lora_dropout["default"] = nn.Dropout(probability)


def has_bare_adapter(model: "nn.Module") -> bool:
    """Whether transformers' add_adapter() or load_adapter() has put an adapter in, with no PeftModel around it."""
    return has_adapters(model) and not hasattr(model, "get_base_model")


def load_bare_adapter(model: "nn.Module", folder: Path) -> None:
    """Load a saved adapter's values into the active adapter of such a model, in place."""
    from peft import load_peft_weights, set_peft_model_state_dict

    saved = load_peft_weights(str(folder), device="cpu")
    state = {key_in_memory(model, key).removeprefix(_PEFT_PREFIX): tensor for key, tensor in saved.items()}
    result = set_peft_model_state_dict(model, state, adapter_name=model.active_adapters()[0])
    if result.unexpected_keys:
        raise FreezeError(
            f"The model has no place for {some(result.unexpected_keys)} of {folder}. Add the same adapter."
        )


def key_in_memory(base: "nn.Module", key: str) -> str:
    """Return an adapter's key with the base's present names. After add_adapter(), transformers 4 saves older ones."""
    from .tree import renamed_as_on_load

    if not (is_transformers_4() and key.startswith(_PEFT_PREFIX)):
        return key
    return _PEFT_PREFIX + renamed_as_on_load(base, key.removeprefix(_PEFT_PREFIX))


def is_ignored_on_load(key: str) -> bool:
    """Whether PEFT would silently ignore this key when it loads an adapter's file."""
    if "." not in key:
        return False  # a soft prompt
    lacks_prefix = not key.startswith("base_model.")
    has_prefix_twice = key.startswith(_PEFT_PREFIX + _PEFT_PREFIX)
    return lacks_prefix or has_prefix_twice


def told_to_train(paths: Iterable[str]) -> list[str]:
    """Return the paths of the modules that the user named in modules_to_save, or gave trainable tokens."""
    # PEFT replaces each such module by a wrapper that has one of these children.
    wrapper_children = (".original_module", ".token_adapter")
    return [path.rpartition(".")[0] for path in paths if path.endswith(wrapper_children)]


def is_read_by_save(name: str) -> bool:
    """Whether PEFT needs this weight to save an adapter, even if it is frozen."""
    return any(part in name for part in ("modules_to_save", "original_module", "token_adapter"))


def is_adapter_weight(name: str) -> bool:
    """Whether this is the name, in the model, of a weight of the default adapter."""
    return saved_key(name) != name


def is_spare_copy(key: str) -> bool:
    """Whether PEFT may have saved this key a second time, with resized embeddings, and ignores it on loading."""
    return ".modules_to_save." in key or ".token_adapter." in key


def saved_key(name: str, adapter_name: str = "default") -> str:
    """Return the key that PEFT saves a weight under, which leaves the adapter's own name out."""
    return re.sub(rf"(\.modules_to_save)?\.{re.escape(adapter_name)}(?=\.|$)", "", name)


def names_by_saved_key(names: Iterable[str]) -> dict[str, str]:
    """Map each key under which PEFT may save an adapter's weight to that weight's name in the model."""
    names_by_key = {}
    for name in names:
        key = saved_key(name)
        if key != name:
            names_by_key[key] = name
            names_by_key[_PEFT_PREFIX + key] = name
    return names_by_key


def base_model_name(name: str) -> str:
    """Return the name that a base weight had before PEFT wrapped the model."""
    return name.removeprefix(_PEFT_PREFIX).replace(".base_layer", "")  # fused experts have a wrapper for each weight


def name_after_merge(name: str) -> str:
    """Return the name of the base's weight that this one is, or that it replaces when the adapter is merged."""
    return _COPYING_WRAPPER_PART.sub("", base_model_name(name))


def other_lora_half(key: str) -> str | None:
    """Return the key of the lora_B matrix for a lora_A key, and the reverse. None for any other key."""
    match = _LORA_MATRIX_KEY.fullmatch(key)
    if match is None:
        return None
    other_half = "B" if match["half"] == "A" else "A"
    return f"{match['stem']}{other_half}.weight"


def may_start_at_zero(key: str) -> bool:
    """Whether the key names an adapter's weight that may be initialised to zeros, so that it changes nothing."""
    if ".lora_A." in key:
        return False  # starts random; lora_B is the half that starts at zero
    return "lora_" in key or "adapter" in key or key.startswith("base_model.")


def adapter_switches(layers: Iterable["nn.Module"]) -> tuple[bool, list[str] | None] | None:
    """Return whether adapters are disabled and which are active, read from the first adapter layer; None if none.

    These change in mid-run: DPO runs a model a second time with its adapters off or swapped.
    """
    for layer in layers:
        for module in layer.modules():
            if hasattr(type(module), "disable_adapters"):
                return module.disable_adapters, getattr(module, "active_adapters", None)
    return None


def merging_layers(model: "nn.Module") -> list["nn.Module"]:
    """Return the adapter layers, whose merge() adds an adapter into a base weight."""
    return [module for module in model.modules() if _can_merge(type(module))]


def _can_merge(module_class: type) -> bool:
    return hasattr(module_class, "merge") and hasattr(module_class, "get_base_layer")


def parametrized_by_adapters(model: "nn.Module") -> list["nn.Module"]:
    """Return the base modules to whose weight LoRA is added on each call, in that weight's dtype: fused experts."""
    return [layer.get_base_layer() for layer in merging_layers(model) if hasattr(layer, "parameter_name")]


def read_by_adapters(model: "nn.Module") -> list["nn.Module"]:
    """Return the base modules whose weight an adapter may read without calling them, as DoRA does."""
    # Plain LoRA, which only calls its base module, has an empty lora_variant. Other kinds of adapter have none.
    return [layer.get_base_layer() for layer in merging_layers(model) if getattr(layer, "lora_variant", True)]


@contextmanager
def without_input_casts(model: "nn.Module") -> Iterator[None]:
    """Stop adapters from casting their input to their own dtype, as on quantized layers under autocast."""
    with ExitStack() as undo:
        for layer in merging_layers(model):
            undo.enter_context(replaced(layer, "cast_input_dtype_enabled", False))
        yield


def with_adapters(model: "nn.Module", configs: dict[str, "PeftConfig"], wrapped: bool) -> "nn.Module":
    """Add adapters to a model on the meta device: in a PeftModel if `wrapped`, or else as transformers adds them."""
    if not configs:
        return model  # PEFT need not be installed
    from peft import get_peft_model

    for index, (name, config) in enumerate(configs.items()):
        config.init_lora_weights = True  # the other ways read the base weights
        if not wrapped:
            model.add_adapter(adapter_name=name, adapter_config=config)
        elif index == 0:
            model = get_peft_model(model, config, name)
        else:
            model.add_adapter(adapter_name=name, peft_config=config)
    return model


def with_lora(model: "nn.Module", rank: int, targets: Sequence[str] | str, saved: Sequence[str] = ()) -> "PeftModel":
    """Wrap a model in LoRA adapters of this rank. With no `targets`, PEFT picks. A text is a regular expression.

    The `saved` modules get a copy that trains.
    """
    require_extra("peft", "Planning a LoRA run")
    from peft import LoraConfig, get_peft_model

    target_modules: list[str] | str | None = targets if isinstance(targets, str) else list(targets) or None
    if target_modules == ["all-linear"]:
        target_modules = "all-linear"  # PEFT knows this keyword only as a bare string
    try:
        config = LoraConfig(r=rank, target_modules=target_modules, modules_to_save=list(saved) or None)
        return get_peft_model(model, config)
    except (ValueError, re.error) as error:
        raise FreezeError(f"Cannot place the LoRA adapters ({cause(error)}). See --lora_target_modules.") from error
