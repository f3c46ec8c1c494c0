"""Tracing in a child process that sees no GPU and has none of the user's patches.

Liger and other libraries patch kernels into a model's classes. Given a stand-in, such a kernel reads memory that is not
there, and no `except` can save the process afterwards. So the child builds the model afresh, from its config.
"""

import atexit
import os
import pickle
import subprocess
import sys
import threading
from contextlib import suppress
from functools import lru_cache
from typing import Any

from torch import nn

from ...models.model_description import ModelDescription
from ...text import cause
from .allocation_log import TracedStep
from .trace_step import trace_step

_TIMEOUT_SECONDS = 180
_IDLE_SECONDS = 30
# Variables that would make the child take itself for a rank of the run.
_LAUNCHER_PREFIXES = ("RANK", "LOCAL_", "WORLD_SIZE", "MASTER_", "ACCELERATE_", "FSDP_", "TORCHELASTIC_")
_CHILD_VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
}


class TraceProcess:
    """A child process that traces steps. It takes seconds to start, so it is kept for a while between traces."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._timer = threading.Timer(0, self.stop)

    @property
    def is_running(self) -> bool:
        """Whether the child is alive."""
        return self._child is not None and self._child.poll() is None

    def trace(self, model: nn.Module, *arguments: Any) -> TracedStep:
        """Run `trace_step` with these arguments in the child, on a model that it builds like this one."""
        pickled_description = pickle.dumps(ModelDescription.of(model))  # as bytes, it is the key of the child's cache
        request = pickle.dumps((pickled_description, *arguments))
        with self._lock:
            self._stop_after(_TIMEOUT_SECONDS)
            child = self._child if self.is_running else self._start()
            assert child is not None and child.stdin is not None and child.stdout is not None
            try:
                child.stdin.write(request)
                child.stdin.flush()
                answer = pickle.load(child.stdout)
            except BaseException:
                self.stop()
                raise
            self._stop_after(_IDLE_SECONDS)
        if isinstance(answer, str):
            raise RuntimeError(answer)
        return TracedStep(*answer)

    def _start(self) -> "subprocess.Popen[bytes]":
        environment = {name: value for name, value in os.environ.items() if not name.startswith(_LAUNCHER_PREFIXES)}
        import_paths = [str(path) for path in sys.path]
        program = f"import sys; sys.path[:] = {import_paths!r}; import {__name__} as module; module.serve()"
        self._child = subprocess.Popen(
            [sys.executable, "-c", program],
            env=environment | _CHILD_VARIABLES,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        return self._child

    def _stop_after(self, seconds: float) -> None:
        """Restart the timer that ends the child."""
        self._timer.cancel()
        self._timer = threading.Timer(seconds, self.stop)
        self._timer.daemon = True
        self._timer.start()

    def stop(self) -> None:
        """End the child, if there is one."""
        self._timer.cancel()
        child, self._child = self._child, None
        if child is not None:
            with suppress(OSError), child:  # leaving the block closes its pipes and waits for it
                child.kill()


shared = TraceProcess()
atexit.register(shared.stop)


def serve() -> None:
    """Answer requests from stdin, in the child, until the parent ends. An answer is the trace, or an error's text."""
    # Answers get the real stdout to themselves, and whatever the model prints goes to stderr.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        pickled_description, *arguments = pickle.load(sys.stdin.buffer)
        answer: TracedStep | str
        try:
            answer = trace_step(_build_model(pickled_description), *arguments)
        except Exception as error:
            answer = cause(error)
        pickle.dump(answer, answers)
        answers.flush()


@lru_cache(maxsize=4)
def _build_model(pickled_description: bytes) -> nn.Module:
    return pickle.loads(pickled_description).build()
