"""The hollow card: the simulated one in a mode that keeps time, so that a 70B trains on it in about 1 GiB of memory.

Small tensors, and most integer ones, are computed. Large ones are untouched pages that read as zeros, and a model's
files are sparse. So the loss is 0, and a save cannot be verified.

Time is the real clock. A kernel takes as long as its arithmetic or its bytes, and whatever waits for it sleeps. The
link, pinning and the disk have rates too. Python is real, so run it on a quiet machine. It does not show fragmentation,
the cost of a synchronize, small matrices' lower rates or a disk's cache, and attention is always causal flash
attention. It needs Linux and transformers 5.
"""

import json
import mmap
import os
import struct
import threading
import time
from pathlib import Path

import psutil
import torch

from helpers import card
from helpers.card import streams

GIB = 2**30
# Usable GiB; TFLOPS in 16 bits, in fp32 and in attention; GB/s of the memory, and of the link from pinned and from
# pageable memory. The H100's first rate and its link were measured. The rest are 75%, 35% and 80% of the makers'.
CARDS = {"H100": (79.2, 757, 50, 346, 2680, 51, 6.9), "4090": (23.6, 124, 62, 58, 806, 25, 6.9)}
_PINNING_RATE = 2.2e9
_CONTEXT_BYTES = int(0.6 * GIB)
_SYSTEM_BYTES = 2 * GIB
_MARK = "HOLLOW"  # the name of an empty file beside a model's sparse ones
_MAP_NORESERVE = 0x4000


def install(name, vram_gib=None, host_gib=128, disk_rate=5e9, slowdown=1):
    """Give this process a hollow card and its host, and return both. Call it before transformers is imported.

    `slowdown` divides every rate, so that this machine's processor stands for one that many times as fast.
    """
    usable_gib, *rates = CARDS[name]
    state = card.install(int((vram_gib or usable_gib) * GIB) - _CONTEXT_BYTES, name, is_hollow=True)
    state.context_bytes, state.shortest_kernel = _CONTEXT_BYTES, 3e-6 * slowdown
    state.half_flops, state.float_flops, state.attention_flops = (rate * 1e12 / slowdown for rate in rates[:3])
    state.memory_rate, state.pinned_rate, state.pageable_rate = (rate * 1e9 / slowdown for rate in rates[3:])
    _use_flash_attention()
    return state, Host(int(host_gib * GIB), disk_rate / slowdown, _PINNING_RATE / slowdown)


def _use_flash_attention():
    """Send attention to CUDA's kernel, which a CPU-only torch would not choose."""
    usual = torch.nn.functional.scaled_dot_product_attention

    def attention(query, key, value, *args, scale=None, **kwargs):
        if not query.is_cuda:
            return usual(query, key, value, *args, scale=scale, **kwargs)
        if torch.is_autocast_enabled("cuda"):
            query, key, value = (tensor.to(torch.get_autocast_dtype("cuda")) for tensor in (query, key, value))
        return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, 0.0, True, scale=scale)[0]

    torch.nn.functional.scaled_dot_product_attention = attention


class Host:
    """A host of `total` bytes whose pinned pages are never touched, with a disk on which sparse files take time."""

    def __init__(self, total, disk_rate, pinning_rate):
        self.total, self.disk_rate, self.pinning_rate = total, disk_rate, pinning_rate
        self.pinned = self.peak_pinned = self.bytes_read = 0
        self._disk_free_at = 0
        self._lock = threading.RLock()
        self._is_sparse = {}  # by path
        self._real_memory, self._real_read = psutil.virtual_memory, os.preadv
        psutil.virtual_memory, os.preadv, mmap.mmap = self._memory, self._read, _UnreservedMap
        runtime = torch.cuda.cudart()
        runtime.cudaHostRegister, runtime.cudaHostUnregister = self._pin, self._unpin

    def _memory(self):
        own = psutil.Process().memory_info()
        used = _SYSTEM_BYTES + self.pinned + own.rss - own.shared
        return self._real_memory()._replace(total=self.total, available=self.total - used)

    def _pin(self, address, n_bytes, flags):
        with self._lock:
            self.pinned += n_bytes
            self.peak_pinned = max(self.peak_pinned, self.pinned)
        time.sleep(n_bytes / self.pinning_rate)
        return streams.pin(address, n_bytes, flags)

    def _unpin(self, address):
        with self._lock:
            self.pinned -= streams.unpin(address)
        return 0

    def _read(self, descriptor, buffers, offset, *flags):
        path = os.readlink(f"/proc/self/fd/{descriptor}")
        if path not in self._is_sparse:
            self._is_sparse[path] = Path(path).with_name(_MARK).exists()
        if not self._is_sparse[path]:
            return self._real_read(descriptor, buffers, offset, *flags)
        n_bytes = sum(map(len, buffers))
        with self._lock:
            self.bytes_read += n_bytes
            done = self._disk_free_at = max(time.monotonic(), self._disk_free_at) + n_bytes / self.disk_rate
        time.sleep(max(0, done - time.monotonic()))
        return n_bytes


class _UnreservedMap(mmap.mmap):
    """Anonymous memory that the real machine need not have."""

    def __new__(cls, descriptor, length, *args, **kwargs):
        if descriptor != -1:
            return super().__new__(cls, descriptor, length, *args, **kwargs)
        return super().__new__(cls, -1, length, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)


def write_model(config, folder, shard_bytes=5e9):
    """Write a bf16 checkpoint of zeros in its published layout, as sparse files that take no room."""
    import transformers
    from transformers.core_model_loading import revert_weight_conversion

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    config.architectures, config.dtype = [type(model).__name__], "bfloat16"
    config.save_pretrained(folder)
    Path(folder, _MARK).touch()

    shards, end = [{}], 0
    for name, weight in revert_weight_conversion(model, dict(model.named_parameters())).items():
        if end > shard_bytes:
            shards.append({})
            end = 0
        start, end = end, end + 2 * weight.numel()
        shards[-1][name] = dict(dtype="BF16", shape=list(weight.shape), data_offsets=[start, end])
    files = {}
    for number, shard in enumerate(shards, 1):
        path = Path(folder, f"model-{number:05}-of-{len(shards):05}.safetensors")
        _write_sparse_file(path, shard)
        files |= dict.fromkeys(shard, path.name)
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def _write_sparse_file(path, tensors):
    header = json.dumps({"__metadata__": {"format": "pt"}, **tensors}).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(file.tell() + max(entry["data_offsets"][1] for entry in tensors.values()))
