"""How a base weight was quantized to 4 bits, as a record gives it."""

import re
from typing import Any, NamedTuple

from ...findings import FreezeError


class FourBitForm(NamedTuple):
    """How a weight was quantized. As text it is "nf4 64 bfloat16 nested", for one."""

    quant_type: str
    blocksize: int
    dtype: str  # that it was quantized from, as torch names it
    is_nested: bool  # its scales are quantized in turn

    @classmethod
    def of(cls, weight: Any) -> "FourBitForm":
        state = weight.quant_state
        return cls(state.quant_type, state.blocksize, str(state.dtype).removeprefix("torch."), state.nested)

    @classmethod
    def parse(cls, text: str) -> "FourBitForm":
        match = re.fullmatch(r"(nf4|fp4) (\d{2,4}) (float32|bfloat16|float16)( nested)?", text)
        if match is None:
            raise FreezeError(f"{text[:50]!r} is no form of 4-bit weights that is known here. Upgrade hf_freeze.")
        return cls(match[1], int(match[2]), match[3], bool(match[4]))

    def __str__(self) -> str:
        return f"{self.quant_type} {self.blocksize} {self.dtype}{' nested' if self.is_nested else ''}"
