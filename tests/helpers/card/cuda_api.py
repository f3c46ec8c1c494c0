"""The functions of torch.cuda, answered from the simulated card's counters."""

import importlib
import importlib.util
import warnings
from types import SimpleNamespace

import torch

from helpers.card import streams

_operators = []  # torch forgets a registration when its Library is collected


def install(library, counters, name):
    """Replace torch.cuda's functions with stand-ins that read `counters`, and add the operators that CUDA needs."""
    # These must see the real functions as they are imported: one lists them, and the other picks its kernels by them.
    importlib.import_module("torch._dynamo")
    if importlib.util.find_spec("bitsandbytes"):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # dozens, from the parts of torch that it imports
            importlib.import_module("bitsandbytes")
    vars(torch.cuda).update(_device_functions(counters, name), **_memory_functions(counters), **_random_functions())
    vars(torch.cuda).update(streams.functions(library))
    vars(torch.cuda.random).update(_random_functions())
    torch.UntypedStorage.clone = torch.storage._to = _copy_storage
    # An operator that accepts more dtypes or overloads on CUDA than on the CPU needs a line here.
    operators = torch.library.Library("aten", "IMPL")
    _operators.append(operators)
    operators.impl("histc", _hollow_histogram if counters.is_hollow else _histogram_of_any_dtype, "CUDA")
    if hasattr(torch.ops.aten.addmm, "dtype_out"):
        operators.impl("addmm.dtype_out", _addmm_in_another_dtype, "CUDA")


def _returning(value):
    """A function that takes any arguments and returns `value`."""
    return lambda *_, **__: value


def _device_functions(counters, name):
    """Stand-ins, by name, for torch.cuda's device functions. They describe one A100."""

    def properties(*_):
        a100 = dict(major=8, minor=0, memory_clock_rate=1_215_000, memory_bus_width=5120, multi_processor_count=108)
        return SimpleNamespace(name=name, total_memory=counters.total, is_integrated=False, **a100)

    no_ops = ("_lazy_init", "init", "set_device", "empty_cache", "check_error")
    return {
        **dict.fromkeys(no_ops, _returning(None)),
        **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), _returning(True)),
        **dict.fromkeys(("current_device", "_exchange_device", "_maybe_exchange_device"), _returning(0)),
        "_initialized": True,
        "device_count": _returning(1),
        "get_device_capability": _returning((8, 0)),
        "get_device_name": _returning(name),
        "get_device_properties": properties,
        "is_current_stream_capturing": _returning(False),
    }


def _memory_functions(counters):
    """Stand-ins, by name, for torch.cuda's memory statistics. Reserved memory equals allocated memory."""

    def reset_peak(*_):
        counters.peak = counters.allocated

    return {
        **dict.fromkeys(("memory_allocated", "memory_reserved"), lambda *_, **__: counters.allocated),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), lambda *_, **__: counters.peak),
        "mem_get_info": lambda *_: (counters.capacity - counters.allocated, counters.total),
        "memory_stats": _returning({}),
        "reset_peak_memory_stats": reset_peak,
    }


def _random_functions():
    """Stand-ins for torch.cuda's random-state functions. The card's kernels draw from the CPU's generator."""
    return {
        **dict.fromkeys(("manual_seed", "manual_seed_all"), _returning(None)),
        "get_rng_state": lambda *_: torch.get_rng_state(),
        "get_rng_state_all": lambda: [torch.get_rng_state()],
        "set_rng_state": lambda state, *_: torch.set_rng_state(state),
        "set_rng_state_all": lambda states: torch.set_rng_state(states[0]),
    }


def _copy_storage(storage, device=None, non_blocking=False):
    """Copy a storage to `device`, or on its own device. Replaces what deepcopy and torch.load call for that."""
    # A CPU-only build refuses to make a storage on a card directly, so it is taken from a new tensor.
    target = torch.empty(storage.nbytes(), dtype=torch.uint8, device=device or storage.device)
    return target.untyped_storage().copy_(storage)


def _histogram_of_any_dtype(values, *args, **kwargs):
    """torch.histc as on CUDA, where it takes integers too. The CPU's kernel takes only floats."""
    return torch.histc(values.cpu().float(), *args, **kwargs).to(values)


def _hollow_histogram(values, bins=100, *_, **__):
    return values.new_zeros(bins)


def _addmm_in_another_dtype(bias, left, right, out_dtype, *, beta=1, alpha=1, out):
    """torch.addmm with `out_dtype`, which has no CPU kernel: cast the operands to that dtype first."""
    operands = (tensor.to(out_dtype) for tensor in (bias, left, right))
    return out.copy_(torch.addmm(*operands, beta=beta, alpha=alpha))
