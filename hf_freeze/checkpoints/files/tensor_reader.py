"""The one reader of files of weights: where their tensors lie, and then their bytes or their values.

The safetensors library keeps a tensor that it has read in memory with its file. Only the values need torch.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from io import FileIO
from pathlib import Path
from typing import TYPE_CHECKING

from ...findings import FreezeError
from .safetensors_file import read_safetensors
from .stored_tensors import ITEM_SIZES, Damaged, StoredTensor, TensorFile
from .torch_file import read_torch_file

if TYPE_CHECKING:
    import torch

# Small enough to stay in the processor's cache between passes, and large enough that threads seldom wait for the GIL.
CHUNK_BYTES = 2**21
FLOATS = ("F64", "F32", "BF16", "F16")
# torch's name for each dtype of safetensors.
TORCH_NAMES = dict(F64="float64", F32="float32", BF16="bfloat16", F16="float16", C64="complex64", BOOL="bool")
TORCH_NAMES |= dict(I64="int64", I32="int32", I16="int16", I8="int8", U64="uint64", U32="uint32", U16="uint16")
TORCH_NAMES |= dict(U8="uint8", F8_E4M3="float8_e4m3fn", F8_E5M2="float8_e5m2", F8_E8M0="float8_e8m0fnu")


def torch_dtype(dtype: str) -> "torch.dtype":
    """Return torch's dtype for one that is spelled as in safetensors."""
    import torch

    if not hasattr(torch, TORCH_NAMES.get(dtype, "")):
        raise FreezeError(f"Tensors of the dtype {dtype} can only be copied.")
    return getattr(torch, TORCH_NAMES[dtype])


@cache
def file_dtype(dtype: "torch.dtype") -> str:
    """Return safetensors' name for one of torch's dtypes."""
    return {f"torch.{name}": spelling for spelling, name in TORCH_NAMES.items()}[str(dtype)]


def read_weight_file(path: Path) -> TensorFile:
    """Return where the tensors of a safetensors or PyTorch file lie."""
    if path.suffix == ".safetensors":
        return read_safetensors(path)
    return read_torch_file(path)


def read_chunks(tensor: StoredTensor) -> Iterator[memoryview]:
    """Yield a tensor's bytes in chunks. They share one buffer, so each overwrites the one before."""
    buffer = memoryview(bytearray(min(CHUNK_BYTES, tensor.n_bytes)))
    with FileIO(tensor.path) as file:
        file.seek(tensor.offset)
        for done in range(0, tensor.n_bytes, CHUNK_BYTES):
            chunk = buffer[: tensor.n_bytes - done]
            _fill(chunk, file, tensor)
            yield chunk


def read_tensor(tensor: StoredTensor) -> "torch.Tensor":
    """Return a stored tensor, in memory of its own."""
    return read_elements(tensor, range(tensor.numel)).view(tensor.shape)


def read_elements(tensor: StoredTensor, span: range) -> "torch.Tensor":
    """Return a stretch of a stored tensor's elements, flat."""
    (values,) = read_spans(tensor, [span])
    return values


def read_spans(tensor: StoredTensor, spans: Iterable[range]) -> Iterator["torch.Tensor"]:
    """Yield stretches of a stored tensor's elements. The file stays open meanwhile, so the system reads ahead."""
    import torch

    if not tensor.in_order:  # a view in a PyTorch file
        flat = mapped_tensors(tensor.path)[tensor.name].flatten()
        yield from (flat[span.start : span.stop].clone() for span in spans)
        return
    with FileIO(tensor.path) as file:
        for span in spans:
            values = torch.empty(len(span), dtype=torch_dtype(tensor.dtype), device="cpu")
            file.seek(tensor.offset + span.start * ITEM_SIZES[tensor.dtype])
            _fill(memoryview(values.view(torch.uint8).numpy()), file, tensor)
            yield values


def mapped_tensors(path: Path) -> dict[str, "torch.Tensor"]:
    """Return all of a file's tensors by key. They take no memory until they are read, except in torch's old format."""
    import zipfile

    import torch
    from safetensors.torch import load_file

    if path.suffix == ".safetensors":
        return load_file(path)
    return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))


def _fill(buffer: memoryview, file: FileIO, tensor: StoredTensor) -> None:
    filled = 0
    while filled < len(buffer):
        got = file.readinto(buffer[filled:])
        if not got:
            raise Damaged("truncated", f"ends inside {tensor.name}")
        filled += got
