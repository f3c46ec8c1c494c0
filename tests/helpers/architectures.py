"""Every architecture that transformers has for a task: at full size on the meta device, or tiny with real weights."""

import contextlib
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

from hf_freeze.models.meta import on_meta, without_upstream_logs

DEPTH = 4
_MOST_PARAMETERS = 40_000_000
_LAYER_COUNT = r"(^|_)(n|num)_(\w+_)?layers?$|^depth$|(en|de)coder_layers$"
# For each setting, the first pattern that matches its name gives the most that it may be.
_CEILINGS = {
    r"kv_shared_layers": 0,
    _LAYER_COUNT: DEPTH,
    r"first_k_dense|dense_layers|layer_start": 1,
    r"per_tok|top_?k$|^moe_k$|shared_experts": 2,
    r"groups?$": 1,
    r"experts": 4,
    r"heads?$": 4,
    r"head_(dim|size)|kv_channels|rank$|d_state|state_size": 8,
    r"vocab|position": 128,
    r"token|_id$": 3,
    r"(size|dim|d_model|n_embd|width|channels)(_mlp|_\w+_input)?$": 32,
}
# The settings that each attempt leaves as they are, since some configs check them against others.
_CHECKED_BY_SOME = r"layer|depth|index_|head_dim|token|codebook|mamba"
_ATTEMPTS = (r"^$", r"layer|depth", _CHECKED_BY_SOME, rf"{_CHECKED_BY_SOME}|vocab")


def on_meta_device(*tasks):
    """Yield (label, full-size model on the meta device) for each architecture of tasks such as "CAUSAL_LM".

    An architecture that does not build from its default config is skipped.
    """
    mappings = [getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in tasks]
    for kind, name in sorted({pair for mapping in mappings for pair in mapping.items() if isinstance(pair[1], str)}):
        # Try the model type's config, and then (None) the one that the model's class names.
        for config_class in (transformers.CONFIG_MAPPING[kind], None):
            with contextlib.suppress(Exception), without_upstream_logs():
                with on_meta():
                    model_class = getattr(transformers, name)
                    model = model_class((config_class or model_class.config_class)())
                model.tie_weights()
                break
        else:  # neither config builds
            continue
        yield f"{kind} ({name})", model


def tiny_configs(config):
    """Yield small versions of a config, the smallest first. A model may not build from them."""
    for kept in _ATTEMPTS:
        try:
            with without_upstream_logs():
                tiny = type(config).from_dict(_shrunk_settings(config.to_dict(), kept))
        except Exception:
            continue
        yield tiny


def tiny_version(full_size):
    """A small model of the same class, or None. Its weights and buffers are noise: it is for saving, not computing."""
    for config in tiny_configs(full_size.config):
        with contextlib.suppress(Exception), without_upstream_logs():
            with on_meta():
                model = type(full_size)(config)
            if model.num_parameters() <= _MOST_PARAMETERS:
                return _filled_with_noise(model)
    return None


def _filled_with_noise(model):
    """Move a model from the meta device to the CPU, with random values in every weight and buffer."""
    model.to_empty(device="cpu").tie_weights()
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data.copy_(torch.rand(tensor.shape))
    return model


def _shrunk_settings(settings, kept):
    """Return a config's dict with its sizes capped by _CEILINGS, except those whose names match the regex `kept`."""
    counts = (value for name, value in settings.items() if re.search(_LAYER_COUNT, str(name)))
    depths = [count for count in counts if type(count) is int and count > DEPTH]
    shrunk = {}
    for name, value in settings.items():
        is_kept = re.search(kept, str(name)) and not isinstance(value, dict)
        has_an_entry_for_each_layer = isinstance(value, list) and len(value) in depths
        # Shorten a per-layer list to DEPTH entries, unless this attempt keeps the number of layers.
        if has_an_entry_for_each_layer and not re.search(kept, "layer"):
            value = [*value[: DEPTH - 1], value[-1]]
        shrunk[name] = value if is_kept else _shrunk_value(str(name), value, kept)
    return shrunk


def _shrunk_value(name, value, kept):
    """Cap an int at the first of _CEILINGS that matches the setting's name. Dicts and lists are capped item by item."""
    if isinstance(value, dict):
        return _shrunk_settings(value, kept)
    if isinstance(value, list | tuple):
        return [_shrunk_value(name, item, kept) for item in value]
    ceilings = [most for pattern, most in _CEILINGS.items() if re.search(pattern, name)]
    return min(value, ceilings[0]) if type(value) is int and ceilings else value
