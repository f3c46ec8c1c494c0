"""The values that a QLoRA run computed with: its base's weights in bitsandbytes' 4 bits, dequantized."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ...checkpoints.files.stored_tensors import StoredTensor
from ...checkpoints.files.tensor_reader import file_dtype, read_tensor, torch_dtype
from ...checkpoints.records.four_bit_form import FourBitForm
from ...findings import FreezeError
from .values import Values

_STATE = ".quant_state.bitsandbytes__"  # follows a weight's key in that of its settings
_QUANTIZED_AT_A_TIME = 2**20  # elements: a multiple of every blocksize
_SCALES_IN_A_BLOCK = 256  # where they are quantized in turn


def _bitsandbytes() -> Any:
    try:
        from bitsandbytes import functional
    except ImportError as error:
        raise FreezeError(
            "The adapter trained on 4-bit weights, and merging it into those needs `pip install bitsandbytes`. "
            "Or give --merge_into original."
        ) from error
    return functional


class Dequantized(Values):
    """A weight that is held as its packed codes and a scale for each block of them."""

    def __init__(self, codes: torch.Tensor, scales: torch.Tensor, shape: tuple[int, ...], form: FourBitForm) -> None:
        super().__init__(shape, file_dtype(getattr(torch, form.dtype)))
        self._codes, self._scales, self._form = codes.flatten().view(torch.uint8), scales, form

    def blocks(self, spans: list[range]) -> Iterator[torch.Tensor]:
        size = self._form.blocksize
        meanings = _bitsandbytes().get_4bit_type(self._form.quant_type, device="cpu")
        pairs = torch.cartesian_prod(meanings, meanings)  # for each byte, since it holds two codes
        for span in spans:
            first, last = span.start // size, -(-span.stop // size)
            codes = self._codes[first * size // 2 : last * size // 2]
            codes = torch.nn.functional.pad(codes, (0, (last - first) * size // 2 - len(codes)))
            values = pairs.index_select(0, codes.int()).view(-1, size).mul_(self._scales[first:last, None]).flatten()
            yield values[span.start - first * size :][: len(span)].to(torch_dtype(self.dtype))


def through_4_bits(weight: Values, form: FourBitForm) -> Dequantized:
    """Quantize a weight as loading it in 4 bits does, a block at a time."""
    functional, size = _bitsandbytes(), form.blocksize
    # Made first: small results that are kept between large passing ones would keep those in memory too.
    codes = torch.empty(-(-weight.numel // 2), dtype=torch.uint8)
    scales = torch.empty(-(-weight.numel // size))
    starts = range(0, weight.numel, _QUANTIZED_AT_A_TIME)
    spans = [range(start, min(weight.numel, start + _QUANTIZED_AT_A_TIME)) for start in starts]
    for start, block in zip(starts, weight.blocks(spans), strict=True):
        loaded = block.to(getattr(torch, form.dtype))
        packed, state = functional.quantize_4bit(loaded, blocksize=size, quant_type=form.quant_type)
        codes[start // 2 :][: len(packed)] = packed.flatten()
        scales[start // size :][: len(state.absmax)] = state.absmax
    if form.is_nested:
        offset = scales.mean()
        nested = functional.quantize_blockwise(scales - offset, blocksize=_SCALES_IN_A_BLOCK)
        scales = functional.dequantize_blockwise(*nested) + offset
    return Dequantized(codes, scales, weight.shape, form)


class PackedWeight:
    """A weight that a file holds in 4 bits: its codes under its own key, and the rest under keys that extend that."""

    def __init__(self, key: str, state_key: str, stored: Mapping[str, StoredTensor]) -> None:
        self._codes = stored[key]
        names = ("absmax", "quant_map", "nested_absmax", "nested_quant_map", state_key.removeprefix(f"{key}."))
        self.parts = {name: stored[f"{key}.{name}"] for name in names if f"{key}.{name}" in stored}
        settings = json.loads(read_tensor(stored[state_key]).numpy().tobytes())
        self.shape = tuple(settings["shape"])
        self.form = FourBitForm.parse("{quant_type} {blocksize} {dtype}".format(**settings))

    def values(self) -> Dequantized:
        functional = _bitsandbytes()
        state = functional.QuantState.from_dict({name: read_tensor(part) for name, part in self.parts.items()}, "cpu")
        scales = state.absmax
        if state.nested:
            scales = functional.dequantize_blockwise(scales, state.state2) + state.offset
        return Dequantized(read_tensor(self._codes), scales, self.shape, self.form)


def packed_weights(stored: Mapping[str, StoredTensor]) -> dict[str, PackedWeight]:
    """Return by key the 4-bit weights among a model's tensors."""
    keys = {state_key.partition(_STATE)[0]: state_key for state_key in stored if _STATE in state_key}
    return {key: PackedWeight(key, state_key, stored) for key, state_key in keys.items()}
