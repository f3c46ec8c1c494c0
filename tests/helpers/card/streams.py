"""torch.cuda's streams, events and pinning, on the simulated card. streams.h keeps their order."""

import ctypes
import itertools
import time
from contextlib import contextmanager
from types import SimpleNamespace

import torch

STREAMS = 32
_library = None


class Mark(ctypes.Structure):
    """The struct of the same name in streams.h."""

    _fields_ = [("time", ctypes.c_double), ("done", ctypes.c_int64 * STREAMS)]


class Event:
    def __init__(self, *_, **__):
        self.mark = Mark()

    def record(self, stream=None):
        _library.record((stream or current_stream()).index, ctypes.byref(self.mark))

    def wait(self, stream=None):
        _library.make_stream_wait((stream or current_stream()).index, ctypes.byref(self.mark))

    def synchronize(self):
        if (left := self.mark.time - time.monotonic()) > 0:
            time.sleep(left)  # here, since the library keeps Python's lock
        _library.make_host_wait(ctypes.byref(self.mark))

    def query(self):
        if time.monotonic() < self.mark.time:
            return False
        self.synchronize()
        return True

    def elapsed_time(self, later):
        return 1e3 * (later.mark.time - self.mark.time)


class Stream:
    device = torch.device("cuda", 0)
    _indices = itertools.cycle(range(1, STREAMS))  # torch's come from a pool too

    def __init__(self, *_, index=None, **__):
        self.index = next(self._indices) if index is None else index

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        self.record_event().synchronize()

    def query(self):
        return self.record_event().query()


def current_stream(*_):
    return Stream(index=_library.current_stream())


@contextmanager
def _on_stream(stream):
    before = _library.current_stream()
    _library.set_stream(stream.index if stream else before)
    try:
        yield
    finally:
        _library.set_stream(before)


def _synchronize(*_):
    for index in range(STREAMS):
        Stream(index=index).synchronize()


def pin(address, n_bytes, _flags):
    _library.pin(ctypes.c_void_p(address), ctypes.c_size_t(n_bytes))
    return 0


def unpin(address):
    """Returns how many bytes were pinned there."""
    return _library.unpin(ctypes.c_void_p(address))


def functions(library):
    """Stand-ins, by name, for torch.cuda's."""
    global _library
    _library = library
    library.unpin.restype = ctypes.c_size_t
    runtime = SimpleNamespace(cudaHostRegister=pin, cudaHostUnregister=lambda address: unpin(address) * 0)
    return {
        "Event": Event,
        "Stream": Stream,
        "cudart": lambda: runtime,
        "current_stream": current_stream,
        "default_stream": lambda *_: Stream(index=0),
        "stream": _on_stream,
        "synchronize": _synchronize,
    }
