"""Which base an export uses: the one that the user named, the one that the save names, or none."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...findings import Finding, FreezeError
from ..config.blueprint import Blueprint
from ..export_request import GIVE_BASE, Request
from ..weights.model_files import ModelFiles
from . import bases, local_bases
from .choosing import Chosen


class BaseChoice:
    """Opens one export's base. `files` is that base and `name` its name, or None while there is none."""

    def __init__(self, request: Request, chosen: Chosen, findings: list[Finding]) -> None:
        self.files: ModelFiles | None = None
        self.name: str | None = None
        self.recorded: dict[str, Any] = chosen.record.base if chosen.record else {}
        self._request, self._chosen, self._findings = request, chosen, findings

    def open_for_adapter(self, settings: dict[str, Any]) -> ModelFiles:
        """Open the base of an adapter with this config."""
        name, record = settings.get("base_model_name_or_path") or self.recorded.get("name"), self._chosen.record
        if not name and record:
            name = local_bases.recall(record)
        base = self._open(str(name or ""), settings.get("revision"))
        if base.is_packed:
            raise FreezeError(
                f"{self.name} is quantized by {base.quantizer}. A merge into it would be rounded again, which loses "
                "much of an adapter. Give the unquantized model with --base."
            )
        return base

    def open_for_model(self, is_needed: bool) -> None:
        """Open a whole checkpoint's base. One that is not needed is downloaded only if the run knew its commit."""
        name = self.recorded.get("name")
        if is_needed or self._request.base:
            self._open(name)
        elif name and (self.recorded.get("revision") or self._recorded_folder() or bases.folder_on_disk(name)):
            with suppress(FreezeError):  # as when only a part of it has been downloaded
                self._open(name, may_download=bool(self.recorded.get("revision")))

    def check_samples(self, base: ModelFiles) -> None:
        """Raise if our record of an adapter shows the base to be another. `base` is as the adapter's run read it."""
        samples = self.recorded.get("samples")
        differing = bases.samples_that_differ(base, samples or {})
        if differing:
            raise FreezeError(f"{bases.not_the_base(str(self.name), differing)} {GIVE_BASE}")
        if not samples:
            message = f"The adapter records no values of its base, so only {self.name}'s shapes were checked."
            self._findings.append(Finding("not-checked", "note", message))

    @property
    def was_named(self) -> bool:
        return bool(self._request.base)

    def do_without(self, problem: str) -> None:
        """Go on with no base, and say why."""
        self.files = self.name = None
        message = f"{problem} So the export has the checkpoint's own files and dtype, and no movement was measured."
        self._findings.append(Finding("not-checked", "note", message, GIVE_BASE))

    def _open(self, name: str | None, revision: str | None = None, may_download: bool = True) -> ModelFiles:
        """Open the base that the user named, or else this one."""
        if self._request.base:
            name, revision = self._request.base, None
        if not name:
            raise FreezeError(f"The save does not name its base. {GIVE_BASE}")
        is_the_runs = name == self.recorded.get("name")
        if is_the_runs:
            revision = self.recorded.get("revision") or revision
        was_local = is_the_runs and bool(self.recorded.get("folder")) and not self._request.base
        beside_the_save = self._recorded_folder() if was_local else None
        if beside_the_save and not (os.path.isdir(name) and beside_the_save.samefile(name)):
            name = str(beside_the_save)  # the run had another working directory
        folder = None if may_download else bases.folder_on_disk(name)
        folder = folder or bases.fetched_folder(name, revision, was_local)
        base = ModelFiles(folder, Blueprint.of_folder(folder, self._request.trust_remote_code), unpack=True)
        if base.is_unpacked and not base.is_in_4_bits:
            message = f"{name} is stored in {base.quantizer}. It is unpacked to bf16, as for training, and so grows."
            self._findings.append(Finding("quantized-base", "note", message))
        self.files, self.name = base, name
        return base

    def _recorded_folder(self) -> Path | None:
        """The base's folder, if it still is where it was, as seen from the save."""
        relative = self.recorded.get("folder")
        folder = Path(os.path.normpath(self._chosen.save.folder.resolve() / relative)) if relative else None
        return folder if folder and folder.is_dir() else None

    @property
    def hub_id(self) -> str | None:
        """The base's id on the Hub, if it is known to have one."""
        if self.name:
            return bases.hub_id(self.name)
        # A name that is not on this disk may as well be a relative path, unless the Hub gave it a revision.
        return bases.hub_id(str(self.recorded.get("name"))) if self.recorded.get("revision") else None

    @property
    def revision(self) -> str | None:
        """The base's commit on the Hub, if that is known."""
        return bases.cached_commit(self.files.folder) if self.files else self.recorded.get("revision")
