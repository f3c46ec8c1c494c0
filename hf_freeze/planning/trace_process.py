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

from ..models.recipe import ModelRecipe
from ..text import cause
from .allocations import Event
from .tracing import trace_step

_MOST_SECONDS, _IDLE_SECONDS = 180, 30
_OF_THE_RUN = ("RANK", "LOCAL_", "WORLD_SIZE", "MASTER_", "ACCELERATE_", "FSDP_", "TORCHELASTIC_")
_ALONE = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}


class TraceProcess:
    """The child takes seconds to start, so it is kept for a while in case of another question."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._timer = threading.Timer(0, self.stop)

    @property
    def is_running(self) -> bool:
        return self._child is not None and self._child.poll() is None

    def trace(self, model: nn.Module, *arguments: Any) -> list[Event]:
        """As `trace_step`."""
        request = pickle.dumps((pickle.dumps(ModelRecipe.of(model)), *arguments))
        with self._lock:
            self._stop_after(_MOST_SECONDS)
            child: Any = self._child if self.is_running else self._start()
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
        return list(answer)

    def _start(self) -> "subprocess.Popen[bytes]":
        environment = {name: value for name, value in os.environ.items() if not name.startswith(_OF_THE_RUN)}
        start = f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; import {__name__} as module; module.serve()"
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self._child = subprocess.Popen([sys.executable, "-c", start], env=environment | _ALONE, **pipes)
        return self._child

    def _stop_after(self, seconds: float) -> None:
        self._timer.cancel()
        self._timer = threading.Timer(seconds, self.stop)
        self._timer.daemon = True
        self._timer.start()

    def stop(self) -> None:
        self._timer.cancel()
        child, self._child = self._child, None
        if child is not None:
            with suppress(OSError), child:
                child.kill()


shared = TraceProcess()
atexit.register(shared.stop)


def serve() -> None:
    """The child's side. It ends when its parent does."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    build = lru_cache(maxsize=4)(lambda recipe: pickle.loads(recipe).build())
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        recipe, *arguments = pickle.load(sys.stdin.buffer)
        try:
            answer: list[Event] | str = trace_step(build(recipe), *arguments)
        except Exception as error:
            answer = cause(error)
        pickle.dump(answer, answers)
        answers.flush()
