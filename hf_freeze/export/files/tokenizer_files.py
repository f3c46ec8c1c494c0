"""The export's tokenizer: the base's files, with only what the run changed.

transformers rewrites a tokenizer whenever it saves one, so the two are compared as it loads them, and not as files.
"""

import filecmp
import gc
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import xxhash

from ...checkpoints.files.loader_files import TOKENIZER, TOKENIZER_CONFIG, VOCABULARIES
from ...checkpoints.files.stored_tensors import json_in
from ...models.meta import without_upstream_logs
from .small_files import copy_files, edit_json, first_with, present, write_or_copy

if TYPE_CHECKING:
    from transformers import PretrainedConfig

_PIPELINE = "tokenizer.json"
_SIGNS = [TOKENIZER_CONFIG, _PIPELINE]
_SIGNS_IN_A_BASE = [*_SIGNS, "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt"]
_EXTRA = "additional_special_tokens"
_SETTINGS = """padding_side truncation_side model_max_length add_prefix_space do_lower_case
    clean_up_tokenization_spaces split_special_tokens src_lang tgt_lang language task predict_timestamps""".split()
_REBUILT_BY_4 = ("Llama", "CodeLlama", "Gemma", "Cohere", "GPTNeoX")  # classes whose pipeline follows their settings
_OF_AN_ADDED_TOKEN = ("content", "lstrip", "normalized", "rstrip", "single_word", "special")


class Loaded(NamedTuple):
    """What decides the ids that a tokenizer gives. Its chat template is apart."""

    vocabulary: str  # a digest, without the added tokens
    pipeline: dict[str, Any]  # the steps before and after the vocabulary
    added: dict[str, dict[str, Any]]  # by id
    special: dict[str, Any]
    settings: dict[str, Any]
    size: int  # the highest id, plus one


class TokenizerChoice:
    """Writes the tokenizer. `homes` are the run's folders, and `config` is that of the model that it belongs to."""

    def __init__(self, homes: Sequence[Path], base: Path | None, config: "PretrainedConfig", is_trusted: bool) -> None:
        self.run = first_with(homes, _SIGNS)
        self._base = first_with([base] if base else [], _SIGNS_IN_A_BASE)
        self._config, self._is_trusted = config, is_trusted
        self._own_files: set[str] = set()  # that the tokenizers' classes name
        self.is_the_bases = False
        self.size_if_grown: int | None = None  # if the run's has more tokens than the base's

    def write(self, target: Path) -> bool:
        """Write its files. Return whether there is a tokenizer at all."""
        run, base = self.run, self._base
        if run is None or (base and _has_same_files(run, base)):
            self.is_the_bases = True
            copy_files(base, TOKENIZER, target)
            return base is not None
        trained = self._load(run)
        original = self._load(base) if base and trained else None
        if trained and original and trained.size > original.size:
            self.size_if_grown = trained.size
        if base and trained and original and trained.vocabulary == original.vocabulary:
            copy_files(base, [*TOKENIZER, *self._own_files], target)
            self.is_the_bases = trained == original
            if self.is_the_bases:
                return True
            _write_changes(original, trained, run, target)
            if self._load(target) == trained:
                return True
            for path in present(target, set(TOKENIZER) - set(VOCABULARIES)):
                path.unlink()
        # Beside a tokenizer.json, a vocab.txt that its class does not name may be the user's.
        unneeded = set(VOCABULARIES) - self._own_files - {"tokenizer.model"} if trained else set()
        copy_files(run, {*TOKENIZER, *self._own_files} - unneeded, target)
        write_or_copy(target / TOKENIZER_CONFIG, _for_older_readers(json_in(run, TOKENIZER_CONFIG), trained), run)
        return True

    def _load(self, folder: Path) -> Loaded | None:
        """Describe a folder's tokenizer. None if it cannot be loaded here, as without its library or its code."""
        from transformers import AutoTokenizer

        gc.collect()  # a large tokenizer takes 300 MB, so the last one has to be gone
        try:
            with without_upstream_logs():
                options = dict(config=self._config, trust_remote_code=self._is_trusted, local_files_only=True)
                tokenizer = AutoTokenizer.from_pretrained(folder, **options)
                self._own_files.update(Path(name).name for name in tokenizer.vocab_files_names.values())
                return _describe(tokenizer)
        except Exception:
            return None


def _has_same_files(run: Path, base: Path) -> bool:
    files = present(run, TOKENIZER)
    return all((base / path.name).is_file() and filecmp.cmp(path, base / path.name, shallow=False) for path in files)


def _describe(tokenizer: Any) -> Loaded:
    added = {
        str(token_id): {name: getattr(token, name) for name in _OF_AN_ADDED_TOKEN}
        for token_id, token in sorted(tokenizer.added_tokens_decoder.items())
    }
    pipeline: dict[str, Any] = {}
    if hasattr(tokenizer, "backend_tokenizer"):
        # The vocabulary is the last part, and parsing a large one would take hundreds of MB.
        tokenizer.backend_tokenizer.no_padding()
        steps, _, vocabulary = tokenizer.backend_tokenizer.to_str().partition(',"model":{')
        pipeline = json.loads(steps + "}")
        for of_the_last_call in ("padding", "truncation", "added_tokens"):
            del pipeline[of_the_last_call]
    else:
        vocabulary = str(sorted(item for item in tokenizer.get_vocab().items() if item[1] < tokenizer.vocab_size))
    named = tokenizer.special_tokens_map.items()
    special: dict[str, Any] = {name: str(token) for name, token in named if name != _EXTRA}
    special[_EXTRA] = sorted(set(tokenizer.all_special_tokens) - set(special.values()))
    settings = {name: getattr(tokenizer, name, None) for name in _SETTINGS}
    # transformers 5 keeps these two in the pipeline alone, and 4 rebuilds the pipeline from them.
    is_added = tokenizer.backend_tokenizer.encode("a").special_tokens_mask if pipeline else []
    for name, end in {"add_bos_token": is_added[:1], "add_eos_token": is_added[-1:]}.items():
        settings[name] = end == [1] if pipeline else getattr(tokenizer, name, None)
    size = max([tokenizer.vocab_size, *(int(token_id) + 1 for token_id in added)])
    return Loaded(xxhash.xxh3_128_hexdigest(vocabulary.encode()), pipeline, added, special, settings, size)


def _write_changes(original: Loaded, trained: Loaded, run: Path, target: Path) -> None:
    """Edit the base's files, which are in `target`."""
    names = original.special.keys() | trained.special.keys()
    special = {
        name: trained.special.get(name) for name in names if trained.special.get(name) != original.special.get(name)
    }
    changes = special | {name: value for name, value in trained.settings.items() if value != original.settings[name]}
    settings = json_in(target, TOKENIZER_CONFIG)
    if _EXTRA in changes and isinstance(settings.get("extra_special_tokens"), list):
        changes["extra_special_tokens"] = changes.pop(_EXTRA)
    if trained.added != original.added and ("added_tokens_decoder" in settings or not (run / _PIPELINE).exists()):
        changes["added_tokens_decoder"] = trained.added
    edit_json(target / TOKENIZER_CONFIG, changes)
    if (target / "special_tokens_map.json").exists():
        edit_json(target / "special_tokens_map.json", special)
    if (target / "added_tokens.json").exists():
        new = {token["content"]: int(key) for key, token in trained.added.items() if key not in original.added}
        edit_json(target / "added_tokens.json", new)
    if (trained.added, trained.pipeline) != (original.added, original.pipeline):
        copy_files(run, [_PIPELINE], target)


def _for_older_readers(settings: dict[str, Any], trained: Loaded | None) -> dict[str, Any]:
    """Return a tokenizer's settings with what transformers 4 needs, and no spelling of 5 on which it raises."""
    settings = dict(settings)
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(settings.get("extra_special_tokens"), list):
        settings[_EXTRA] = settings.pop("extra_special_tokens")
    if trained and str(settings.get("tokenizer_class")).startswith(_REBUILT_BY_4):
        settings |= {name: trained.settings[name] for name in ("add_bos_token", "add_eos_token")}
    return settings
