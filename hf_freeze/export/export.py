"""One export, from choosing the save to naming the verified folder."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import transformers

from ..checkpoints.files.loader_files import CONFIG
from ..checkpoints.files.stored_tensors import Damaged, json_in
from ..checkpoints.records.record import Record, usable_record
from ..checkpoints.verifying.verify import Verification
from ..checkpoints.verifying.verify_context import VerifyContext
from ..findings import Finding, FreezeError
from ..text import cause, some
from .card_facts import facts_of
from .choice import local_bases
from .choice.base_choice import BaseChoice
from .choice.choosing import Chosen, choose
from .destination import Destination
from .export_request import Report, Request
from .files.card import write_card
from .other_files import OtherFiles
from .shared_export import class_to_load_on, run_for_sharing, write_shared
from .trained_model import TrainedModel, holds_adapter, open_adapter, open_checkpoint
from .weights.adapter_model import AdapterModel
from .weights.consolidation import consolidate, shards_bytes
from .weights.updates import UpdateKeeper
from .whole_export import write_whole

_SERVING_PROBLEMS = ("vocabulary", "lost-code")  # warnings of the verification that an export cannot mend
# From the export's folder and its base's to the rows of a table, the first of which has the headings.
Judge = Callable[[Path, Path | None], list[list[str]]]


def export(request: Request, judge: Judge | None = None) -> Report:
    """Write the export, or raise FreezeError and leave nothing. What `judge` finds of it goes on its card."""
    report = Report(str(request.out))
    try:
        destination = Destination(request.out)
        chosen = choose(request.checkpoint, request.trust_remote_code, report.findings)
        report.checkpoint, report.reason = str(chosen.folder), chosen.reason
        with destination.working():
            _Export(request, chosen, destination, report).write(judge)
            destination.finish()
    except (OSError, Damaged) as error:
        raise FreezeError(f"The export to {request.out} failed, and nothing was kept ({cause(error)}).") from error
    return report


class _Export:
    """Writes one chosen save into a destination's working folder, and verifies it."""

    def __init__(self, request: Request, chosen: Chosen, destination: Destination, report: Report) -> None:
        self.request, self.chosen, self.destination, self.report = request, chosen, destination, report
        self.target, self.findings = destination.files, report.findings
        self.run = chosen.save.run
        self.base = BaseChoice(request, chosen, self.findings)
        self.keeper = UpdateKeeper(request.rounding)

    def write(self, judge: Judge | None) -> None:
        """Open the trained model, write its small files and its weights, and verify them all."""
        request, folder = self.request, self._plain_weights()
        if holds_adapter(self.chosen, folder):
            model = open_adapter(folder, self.chosen, self.base, request, self.findings)
        else:
            model = open_checkpoint(folder, self.chosen, self.base, request)
        self.findings += _class_left_behind(model)

        other_files = OtherFiles(model, self.chosen, request, self.destination, self.findings)
        other_files.write_before_weights(is_base_published=self.base.hub_id is not None)
        if request.changes_only:
            record = write_shared(model, folder, self.base, self.destination, request.dtype, self.keeper)
            record.run = run_for_sharing(self.run, model) if self.run else None
            self.findings += class_to_load_on(model)
        else:
            record = write_whole(model, self.destination, request.dtype, self.keeper, self.findings)
        other_files.write_after_config()

        self.report.base, self.report.moved = self.base.name, self.keeper.movement.by_part()
        self.findings += [*self.keeper.findings(), *self._adapter_without_effect(model)]
        facts = facts_of(model, self.chosen, self.base, request, self.report, self.target)
        self._verify(record)
        if model.base and not request.changes_only:  # for `hf-freeze compare`
            local_bases.remember(record, model.base.whole.folder)
        if judge:
            facts = replace(facts, comparison=judge(self.target, model.base.whole.folder if model.base else None))
        self.findings += write_card(self.target, self.chosen.homes(), facts)

    def _plain_weights(self) -> Path:
        """Return a folder with the weights in plain files, joining an engine's shards if need be."""
        if self.chosen.place is not None:
            return self.chosen.folder
        self.destination.check_room(2 * shards_bytes(self.chosen.folder))
        adapter_name = next(iter(self.run.adapters if self.run else ()), "default")
        consolidate(self.chosen.folder, self.destination.scratch, adapter_name, self.request.trust_remote_code)
        return self.destination.scratch

    def _adapter_without_effect(self, model: TrainedModel) -> list[Finding]:
        """Warn if an adapter has moved no weight, and brings no new one."""
        adapter = model.weights
        if not isinstance(adapter, AdapterModel) or self.report.moved:
            return []
        if any(name not in adapter.base.group_of for name in adapter.changed):
            return []
        message = "The adapter changes nothing that was measured, so the export seems to equal its base."
        return [Finding("equals-base", "warning", message, "Give the adapter that trained.")]

    def _verify(self, record: Record) -> None:
        """Read all that was written. It has to be what was meant, fit its config, and hold no new NaN or inf."""
        record.write(self.target)
        check = Verification(self.target, VerifyContext(trust_remote_code=self.request.trust_remote_code)).run()
        problems = [item.message for item in check.findings if item.severity == "error" or item.code == "not-checked"]
        unchanged = set(record.frozen_keys)
        broken = [key for key, scanned in check.tensors.items() if not scanned.finite and key not in unchanged]
        is_plain_copy = not (self.base.files or self.request.dtype)  # whose values were verified as they were chosen
        if broken and not is_plain_copy:
            fix = " If float16 overflowed, give --dtype bfloat16."
            has_float16 = any(check.tensors[key].tensor.dtype == "F16" for key in broken)
            problems.append(f"{some(broken)} came out with NaN or inf.{fix if has_float16 else ''}")
        named_classes = json_in(self.target, CONFIG).get("architectures") or ()
        if not all(hasattr(transformers, str(name)) for name in named_classes):  # so it loads only with its own code
            problems += [
                f"{item.message} Put it beside the base." for item in check.findings if item.code == "lost-code"
            ]
        if usable_record(self.target) is None:
            problems.append("Its record could not be written.")
        if problems:
            raise FreezeError(f"The export did not verify, and nothing was kept. {' '.join(problems)}")
        self.findings += [replace(item, file=None) for item in check.findings if item.code in _SERVING_PROBLEMS]


def _class_left_behind(model: TrainedModel) -> list[Finding]:
    """Warn if the run trained a class of its script's own, whose code no loader will find."""
    if model.scripts_class is None:
        return []
    message = f"It trained as the class {model.scripts_class[:100]}, whose code is not in the export."
    return [Finding("other-class", "warning", message, "If that computes in its own way, load the export with it.")]
