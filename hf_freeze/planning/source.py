"""A model that is planned without being loaded, in each way that it could be."""

import copy
import math
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
from safetensors import safe_open

from ..checkpoints.layout import safetensors_in
from ..config.commands import Loading
from ..config.options import FreezeOptions
from ..config.parsing import dtype_name
from ..config.settings import RunSettings
from ..findings import FreezeError
from ..freezing.head import is_head_tied, untie_head
from ..models.adapters import base_model_name, has_adapters, with_lora
from ..models.meta import build_on_meta, load_config, on_meta, use_eager_attention
from ..storage.host_memory import PINNABLE_SHARE
from ..storage.narrowing import is_lossless
from ..storage.storage_plan import SAMPLED_ELEMENTS, LoadedWeights
from ..storage.transfers import STAGING_BUFFERS, STAGING_BYTES
from ..versions import is_transformers_4
from . import quantization
from .activations import Trace
from .estimate import Estimate, Estimator
from .hardware import Machine

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
KEPT_CHECKPOINTS = 2  # the new one is written before the old one goes


class ModelSource:
    def __init__(
        self, name: str, trust_remote_code: bool, options: FreezeOptions, seq_len: int, machine: Machine, trace: Trace
    ) -> None:
        self.config, self.machine = load_config(name, trust_remote_code), machine
        self._trusts, self._options, self._seq_len, self._trace = trust_remote_code, options, seq_len, trace
        self._files = {tensor.name: tensor.path for tensor in safetensors_in(Path(name))} if Path(name).is_dir() else {}
        self._stored_as = _DTYPES.get(dtype_name(self.config.dtype))
        self._built, self._loaded = cache(self._build), cache(self._load)

    def dtype(self, loading: Loading) -> torch.dtype:
        name = dtype_name(loading.dtype)
        if loading.dtype is not None and name != "auto" and name not in _DTYPES:
            raise FreezeError(f"dtype cannot be {loading.dtype!r}. Give float32, bfloat16, float16 or auto.")
        if name in _DTYPES:
            return _DTYPES[name]
        if name == "auto" or not is_transformers_4():
            return self._stored_as or torch.float32
        return torch.float16 if quantization.described(self.config, loading) else torch.float32

    def estimator(self, loading: Loading) -> Estimator:
        return self._loaded(replace(loading, dtype=dtype_name(self.dtype(loading))))

    def _load(self, loading: Loading) -> Estimator:
        estimator = self._built(replace(loading, bits=None, double_quant=False))
        return estimator.quantized(quantization.described(self.config, loading))

    def _build(self, loading: Loading) -> Estimator:
        config = copy.deepcopy(self.config)
        if loading.attention == "eager":
            use_eager_attention(config)
        model = build_on_meta(config, self._trusts, self.dtype(loading))
        # transformers 5's Trainer switches the key-value cache off; 4's leaves it as the config has it.
        if not is_transformers_4():
            model.config.get_text_config().use_cache = False
        if loading.lora_rank is not None:
            with on_meta():
                model = with_lora(model, loading.lora_rank, loading.lora_targets)
        if self._options.untie_head and is_head_tied(model):
            untie_head(model)
        estimator = Estimator(model, LoadedWeights(model, self._is_exact), self._options, self._seq_len, self._trace)
        estimator.limit, estimator.attention = self.machine.gpu, loading.attention
        return estimator

    def _is_exact(self, name: str, dtype: torch.dtype) -> bool:
        """By a matrix's first rows if they are on this disk, and else by the dtype that the config gives them."""
        if (key := base_model_name(name)) not in self._files:
            return dtype == (self._stored_as or torch.bfloat16)
        with safe_open(self._files[key], "pt") as file:
            matrix = file.get_slice(key)
            return is_lossless(matrix[: 1 + SAMPLED_ELEMENTS // math.prod(matrix.get_shape()[1:])], dtype)

    def estimate(self, estimator: Estimator, settings: RunSettings, n: int) -> tuple[Estimate, str]:
        """With the host's share of any streamed weights, and where they are."""
        estimate = estimator.estimate(settings, n)
        if not estimate.streamed_bytes:
            return estimate, ""
        ranks, host = settings.world_size or 1, self.machine.host
        copies, staging = estimate.streamed_bytes * ranks, STAGING_BUFFERS * STAGING_BYTES * ranks
        weights = estimator.selector.weights
        is_cast = next(iter(weights.values())).dtype != (self._stored_as or torch.bfloat16)
        is_fused = any(weights[name].ndim == 3 for name in estimator.experts)
        if host is None or copies <= PINNABLE_SHARE * host:
            needed, place = copies, "pinned on the host"
        elif is_cast or is_fused:
            needed, place = copies + staging, "in the host's memory, as loading casts or fuses them"
        else:
            needed, place = staging, "read from their files for each visit, as the host cannot pin them"
        return replace(estimate, host_bytes=estimate.host_bytes + needed), place

    def disk_bytes(self, estimator: Estimator, estimate: Estimate) -> int:
        """The download, the checkpoints that exist at once, and the final save."""
        sizes, dtypes = estimator.loaded.sizes, estimator.loaded.dtypes
        whole = sum(sizes[name] * dtypes[name].itemsize for name in sizes)
        own = estimator.packed if quantization.described(self.config) else {}
        stored = sum(sizes[name] * own.get(name, (self._stored_as or torch.bfloat16).itemsize) for name in sizes)
        # Slim checkpoints share one more copy of the frozen weights.
        saves = (
            4 * estimate.trainable_parameters
            if has_adapters(estimator.model)
            else whole * (1 + estimator.options.slim_checkpoints)
        )
        return int((0 if self._files else stored) + KEPT_CHECKPOINTS * estimate.checkpoint_bytes + saves)
