"""Which base an export uses: the one that the user named, the one that the checkpoint names, or none."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from ..checkpoints.record import Record
from ..findings import Finding, FreezeError
from . import bases
from .model_files import ModelFiles
from .request import Request


class BaseChoice:
    """Opens and checks one export's base. `files` is that base and `name` its name, or None while there is none."""

    def __init__(self, request: Request, record: Record | None, findings: list[Finding]) -> None:
        self.files: ModelFiles | None = None
        self.name: str | None = None
        self.recorded: dict[str, Any] = record.base if record else {}
        self._request, self._findings = request, findings
        self._frozen = record.frozen if record else []

    def open_for_adapter(self, settings: dict[str, Any]) -> ModelFiles:
        """Open the base of an adapter with this config."""
        name = settings.get("base_model_name_or_path") or self.recorded.get("name")
        return self._open(str(name or ""), settings.get("revision") or self.recorded.get("revision"))

    def check_samples(self, base: ModelFiles) -> None:
        """Raise if our record of an adapter shows the base to be another. `base` is as the adapter's run read it."""
        samples = self.recorded.get("samples")
        differing = bases.samples_that_differ(base, samples or {})
        if differing:
            raise FreezeError(f"{bases.not_the_base(str(self.name), differing)} {bases.GIVE_BASE}")
        if not samples:
            message = f"The adapter records no values of its base, so only {self.name}'s shapes were checked."
            self._findings.append(Finding("not-checked", "note", message))

    def open_for_model(self, is_needed: bool) -> None:
        """Open a whole checkpoint's base. One that is not needed is not downloaded, and may be missing."""
        name = self.recorded.get("name")
        if is_needed or self._request.base:
            self._open(name, self.recorded.get("revision"))
            return
        folder = bases.folder_on_disk(name) if name else None
        if folder:
            with suppress(FreezeError):  # as when only a part of it has been downloaded
                self.files, self.name = ModelFiles(folder, self._request.trust_remote_code, unpack=True), name

    def check_against(self, tuned: ModelFiles, is_needed: bool) -> None:
        """Raise if a base that is needed or was named is the wrong one. Any other is then done without."""
        base = self.files
        if tuned.is_packed:
            return
        was_saved_over = base is not None and base.folder.samefile(tuned.folder) and not is_needed
        if base is None or base.is_packed or was_saved_over:
            self._do_without("The base model is not known, or not on this disk.")
            return
        if type(tuned.config) is not type(base.config) and type(tuned.config) is type(base.config.get_text_config()):
            base = self.files = base.loaded_by("AutoModelForCausalLM")  # only its language model was loaded
        differing = bases.frozen_weights_that_differ(tuned, base, self._frozen)
        if differing:
            problem = bases.not_the_base(str(self.name), differing)
            if is_needed or self._request.base:
                raise FreezeError(f"{problem} {bases.GIVE_BASE}")
            self._do_without(problem)

    def _open(self, name: str | None, revision: str | None) -> ModelFiles:
        """Open the base that the user named, or else this one, downloading it if need be."""
        if self._request.base:
            name, revision = self._request.base, None
        if not name:
            raise FreezeError(f"The checkpoint does not name its base. {bases.GIVE_BASE}")
        base = ModelFiles(bases.fetched_folder(name, revision), self._request.trust_remote_code, unpack=True)
        if base.is_packed:
            raise FreezeError(
                f"{name} is quantized by {base.quantizer}. A merge into it would be rounded again, which loses much of "
                "an adapter. Give the unquantized model with --base."
            )
        if base.is_unpacked:
            message = f"{name} is stored in {base.quantizer}. It is unpacked to bf16, as for training, and so grows."
            self._findings.append(Finding("quantized-base", "note", message))
        self.files, self.name = base, name
        return base

    def _do_without(self, why: str) -> None:
        self.files = self.name = None
        message = f"{why} So the export has the checkpoint's own layout and dtype, and no movement was measured."
        self._findings.append(Finding("not-checked", "note", message, bases.GIVE_BASE))

    @property
    def hub_id(self) -> str | None:
        """The base's id on the Hub, if it is known to have one."""
        if self.name:
            return bases.hub_id(self.name)
        # A name that is not on this disk may as well be a relative path, unless the Hub gave it a revision.
        return bases.hub_id(str(self.recorded.get("name"))) if self.recorded.get("revision") else None

    @property
    def name_for_sharing(self) -> str:
        """Its id on the Hub, or else its whole path, by which peft and a later export can find it."""
        return self.hub_id or str(Path(str(self.name)).resolve())
