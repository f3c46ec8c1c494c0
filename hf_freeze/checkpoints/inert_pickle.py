"""Reading a pickle as data. Whatever it asks to import or call becomes an inert record of the request."""

import pickle
from typing import IO, Any

from ..text import cause
from .stored import MAX_HEADER_BYTES, Damaged, refuse_past_limit


class Inert(dict[Any, Any]):
    """Any object of a pickle: its class's name, its arguments, its state and its items."""

    origin = ""
    args: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *args: Any, **_: Any) -> "Inert":
        instance = super().__new__(cls)
        instance.args = args
        return instance

    def __init__(self, *_: Any, **__: Any) -> None:
        pass  # dict's would take the arguments for items

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __call__(self, *args: Any) -> "Inert":
        return Inert(*args)

    def append(self, item: Any) -> None:
        self[len(self)] = item

    add = append


class _Bounded:
    """Stops a pickle at the size limit, whatever lengths it declares."""

    def __init__(self, file: IO[bytes], limit: int) -> None:
        self.file, self.limit, self.used = file, limit, 0

    def read(self, n_bytes: int) -> bytes:
        self.used += n_bytes
        refuse_past_limit(self.used, "a pickle", self.limit)
        return self.file.read(n_bytes)

    def readline(self) -> bytes:
        return self.file.readline(MAX_HEADER_BYTES // 1024)


# The pure-Python reader, because the one in C allocates whatever a damaged index asks for.
class _Reader(pickle._Unpickler):
    def __init__(self, file: IO[bytes], limit: int) -> None:
        super().__init__(_Bounded(file, limit))
        self.storages: list[Any] = []
        self.imports: set[str] = set()

    def find_class(self, module: str, name: str) -> type[Inert]:
        self.imports.add(f"{module}.{name}")
        return type("Inert", (Inert,), {"origin": f"{module}.{name}"})

    def persistent_load(self, identifier: Any) -> Any:
        self.storages.append(identifier)
        return identifier


def load_inert(file: IO[bytes], limit: int = MAX_HEADER_BYTES) -> tuple[Any, set[str], list[Any]]:
    """The next pickle in a file, the names that it tried to import, and the storages that it refers to."""
    reader = _Reader(file, limit)
    try:
        return reader.load(), reader.imports, reader.storages
    except Damaged:
        raise
    except Exception as error:
        raise Damaged("bad-header", f"holds a pickle that cannot be read ({cause(error)})") from error
