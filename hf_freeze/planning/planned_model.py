"""A model that is planned without being loaded, in each way that it could be."""

import copy
import math
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

import torch
from torch import nn

from ..checkpoints.files.folder_survey import readable_tensors
from ..checkpoints.files.stored_tensors import StoredTensor
from ..checkpoints.files.tensor_reader import read_elements
from ..config.model_loading import Loading
from ..config.options import FreezeOptions
from ..config.parsing import dtype_name
from ..config.settings import RunSettings
from ..config.values import lookup, truth
from ..findings import FreezeError
from ..freezing.head import is_head_tied, untie_head
from ..models.adapters import base_model_name, belongs_to_adapter, has_adapters, set_dropout, with_lora
from ..models.meta import build_on_meta, load_config, on_meta, use_eager_attention
from ..models.quantizers import is_unpacked_for_training
from ..models.tree import path_of, token_embedding
from ..storage.choose_storage import SAMPLED_ELEMENTS, LoadedWeights
from ..storage.narrowing import is_lossless
from ..versions import is_transformers_4
from .hardware import Machine
from .memory.activation_peak import Trace
from .memory.framework_bytes import loads_onto_gpu
from .memory.loading_bytes import LoadingPeak, loading_peak
from .memory.memory_estimate import Estimator
from .memory.quantized_bytes import packed_weights, quantization_config
from .memory.run_memory import Estimate
from .memory.sharded_states import USUAL_GPUS_PER_MACHINE
from .memory.streamed_bytes import Streaming, plan_streaming
from .weight_size import WeightSize, weight_size

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
KEPT_CHECKPOINTS = 2  # the new one is written before the old one goes


class ModelSource:
    """A model known by its config alone. It gives an estimator for each way of loading it."""

    def __init__(
        self, name: str, trust_remote_code: bool, options: FreezeOptions, seq_len: int, machine: Machine, trace: Trace
    ) -> None:
        self.config = load_config(name, trust_remote_code)
        self.machine = machine
        self._name = name
        self._trust_remote_code = trust_remote_code
        self._options = options
        self._seq_len = seq_len
        self._trace = trace
        self._stored: dict[str, StoredTensor] = {}  # empty unless the weights are on this disk
        if Path(name).is_dir():
            self._stored = readable_tensors(Path(name))
        # A multimodal model may have it in its text config alone.
        self._config_dtype = _DTYPES.get(dtype_name(self.config.dtype or self.config.get_text_config().dtype))
        self._file_dtype = self._config_dtype or torch.bfloat16
        self._unquantized_estimator = cache(self._build)
        self._estimator = cache(self._build_and_quantize)
        self._loading_peaks = cache(lambda loading: loading_peak(self._estimator(loading)))

    @property
    def is_unpacked(self) -> bool:
        """Whether the checkpoint is quantized in its files alone."""
        return is_unpacked_for_training(quantization_config(self.config))

    @cached_property
    def weight_size(self) -> WeightSize:
        return weight_size(self._name, self.config)

    @cached_property
    def token_modules(self) -> tuple[str, ...]:
        """The names of the embedding and of the head, as far as the model has them."""
        model = self.estimator(Loading()).model
        modules = (token_embedding(model), model.get_output_embeddings())
        return tuple(path_of(module, model).rpartition(".")[2] for module in modules if module is not None)

    def dtype(self, loading: Loading) -> torch.dtype:
        """Return the dtype that from_pretrained would load the model in."""
        name = dtype_name(loading.dtype)
        if name in _DTYPES:
            return _DTYPES[name]
        if loading.dtype is not None and name != "auto":
            raise FreezeError(f"dtype cannot be {loading.dtype!r}. Give float32, bfloat16, float16 or auto.")
        if name == "auto" or not is_transformers_4():
            return self._config_dtype or torch.float32
        return torch.float16 if quantization_config(self.config, loading) else torch.float32

    def estimator(self, loading: Loading) -> Estimator:
        """Return the estimator for the model when it is loaded this way."""
        return self._estimator(replace(loading, dtype=dtype_name(self.dtype(loading))))

    def _build_and_quantize(self, loading: Loading) -> Estimator:
        estimator = self._unquantized_estimator(replace(loading, bits=None, double_quant=False))
        quantization = quantization_config(self.config, loading)
        estimator = estimator.quantized(None if is_unpacked_for_training(quantization) else quantization)
        estimator.loading = loading
        return estimator

    def loading_peak(self, estimator: Estimator) -> LoadingPeak:
        """Return what loading the estimator's model takes of the host's memory."""
        return self._loading_peaks(estimator.loading)

    def _build(self, loading: Loading) -> Estimator:
        """Build the model on the meta device, and return an estimator for it."""
        config = copy.deepcopy(self.config)
        if loading.attention == "eager":
            use_eager_attention(config)
        model = build_on_meta(config, self._trust_remote_code, self.dtype(loading))
        # transformers 5's Trainer switches the key-value cache off; 4's leaves it as the config has it.
        if not is_transformers_4():
            model.config.get_text_config().use_cache = False
        if loading.upcasts == "embeddings":
            _upcast_embeddings_and_norms(model)
        if loading.lora_rank is not None:
            with on_meta():
                model = with_lora(model, loading.lora_rank, loading.lora_targets, loading.saved_modules)
        if loading.lora_dropout:
            set_dropout(model, loading.lora_dropout)
        if loading.upcasts == "what trains":
            _upcast_what_trains(model)
        if self._options.untie_head and is_head_tied(model):
            untie_head(model, model.dtype)
        loaded = LoadedWeights(model, self._casts_exactly)
        estimator = Estimator(model, loaded, self._options, self._seq_len, self._trace)
        estimator.limit = self.machine.gpu
        estimator.stored = self._stored_in_another_form(estimator, self.dtype(loading))
        return estimator

    def _stored_in_another_form(self, estimator: Estimator, dtype: torch.dtype) -> dict[str, float]:
        """The bytes per element, in its file, of each weight that loading casts or unpacks."""
        stored: dict[str, float] = {}
        if dtype != self._file_dtype:
            in_files = (name for name in estimator.loaded.dtypes if not belongs_to_adapter(estimator.model, name))
            stored = dict.fromkeys(in_files, self._file_dtype.itemsize)
        quantization = quantization_config(self.config)
        if is_unpacked_for_training(quantization):
            stored |= packed_weights(estimator.model, quantization, estimator.experts)
        return stored

    def _casts_exactly(self, name: str, dtype: torch.dtype) -> bool:
        """Whether a weight can be cast to `dtype` without rounding.

        If its file is on this disk, its start is tested. Otherwise `dtype` must be the one that the config names.
        """
        stored = self._stored.get(base_model_name(name))
        if stored is None:
            return dtype == self._file_dtype
        return is_lossless(read_elements(stored, range(min(stored.numel, SAMPLED_ELEMENTS))), dtype)

    def estimate(self, estimator: Estimator, settings: RunSettings, n: int) -> tuple[Estimate, Streaming | None]:
        """Return an estimate that includes the host memory of loading and of streaming, and how the run streams."""
        estimate = estimator.estimate(settings, n)
        ranks = settings.world_size or 1
        if not estimate.streamed_bytes:
            while_loading = self._copies_loaded_on_host(estimator, settings) * self.loading_peak(estimator).plain
            return replace(estimate, host_bytes=max(estimate.host_bytes, while_loading)), None
        loading = self.loading_peak(estimator)
        is_quantized_on_loading = bool(estimator.packed) and quantization_config(self.config) is None
        is_cast_after_loading = estimator.loading.upcasts == "everything"
        is_cast_for_good = is_transformers_4() and bool(estimator.stored)  # lazy_weights() does nothing there
        can_stay_in_files = not (is_quantized_on_loading or is_cast_after_loading or is_cast_for_good)
        streaming = plan_streaming(estimator, settings, estimate, self.machine.host, can_stay_in_files)
        on_host = max(streaming.host_bytes, loading.plain if is_cast_after_loading else loading.lazy) * ranks
        return replace(estimate, host_bytes=estimate.host_bytes + on_host), streaming

    def _copies_loaded_on_host(self, estimator: Estimator, settings: RunSettings) -> int:
        """Count the ranks that are known to load the whole model on the host. A user's script may do anything."""
        loading = estimator.loading
        if loading.onto_gpu == "never" or loads_onto_gpu(loading, settings) or settings.zero_stage == 3:
            return 0
        ranks = settings.world_size or 1
        if truth(lookup(settings.fsdp, "cpu_ram_efficient_loading")):
            return math.ceil(ranks / (settings.ranks_per_machine or USUAL_GPUS_PER_MACHINE))
        return ranks

    def disk_bytes(self, estimator: Estimator, estimate: Estimate) -> int:
        """Return the disk space for the download, the checkpoints that exist at once, and the final save."""
        if has_adapters(estimator.model):
            saves = 4 * estimate.trainable_parameters
        else:
            loaded = estimator.loaded
            saves = sum(elements * loaded.dtypes[name].itemsize for name, elements in loaded.sizes.items())
            if estimator.options.slim_checkpoints:
                saves *= 2  # slim checkpoints share one more copy of the frozen weights
        return int(self._download_bytes(estimator) + KEPT_CHECKPOINTS * estimate.checkpoint_bytes + saves)

    def _download_bytes(self, estimator: Estimator) -> float:
        """Return the size of the model's files, or 0 if it was given as a folder that holds them."""
        if self._stored:
            return 0
        packed_in_files = estimator.packed if quantization_config(self.config) else {}
        item_sizes = {**estimator.stored, **packed_in_files}
        sizes = estimator.loaded.sizes
        return sum(elements * item_sizes.get(name, self._file_dtype.itemsize) for name, elements in sizes.items())


def _upcast_what_trains(model: nn.Module) -> None:
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()


def _upcast_embeddings_and_norms(model: nn.Module) -> None:
    """Cast to fp32 what axolotl leaves so when every weight trains."""
    norms = [module for path, module in model.named_modules() if "norm" in path]
    for module in (model.get_input_embeddings(), model.get_output_embeddings(), *norms):
        if module is not None:
            module.float()
