"""Verifying what a run has just saved against the model in memory, and recording it."""

import time
from contextlib import suppress
from pathlib import Path

from ..engines import ranks
from ..findings import Finding
from .expected_weights import ExpectedWeights
from .layout import RECORD_NAME
from .record import Record
from .values import StartingWeights
from .verify import Verification

_NETWORK_DISK_LAG_SECONDS = 15


def verify_and_record(
    folder: Path, expected: ExpectedWeights, start: StartingWeights | None, record: Record, is_standard: bool
) -> list[Finding]:
    (folder / RECORD_NAME).unlink(missing_ok=True)
    for is_last_try in (ranks.on_this_machine() >= ranks.world_size(), True):
        check = Verification(folder, with_bit_sums=True, adapter=expected.is_adapter)
        check.run(expected=expected, start=start, live=True, is_standard=is_standard)
        if check.verdict != "corrupt" or is_last_try:
            break
        time.sleep(_NETWORK_DISK_LAG_SECONDS)
    if check.verdict != "corrupt":
        frozen = set(record.frozen)
        groups = (group for group in check.groups if all(expected.first_name[name] in frozen for name in group.names))
        record.frozen_keys = [key for group in groups for key in group.keys]
        record.digests = check.digests
        with suppress(OSError):  # A disk that is full by now must not cost a sound save.
            record.write(folder)
        if start is not None:
            start.peaks.update({g.names[0]: max(check.tensors[key].peak or 0 for key in g.keys) for g in check.groups})
    return check.findings
