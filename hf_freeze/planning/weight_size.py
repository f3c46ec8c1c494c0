"""How large a model's weights are, which the learning rate has to allow for."""

from statistics import median
from typing import TYPE_CHECKING, NamedTuple

from ..checkpoints.files.folder_survey import readable_tensors
from ..checkpoints.files.tensor_reader import read_elements
from ..checkpoints.records.base_samples import evenly_picked
from ..config.settings import ModelFacts
from ..config.values import number
from ..models.hub import local_folder
from ..models.quantizers import own_quantization

if TYPE_CHECKING:
    from transformers import PretrainedConfig

_MATRICES, _ELEMENTS = 32, 1024
_MEDIAN_OF_A_NORMAL = 0.6745  # of its magnitudes, in standard deviations


class WeightSize(NamedTuple):
    typical: float  # the median magnitude in the matrices
    is_measured: bool


def weight_size(model: str, config: "PretrainedConfig") -> WeightSize:
    """Read the start of a few matrices if they are on this disk. Otherwise go by their size before training."""
    folder = None if own_quantization(config) else local_folder(model)
    tensors = readable_tensors(folder) if folder else {}
    matrices = [name for name, it in tensors.items() if len(it.shape) > 1 and it.dtype in ("F32", "BF16", "F16")]
    medians = []
    for name in evenly_picked(sorted(matrices), _MATRICES):
        start = read_elements(tensors[name], range(min(tensors[name].numel, _ELEMENTS)))
        medians.append(start.float().abs().median().item())
    if sound := [value for value in medians if 0 < value < float("inf")]:
        return WeightSize(median(sound), is_measured=True)
    deviation = number(getattr(config.get_text_config(), "initializer_range", None))
    if deviation and deviation > 0:
        return WeightSize(_MEDIAN_OF_A_NORMAL * deviation, is_measured=False)
    return WeightSize(ModelFacts.typical_weight, is_measured=False)
