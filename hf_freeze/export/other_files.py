"""All that loaders read beside the weights and the config: the tokenizer, the processor, and so on."""

from pathlib import Path

from ..checkpoints.files.loader_files import GENERATION_CONFIG, LICENCES, PROCESSOR, TOKENIZER_CONFIG
from ..checkpoints.files.stored_tensors import json_in
from ..findings import Finding, FreezeError
from .choice.choosing import Chosen
from .destination import Destination
from .export_request import Request
from .files.chat_templates import add_swifts_template, has_same_templates, write_templates
from .files.generation_config import add_stop_at_end_token, write_generation_config
from .files.processor_files import write_processor
from .files.small_files import copy_files, copy_own_code, first_with, present, remove_local_paths
from .files.tokenizer_files import TokenizerChoice
from .trained_model import TrainedModel
from .weights.adapter_model import AdapterModel


class OtherFiles:
    """Writes them from the base's folder and the run's. `findings` gets what there is to say."""

    def __init__(
        self, model: TrainedModel, chosen: Chosen, request: Request, destination: Destination, findings: list[Finding]
    ) -> None:
        self._model, self._chosen, self._request, self._findings = model, chosen, request, findings
        self._target, self._scratch = destination.files, destination.scratch
        self._homes, self._left = chosen.homes(), chosen.left_by_other_runs()
        self._base: Path | None = model.base.whole.folder if model.base else None

    def write_before_weights(self, is_base_published: bool) -> None:
        """Write the tokenizer, which may show that an adapter has lost rows, its template, and the processor."""
        model, target, is_trusted = self._model, self._target, self._request.trust_remote_code
        # A script that is run again saves the same tokenizer again, so one from before is still the best guess.
        homes = sorted(self._homes, key=lambda home: home / TOKENIZER_CONFIG in self._left)
        tokenizer = TokenizerChoice(homes, self._base, model.whole_config, is_trusted)
        has_tokenizer = tokenizer.write(target)
        self._refuse_tokens_without_rows(tokenizer.size_if_grown)
        is_doubtful = tokenizer.run is not None and tokenizer.run / TOKENIZER_CONFIG in self._left
        self._findings += write_templates(target, homes, self._base, ignored=set() if is_doubtful else self._left)
        self._findings += add_swifts_template(target, homes, is_trusted)
        if is_doubtful and not (tokenizer.is_the_bases and has_same_templates(target, self._base)):
            message = f"The run saved no tokenizer. The one in {tokenizer.run} is used, which an earlier run had too."
            fix = "If this run had another, save that there, or delete those files to get the base's."
            self._findings.append(Finding("stale-file", "warning", message, fix))
        write_processor(target, homes, self._base, self._scratch, is_trusted)
        remove_local_paths(target, PROCESSOR)
        if not (is_base_published and tokenizer.is_the_bases):  # a path that is on the Hub is not the user's
            remove_local_paths(target, [TOKENIZER_CONFIG])
        if model.weights.vocabulary_size and not has_tokenizer and not present(target, PROCESSOR):
            message = "No tokenizer was saved with the model, and no base has one, so the export has none."
            fix = "Give --base, or save your tokenizer into the export."
            self._findings.append(Finding("no-tokenizer", "warning", message, fix))

    def _refuse_tokens_without_rows(self, tokens: int | None) -> None:
        """Without a record of the run, only its tokenizer shows that an adapter's base was resized."""
        weights = self._model.weights
        rows = weights.vocabulary_size
        if isinstance(weights, AdapterModel) and not self._chosen.save.run and rows and tokens and tokens > rows:
            raise FreezeError(
                f"The tokenizer has {tokens:,} tokens, and neither the base nor the adapter has rows for more than "
                f"{rows:,}, so the added rows are lost. Train with the embeddings and the head in modules_to_save."
            )

    def write_after_config(self, adds_stop_token: bool = True) -> None:
        """Write the generation config, the code that the configs name, and a whole model's licence."""
        model, target, is_whole = self._model, self._target, not self._request.changes_only
        if model.weights.model_class.can_generate() or (model.base and model.base.is_in_whole):
            write_generation_config(target, self._generation_settings(), self._base)
            self._findings += add_stop_at_end_token(target) if is_whole and adds_stop_token else ()
        copy_own_code(target, [self._base, *self._homes] if self._base else self._homes)
        if is_whole:
            copy_files(self._base or self._chosen.folder, LICENCES, target)

    def _generation_settings(self) -> dict[str, object]:
        """The run's: from its file, which the user may have edited, or else from its record."""
        home = first_with(
            [home for home in self._homes if home / GENERATION_CONFIG not in self._left], [GENERATION_CONFIG]
        )
        if home:
            return json_in(home, GENERATION_CONFIG)
        run = (self._chosen.final or self._chosen.save).run
        return run.generation_config if run else {}
