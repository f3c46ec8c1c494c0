"""Noticing that the prefix's weights have changed, with no more than a glance at them for each batch."""

from collections import defaultdict
from contextlib import ExitStack

import torch
import xxhash

from ..engines import ranks
from ..engines.tensors import local_part
from ..models.lazy_weight import is_lazy
from ..models.tensor_bytes import as_array
from ..models.weight_stamps import a_few_elements, report_aliases, stamp_of
from ..storage.process_memory import PAGE_BYTES
from ..storage.stored_forms import stored_tensors
from ..storage.weight_sources import Sources
from ..versions import installed

_CHUNK_ELEMENTS = 2**22
# A smaller weight shares its pages with its neighbours in the file.
_LEAST_BYTES_FOR_OWN_PAGE = 4 * PAGE_BYTES


class WeightWatch:
    """Watches the prefix's tensors.

    A write in place, or new data, changes a tensor's *stamp*. A write through `.data` does not, so a few elements of
    each tensor are compared too.
    """

    def __init__(self, tensors: list[torch.Tensor], sources: Sources, sharded: bool, with_fingerprint: bool) -> None:
        """Note the tensors' present state, to compare with later. All ranks call it.

        `with_fingerprint` also reads every value, so that `self.fingerprint` identifies the weights to the cache.
        """
        self.changes = 0  # how many have been seen
        self.touches = 0  # how often an alias of a tensor has been taken under `notice_aliases`
        self._sources, self._is_sharded = sources, sharded
        # An engine that shards swaps the tensors in and out, so there we hold on to the shards.
        self._tensors = [local_part(tensor) for tensor in tensors] if sharded else tensors
        self._digest = self._read_all() if with_fingerprint else None
        self.accept_moves()
        digests = ranks.gather(self._digest) if sharded else [self._digest]
        self.fingerprint = f"{installed('transformers')} {digests}"

    def look(self, tensors: list[torch.Tensor]) -> None:
        """Check cheaply whether the weights have changed since the last call, and count it in `changes` if so.

        `tensors` are the prefix's present ones. A write through `.data` that misses the sampled elements goes unseen.
        """
        if not self._is_sharded:
            self._tensors = tensors
        stamps = self._take_stamps()
        if stamps == self._stamps:
            is_changed = not self._sample.is_current()
        else:
            # A move or a reload changes the stamps too, so compare every value if there is a digest to compare with.
            is_changed = self._digest is None or self.have_changed()

        if is_changed or stamps != self._stamps:
            self.accept_moves()
        if is_changed:
            self._digest = None
            self.changes += 1

    def notice_aliases(self, undo: ExitStack) -> None:
        """Until `undo` closes, count each taking of an alias of a watched weight, through which it may be edited."""
        watched = set(map(id, self._tensors))

        def count(weight: torch.Tensor) -> None:
            self.touches += id(weight) in watched

        report_aliases(count, undo)

    def accept_moves(self) -> None:
        """Compare with the tensors as they are now. Call it after pinning them, which moves them."""
        self._stamps, self._sample = self._take_stamps(), _Sample(self._tensors, self._sources)

    def have_changed(self) -> bool:
        """Whether any value differs from the fingerprint. It reads them all."""
        return self._read_all() != self._digest

    def _take_stamps(self) -> list[tuple[int, int]]:
        return [] if self._is_sharded else list(map(stamp_of, self._tensors))

    def _read_all(self) -> str:
        """The digest of every value."""
        forms = [(tensor.dtype, tensor.numel()) for tensor in self._tensors]
        digest = xxhash.xxh3_128(repr(forms).encode())
        for tensor in stored_tensors(self._tensors):
            if not tensor.numel():
                continue
            with self._sources.reading(tensor):
                for chunk in local_part(tensor).split(_CHUNK_ELEMENTS):
                    digest.update(as_array(chunk.cpu()))
        return digest.hexdigest()


class _Sample:
    """A few elements of each tensor, as they were when this was made."""

    def __init__(self, tensors: list[torch.Tensor], sources: Sources) -> None:
        """Copy a few elements of each tensor. One that is mapped from a file and unedited is only listed."""
        self._sources = sources
        tensors = [tensor for tensor in tensors if not is_lazy(tensor)]  # one that is written to is lazy no more
        # Reading elements would bring pages of a mapped weight into memory. It is enough that it stays unedited.
        self._in_files = list(filter(self._looks_unedited, tensors))
        unread = set(map(id, self._in_files))
        # One concatenation for each device and dtype reads all their elements at once.
        views = defaultdict(list)
        for tensor in tensors:
            if id(tensor) not in unread:
                views[tensor.device, tensor.dtype].append(a_few_elements(tensor))
        self._views = list(views.values())
        self._values = self._values_now()

    def is_current(self) -> bool:
        """Whether those elements are still the same."""
        are_files_unedited = all(map(self._looks_unedited, self._in_files))
        return are_files_unedited and all(map(torch.equal, self._values_now(), self._values))

    def _looks_unedited(self, tensor: torch.Tensor) -> bool:
        """Whether it is mapped, and nobody has written to its middle page. Nothing is read into memory."""
        middle = tensor.nbytes // 2
        is_large = tensor.nbytes > _LEAST_BYTES_FOR_OWN_PAGE
        return is_large and self._sources.is_unedited(tensor, slice(middle, middle + 1))

    def _values_now(self) -> list[torch.Tensor]:
        return [torch.cat(views).view(torch.uint8) for views in self._views]  # as bytes, so that a NaN equals itself
