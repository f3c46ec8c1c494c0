"""One export, from choosing the save to naming the verified folder."""

from dataclasses import replace
from pathlib import Path

import transformers

from ..checkpoints import loader_files
from ..checkpoints.layout import loaded_first
from ..checkpoints.record import Record, usable_record
from ..checkpoints.stamps import MODEL
from ..checkpoints.stored import Damaged
from ..checkpoints.verify import Verification, VerifyContext
from ..findings import Finding, FreezeError
from ..models.adapters import ADAPTER_FILES
from ..models.meta import auto_classes_for
from ..models.tree import vocabulary_size
from ..text import cause, some
from .adapter_model import AdapterModel
from .base_choice import BaseChoice
from .card import Facts, write_card
from .chat_templates import write_templates
from .choosing import Chosen, choose
from .consolidation import consolidate, shards_bytes
from .destination import Destination
from .generation_config import add_stop_at_end_token, write_generation_config
from .movement import part_of
from .processor_files import write_processor
from .request import Report, Request
from .shared_export import class_to_load_on, run_for_sharing, write_shared
from .small_files import copy_files, copy_own_code, json_in, present, remove_local_paths
from .tokenizer_files import TokenizerChoice
from .trained_model import TrainedModel, open_adapter, open_checkpoint
from .updates import UpdateKeeper
from .whole_export import write_whole

_SERVING_PROBLEMS = ("vocabulary", "lost-code")  # warnings of the verification that an export cannot mend


def export(request: Request) -> Report:
    """Write the export, or raise FreezeError and leave nothing."""
    report = Report(str(request.out))
    try:
        destination = Destination(request.out)
        chosen = choose(request.checkpoint, request.trust_remote_code, report.findings)
        report.checkpoint, report.reason = str(chosen.folder), chosen.reason
        with destination.working():
            _Export(request, chosen, destination, report).write()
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
        self.homes = chosen.homes()
        self.base = BaseChoice(request, chosen, self.findings)
        self.keeper = UpdateKeeper(request.rounding)

    def write(self) -> None:
        """Open the trained model, write its small files and its weights, and verify them all."""
        request, folder = self.request, self._plain_weights()
        if self._is_adapter(folder):
            model = open_adapter(folder, self.chosen, self.base, request, self.findings)
        else:
            model = open_checkpoint(folder, self.chosen, self.base, request)
        base_folder = model.base.whole.folder if model.base else None
        self.findings += self._class_left_behind(model)

        self._write_tokenizer_and_processor(model, base_folder)  # first, since it may show that rows are lost
        if request.changes_only:
            record = write_shared(model, folder, self.base, self.destination, request.dtype, self.keeper)
            record.run = run_for_sharing(self.run, model) if self.run else None
            self.findings += class_to_load_on(model)
        else:
            record = write_whole(model, self.destination, request.dtype, self.keeper, self.findings)
            copy_files(base_folder or self.chosen.folder, loader_files.LICENCES, self.target)
        self._write_generation_config(model, base_folder)
        copy_own_code(self.target, [*filter(None, [base_folder]), *self.homes])

        self.report.base, self.report.moved = self.base.name, self.keeper.movement.by_part()
        self.findings += self.keeper.findings()
        if isinstance(model.weights, AdapterModel) and not self.report.moved and self._has_no_new_weights(model):
            message = "The adapter changes nothing that was measured, so the export seems to equal its base."
            self.findings.append(Finding("equals-base", "warning", message, "Give the adapter that trained."))
        self.findings += write_card(self.target, self.homes, self._facts(model))
        self._verify(record)

    def _plain_weights(self) -> Path:
        """Return a folder with the weights in plain files, joining an engine's shards if need be."""
        if self.chosen.place is not None:
            return self.chosen.folder
        self.destination.check_room(2 * shards_bytes(self.chosen.folder))
        adapter_name = next(iter(self.run.adapters if self.run else ()), "default")
        consolidate(self.chosen.folder, self.destination.scratch, adapter_name, self.request.trust_remote_code)
        return self.destination.scratch

    def _is_adapter(self, folder: Path) -> bool:
        if self.chosen.place is not None:
            return self.chosen.place != MODEL
        first_file = loaded_first(folder)
        return first_file is not None and first_file.name in ADAPTER_FILES

    @staticmethod
    def _has_no_new_weights(model: TrainedModel) -> bool:
        assert model.base is not None
        return all(name in model.base.files.group_of for name in model.weights.shapes if model.weights.has(name))

    def _class_left_behind(self, model: TrainedModel) -> list[Finding]:
        """Warn if the run trained a class of its script's own, whose code no loader will find."""
        if self.run is None or not self.run.model_class or model.blueprint.knows_class(self.run.model_class):
            return []
        message = (
            f"It trained as the class {self.run.model_class}, whose code is not in the export, and loads as "
            f"{model.weights.model_class.__name__}."
        )
        return [Finding("other-class", "warning", message, "If the two compute differently, load it with your own.")]

    def _write_tokenizer_and_processor(self, model: TrainedModel, base: Path | None) -> None:
        is_trusted = self.request.trust_remote_code
        config = model.base.whole.config if model.base else model.weights.config
        tokenizer = TokenizerChoice(self.homes, base, config, is_trusted)
        has_tokenizer = tokenizer.write(self.target)
        rows, tokens = model.weights.vocabulary_size, tokenizer.size_if_grown
        # Only our record shows whether such a model was resized.
        if isinstance(model.weights, AdapterModel) and not self.run and rows and tokens and tokens > rows:
            raise FreezeError(
                f"The tokenizer has {tokens:,} tokens, and neither the base nor the adapter has rows for more than "
                f"{rows:,}, so the added rows are lost. Train with the embeddings and the head in modules_to_save."
            )
        self.findings += write_templates(self.target, self.homes, base)
        write_processor(self.target, self.homes, base, self.destination.scratch, is_trusted)
        is_published = self.base.hub_id is not None and tokenizer.is_the_bases
        remove_local_paths(
            self.target, [*loader_files.PROCESSOR, *([] if is_published else [loader_files.TOKENIZER_CONFIG])]
        )
        if rows and not has_tokenizer and not present(self.target, loader_files.PROCESSOR):
            message = "No tokenizer was saved with the model, and no base has one, so the export has none."
            fix = "Give --base, or save your tokenizer into the export."
            self.findings.append(Finding("no-tokenizer", "warning", message, fix))

    def _write_generation_config(self, model: TrainedModel, base: Path | None) -> None:
        saved = json_in(self.chosen.save.folder, loader_files.GENERATION_CONFIG)
        recorded = self.run.generation_config if self.run else {}
        # peft saves none, so one that lies beside an adapter is the user's, or an earlier run's.
        trained = (saved or recorded) if self.chosen.place == MODEL else (recorded or saved)
        can_generate = model.weights.model_class.can_generate() or (model.base and model.base.is_in_whole)
        if can_generate:
            write_generation_config(self.target, trained, base)
        if can_generate and not self.request.changes_only:
            self.findings += add_stop_at_end_token(self.target)

    def _facts(self, model: TrainedModel) -> Facts:
        request, weights, record = self.request, model.weights, self.chosen.record
        is_whole_base = model.base is not None and model.base.is_in_whole and not request.changes_only
        named = json_in(self.target, loader_files.CONFIG).get("architectures") if is_whole_base else None
        model_class = str(named[0]) if named else weights.model_class.__name__
        config = model.base.whole.config if model.base else weights.config
        own_classes = [] if hasattr(transformers, model_class) else auto_classes_for(model_class, config)
        is_resized = model.base is not None and weights.vocabulary_size != vocabulary_size(model.base.files.skeleton)
        trained = [name for name in weights.shapes if weights.has(name) and not weights.is_frozen(name)]
        places = [self.chosen.save.folder, *([model.base.whole.folder] if model.base and not self.base.hub_id else [])]
        return Facts(
            name=request.out.resolve().name,
            model_class=model_class,
            auto_class=next(iter(own_classes), None),
            base_id=self.base.hub_id,
            revision=self.base.revision,
            is_adapter=request.changes_only,
            vocabulary_size=weights.vocabulary_size if is_resized else None,
            lora=model.adapter_settings,
            trained_parts=list(
                self.report.moved or dict.fromkeys(map(part_of, trained if record and record.frozen else ()))
            ),
            state=self.chosen.state,
            limits=self.report.limits,
            local_paths=[
                str(path) for path in (*(place.resolve().parent for place in places), Path.home()) if path.name
            ],
        )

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
        if usable_record(self.target) is None:
            problems.append("Its record could not be written.")
        if problems:
            raise FreezeError(f"The export did not verify, and nothing was kept. {' '.join(problems)}")
        self.findings += [replace(item, file=None) for item in check.findings if item.code in _SERVING_PROBLEMS]
