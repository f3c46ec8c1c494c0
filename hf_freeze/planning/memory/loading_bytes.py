"""What from_pretrained takes of the host's memory: the weights that it converts, and so cannot leave in their files."""

import re
from dataclasses import dataclass

from ...models.adapters import base_model_name, belongs_to_adapter
from ...models.tree import pretrained_models
from ...versions import is_transformers_4
from .memory_estimate import Estimator


@dataclass(frozen=True)
class LoadingPeak:
    """One rank's bytes on the host, from the start of loading until the model is placed."""

    plain: int
    lazy: int  # inside lazy_weights(), where what goes to the GPU is converted a weight at a time


def loading_peak(estimator: Estimator) -> LoadingPeak:
    """Add up the weights that loading casts, unpacks or joins."""
    loaded, patterns = estimator.loaded, _converted_patterns(estimator)
    converted = []
    for name, dtype in loaded.dtypes.items():
        is_cast = name in estimator.stored
        is_joined = any(re.search(pattern, base_model_name(name)) for pattern in patterns)
        if (is_cast or is_joined) and name not in estimator.packed and not belongs_to_adapter(estimator.model, name):
            converted.append(loaded.sizes[name] * dtype.itemsize)
    largest = max(converted, default=0)
    plain = sum(converted) + largest  # a conversion holds its input beside its result
    return LoadingPeak(plain, lazy=plain if is_transformers_4() else min(plain, 2 * largest))


def _converted_patterns(estimator: Estimator) -> list[str]:
    """Regular expressions for the weights that transformers 5 makes of other tensors, such as stacked experts."""
    if is_transformers_4():
        return []
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter

    model = next(iter(pretrained_models(estimator.model).values()))
    converters = [item for item in get_model_conversion_mapping(model) if isinstance(item, WeightConverter)]
    return [re.escape(pattern) for converter in converters for pattern in converter.target_patterns]
