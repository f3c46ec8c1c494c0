"""One comparison: each model and its base on each file, with one of them in memory at a time."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from tqdm import tqdm

from ..checkpoints.records.run_saves import saves_in
from ..checkpoints.records.stamps import weight_files_in
from ..config.job_data import Kind
from ..data.files.data_sample import DataSample, read_sample
from ..data.files.row_source import place_named
from ..data.files.text_format import Encoded, TextFormat
from ..export.choice.choosing import NothingSound
from ..export.choice.latest_run import saves_of_latest_run
from ..findings import Finding, FreezeError
from ..text import printable
from .answers import Answer, Questions, generate, questions_in
from .base_folder import SoundBases
from .placed_model import choose_device, choose_dtype, placed
from .results import Comparison, Result, Shown
from .saved_model import SavedModel, open_models
from .scoring import Scores, score, standard_error

MOST_SAMPLES, MOST_TOKENS, LONGEST_SAMPLE = 128, 65_536, 2048  # of each file
_MOST_ROWS_TRIED = 1000


class _Pair(NamedTuple):
    """One file's samples, as a model reads them and as its base does."""

    own: list[Encoded]
    of_base: list[Encoded]


@dataclass
class _Scored:
    """What one model gave for each file."""

    scores: list[Scores]
    answers: list[list[Answer]]  # none for a file that has no prompts


def read_data(names: Sequence[str]) -> dict[str, DataSample]:
    """Read a sample of each file, by its name."""
    return {name: read_sample(place_named(name)) for name in names}


def checkpoints_of(run: Path, findings: list[Finding]) -> list[Path]:
    """Return the saves of a folder's latest run, oldest first, without a final model that repeats a checkpoint."""
    saves = saves_of_latest_run(saves_in(run), run, findings) if run.is_dir() else []
    checkpoints = [save for save in saves if save.folder != run]
    steps = {save.run.step for save in checkpoints if save.run}
    is_repeated = any(
        save.run and save.run.step in steps or any(map(save.has_the_weights_of, checkpoints))
        for save in saves
        if save.folder == run
    )
    if not checkpoints:
        return [run]
    # The final model is named by its file, since the folder would stand for the best checkpoint.
    has_final = len(checkpoints) < len(saves) and not is_repeated
    final = list(weight_files_in(run).values())[:1] if has_final else []
    return [*(save.folder for save in reversed(checkpoints)), *final]


def compare(
    paths: Sequence[Path], data: dict[str, DataSample], base: str | None, trust_remote_code: bool
) -> Comparison:
    """Compare each model with its base on each file."""
    comparison = Comparison()
    with tempfile.TemporaryDirectory(prefix="hf-freeze-") as scratch:
        # All are opened first, so that a wrong name is told before any long wait.
        opened, sound_bases = [], SoundBases(trust_remote_code)
        for number, path in enumerate(paths):
            folder = Path(scratch, str(number))
            try:
                opened.append(open_models(path, base, trust_remote_code, folder, sound_bases, comparison.findings))
            except NothingSound as error:
                comparison.findings.append(
                    Finding("corrupt-save", "error", f"{path} was not compared. {error.problems}")
                )
        comparer = _Comparer(data, comparison)
        for model, its_base in opened:
            comparer.add(model, its_base)
    return comparison


class _Comparer:
    """Adds the results of one model after another. A base is scored again only if it or the samples differ."""

    def __init__(self, data: dict[str, DataSample], comparison: Comparison) -> None:
        self.data, self.comparison = data, comparison
        self.device = choose_device()
        self._base_key: object = None
        self._base: _Scored | None = None

    def add(self, model: SavedModel, base: SavedModel) -> None:
        has_same_tokens = _has_same_vocabulary(model, base)
        # The base reads just the same tokens if it can, whatever its own template is.
        base_text = model.text if has_same_tokens else base.text
        pairs = [_encode(name, sample, model.text, base_text) for name, sample in self.data.items()]
        _check_has_rows(model, [pair.own for pair in pairs])
        _check_has_rows(base, [pair.of_base for pair in pairs])
        dtype = choose_dtype(self.device, model.weights, base.weights)
        of_base = self._score_base(replace(base, text=base_text), dtype, [pair.of_base for pair in pairs])
        own = self._score(model, dtype, [pair.own for pair in pairs], of_base if has_same_tokens else None, False)

        results = list(self._results(model, base, pairs, own, of_base))
        self.comparison.results += results
        if results[0].kl is None:
            message = f"{model.name} and {base.name} have different vocabularies, so there is no KL between them."
            if any(pair.own != pair.of_base for pair in pairs):
                message += " They also split the data into other tokens, so their losses are only roughly comparable."
            self.comparison.findings.append(Finding("not-checked", "note", message))
        if all(result.is_far_worse for result in results):
            message = f"{model.name} is far worse than its base on {'every file' if len(results) > 1 else 'this data'}."
            fix = "If it was tuned on such data, train again at a lower rate, or take an earlier checkpoint."
            self.comparison.findings.append(Finding("far-worse", "error", message, fix))

    def _score_base(self, base: SavedModel, dtype: torch.dtype, files: list[list[Encoded]]) -> _Scored:
        key = base.weights.folder.resolve(), dtype, files
        if self._base is None or key != self._base_key:
            self._base = None  # first, to make room
            self._base, self._base_key = self._score(base, dtype, files, None, is_base=True), key
        return self._base

    def _score(
        self, saved: SavedModel, dtype: torch.dtype, files: list[list[Encoded]], base: _Scored | None, is_base: bool
    ) -> _Scored:
        scored = _Scored([], [])
        bar = tqdm(total=sum(map(len, files)), desc=printable(saved.name[-40:]), leave=False, mininterval=1)
        with bar, placed(saved.weights, dtype, self.device) as model:
            for index, (samples, sample) in enumerate(zip(files, self.data.values(), strict=True)):
                scored.scores.append(score(model, samples, bar.update, base.scores[index] if base else None, is_base))
                questions = None if sample.kind is Kind.TEXT else questions_in(samples)
                if questions and is_base:  # one of its answers is shown, and none is counted
                    questions = Questions(questions.prompts[:1], questions.most_new_tokens)
                scored.answers.append(generate(model, saved, questions) if questions else [])
            if is_base and (head := scored.scores[0].head):
                head = head.apart_from_its_model()
                scored.scores = [replace(scores, head=head) for scores in scored.scores]
        return scored

    def _results(
        self, model: SavedModel, base: SavedModel, pairs: list[_Pair], own: _Scored, of_base: _Scored
    ) -> Iterator[Result]:
        for index, name in enumerate(self.data):
            scores, base_scores, answers = own.scores[index], of_base.scores[index], own.answers[index]
            shown = None
            if answers:
                prompt = model.text.tokenizer.decode(questions_in(pairs[index].own).prompts[0])
                shown = Shown(prompt, answers[0].text, of_base.answers[index][0].text)
            yield Result(
                model=model.name,
                data=name,
                base=base.name,
                step=model.step,
                samples=len(scores.tokens),
                loss=scores.loss,
                base_loss=base_scores.loss,
                change=scores.loss - base_scores.loss,
                standard_error=standard_error(scores, base_scores),
                kl=scores.kl,
                stopped=sum(answer.has_stopped for answer in answers) if answers else None,
                generated=len(answers) or None,
                shown=shown,
            )


def _embedding_rows(model: SavedModel) -> int | None:
    config = model.weights.blueprint.config().get_text_config()
    return model.weights.vocabulary_size or getattr(config, "vocab_size", None)


def _has_same_vocabulary(model: SavedModel, base: SavedModel) -> bool:
    has_same_rows = _embedding_rows(model) == _embedding_rows(base)
    return has_same_rows and model.text.tokenizer.get_vocab() == base.text.tokenizer.get_vocab()


def _check_has_rows(model: SavedModel, files: list[list[Encoded]]) -> None:
    """Raise if a sample has a token for which the model has no embedding."""
    rows, largest = _embedding_rows(model), max(max(sample.ids) for samples in files for sample in samples)
    if rows and largest >= rows:
        raise FreezeError(
            f"{model.name} has embeddings for {rows:,} tokens, and its tokenizer gives number {largest:,}. Save the "
            "tokenizer that it trained with, or resize the embeddings and train again."
        )


def _encode(name: str, sample: DataSample, text: TextFormat, base_text: TextFormat) -> _Pair:
    """Encode a bounded number of the rows. One in which nothing would be scored is left out."""
    longest = min(LONGEST_SAMPLE, *(each.longest_sequence or LONGEST_SAMPLE for each in (text, base_text)))
    pair, tokens = _Pair([], []), 0
    for row in sample.rows[:_MOST_ROWS_TRIED]:
        own = sample.apply(partial(text.encode, longest=longest), row)
        of_base = own if base_text is text else sample.apply(partial(base_text.encode, longest=longest), row)
        if own.scored and of_base.scored:
            pair.own.append(own)
            pair.of_base.append(of_base)
            tokens += len(own.ids)
        if len(pair.own) == MOST_SAMPLES or tokens >= MOST_TOKENS:
            break
    if not pair.own:
        raise FreezeError(
            f"{name} has nothing to score. A row needs two tokens or more, and an answer within its first {longest:,}."
        )
    # The shortest answers come first, since those are the quickest to ask for.
    order = sorted(range(len(pair.own)), key=lambda index: pair.own[index].first_answer_length)
    return _Pair([pair.own[index] for index in order], [pair.of_base[index] for index in order])
