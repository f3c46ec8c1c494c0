"""Reading a pickle as data. Whatever it asks to import or call becomes an inert record of the request."""

import pickle
from typing import IO, Any, NamedTuple

from ...text import cause
from .stored_tensors import MAX_HEADER_BYTES, Damaged, refuse_past_limit


class Inert(dict[Any, Any]):
    """A stand-in for any object in a pickle. It records what the pickle does to it, and runs nothing."""

    origin = ""  # the full name of the class or function that the pickle asked for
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
        return id(self)  # a pickle may use any object as a key

    def __call__(self, *args: Any) -> "Inert":
        return Inert(*args)

    def append(self, item: Any) -> None:
        """Store an item of a list or a set under its index."""
        self[len(self)] = item

    add = append


class _BoundedFile:
    """A file that refuses to read past a limit, whatever lengths the pickle in it declares."""

    def __init__(self, file: IO[bytes], limit: int) -> None:
        self.file, self.limit, self.used = file, limit, 0

    def read(self, n_bytes: int) -> bytes:
        self.used += n_bytes
        refuse_past_limit(self.used, "a pickle", self.limit)
        return self.file.read(n_bytes)

    def readline(self) -> bytes:
        line = self.file.readline(MAX_HEADER_BYTES // 1024)
        self.used += len(line)
        refuse_past_limit(self.used, "a pickle", self.limit)
        return line


# The pure-Python reader, because the one in C allocates whatever a damaged index asks for.
class _Reader(pickle._Unpickler):
    """An unpickler that imports nothing, and lists what it was asked for."""

    def __init__(self, file: IO[bytes], limit: int) -> None:
        super().__init__(_BoundedFile(file, limit))
        self.storages: list[Any] = []
        self.imports: set[str] = set()

    def find_class(self, module: str, name: str) -> type[Inert]:
        """Return a subclass of Inert that remembers the name, in place of the real class or function."""
        self.imports.add(f"{module}.{name}")
        return type("Inert", (Inert,), {"origin": f"{module}.{name}"})

    def persistent_load(self, identifier: Any) -> Any:
        """Return torch's description of a storage in place of its data."""
        self.storages.append(identifier)
        return identifier


class Unpickled(NamedTuple):
    """What one pickle holds."""

    root: Any
    imports: set[str]  # the names that it tried to import
    storages: list[Any]  # torch's descriptions of the storages that it refers to


def load_inert(file: IO[bytes], limit: int = MAX_HEADER_BYTES) -> Unpickled:
    """Read the next pickle in a file, of at most `limit` bytes, without running any of it."""
    reader = _Reader(file, limit)
    try:
        return Unpickled(reader.load(), reader.imports, reader.storages)
    except Damaged:
        raise
    except Exception as error:
        raise Damaged("bad-header", f"holds a pickle that cannot be read ({cause(error)})") from error
