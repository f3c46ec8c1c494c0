"""A simulated CUDA card for a CPU-only build of torch, so that Trainer and hf_freeze take their GPU paths.

It has a memory of its own, with a capacity, and counts the bytes that enter and leave it. An operator that is given a
host tensor beside a card's tensor fails, as on a GPU, and memory that was never written holds NaN. It reports races:
memory that two streams use, or that is freed or reused, with no wait between them.

It runs the CPU's kernels, one after another. So it shows no time, no fragmentation, and nothing of Triton or NCCL.
`hollow.py` installs the same card in a mode that keeps time, and computes nothing large.
"""

import ctypes
import gc
import os
import shutil
import sys
import zlib
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from helpers.card import cuda_api

DEFAULT_CAPACITY = 2**34
CAPACITY_VARIABLE = "SIMULATED_CARD_BYTES"
_FOLDER = Path(__file__).parent
_counters = None


class State(ctypes.Structure):
    """The struct of the same name in state.h."""

    _COUNTS = "is_hollow allocated peak capacity bytes_in bytes_out kernels races".split()
    _TIMES = "kernel_seconds own_seconds".split()
    _RATES = "half_flops float_flops attention_flops memory_rate pinned_rate pageable_rate shortest_kernel".split()
    _fields_ = [
        *((name, ctypes.c_int64) for name in _COUNTS),
        *((name, ctypes.c_double) for name in (*_TIMES, *_RATES)),
        ("first_race", ctypes.c_char * 200),
    ]
    context_bytes = 0  # of the card's memory, besides its capacity

    @property
    def total(self):
        return self.capacity + self.context_bytes


@dataclass
class Usage:
    """What a block of code did with the card, in bytes."""

    peak: int = 0
    bytes_in: int = 0
    bytes_out: int = 0


def is_installed():
    """Whether `install` has given this process the simulated card."""
    return _counters is not None


def why_unavailable():
    """The reason why this machine cannot have the card, or None."""
    if torch.version.cuda or torch.version.hip:
        return "the simulated card needs a CPU-only build of torch"
    if not shutil.which(os.environ.get("CXX", "c++")):
        return "the simulated card needs a C++ compiler"
    return None


def install(capacity=DEFAULT_CAPACITY, name="simulated card", is_hollow=False):
    """Give this process the card, for good, and return its State. Call it before transformers is imported."""
    global _counters
    if _counters is None:
        library = ctypes.PyDLL(_compiled_library())
        library.install.restype = ctypes.POINTER(State)
        _counters = library.install(is_hollow).contents
        cuda_api.install(library, _counters, name)
    _counters.capacity = capacity
    # DeepSpeed would look for CUDA's libraries, and transformers would fetch CUDA kernels.
    os.environ.update(DS_ACCELERATOR="cpu", USE_HUB_KERNELS="0", CUDA_VISIBLE_DEVICES="0")
    return _counters


def _compiled_library():
    """Compile the card, or reuse the build of these sources for this torch, and return the shared library's path."""
    sources = [path.read_bytes() for path in sorted(_FOLDER.iterdir()) if path.suffix in (".h", ".cpp")]
    name = f"simulated_card_{zlib.crc32(b''.join([torch.__version__.encode(), *sources]))}"
    folder = Path.home() / ".cache" / "torch_extensions" / name
    # Without asking ninja, which would build it again for each environment.
    if (folder / f"{name}.so").exists() and not (folder / "lock").exists():
        return folder / f"{name}.so"
    from torch.utils.cpp_extension import load

    # ninja lies beside the interpreter, whose environment need not be active.
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)
    folder.mkdir(parents=True, exist_ok=True)
    return load(name, [str(_FOLDER / "operators.cpp")], ["-O2"], build_directory=str(folder), is_python_module=False)


def take_race():
    """Return the words for the first race since the last call, or None if there was none."""
    if _counters is None or not _counters.races:
        return None
    _counters.races = 0
    return _counters.first_race.decode()


def pass_on_to_children():
    """Give each Python process that this one starts a card of its own, unless CUDA_VISIBLE_DEVICES hides it."""
    os.environ["PYTHONPATH"] += os.pathsep + str(_FOLDER / "startup")


@contextmanager
def measured(capacity=DEFAULT_CAPACITY):
    """Run a block with `capacity` bytes free on the card. The Usage that it yields is filled in when it ends."""
    gc.collect()
    allocated, bytes_in, bytes_out = _counters.allocated, _counters.bytes_in, _counters.bytes_out
    usual_capacity = _counters.capacity
    # What earlier tests have left on the card does not count.
    _counters.allocated = _counters.peak = 0
    _counters.capacity = capacity
    usage = Usage()
    try:
        yield usage
    finally:
        usage.peak = _counters.peak
        usage.bytes_in = _counters.bytes_in - bytes_in
        usage.bytes_out = _counters.bytes_out - bytes_out
        _counters.allocated += allocated
        _counters.capacity = usual_capacity
