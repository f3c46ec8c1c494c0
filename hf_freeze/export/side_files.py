"""The files beside the weights: the config, the generation config, and the tokenizer with its chat template."""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..checkpoints.serving import Saved
from ..findings import Finding

_TOKENIZER = (
    "tokenizer*",
    "vocab*",
    "merges.txt",
    "*.model",
    "*.spm",
    "*.tiktoken",
    "tekken.json",
    "special_tokens_map.json",
    "added_tokens.json",
)
_SIGNS_OF_A_TOKENIZER = "tokenizer_config.json tokenizer.json tokenizer.model spiece.model vocab.json vocab.txt".split()
_TEMPLATES = ("chat_template*", "additional_chat_templates/*")
_PROCESSORS = ("*processor_config.json",)
_LICENCES = ("LICENSE*", "NOTICE*", "USE_POLICY*")
_OWN_CODE = ("configuration_*.py", "modeling_*.py", "tokenization_*.py", "*processing_*.py")
CARRIED_FILES = [*_TOKENIZER, *_TEMPLATES, *_PROCESSORS, *_LICENCES, "*.py"]
_TOKEN_IDS = ("bos_token_id", "pad_token_id", "decoder_start_token_id", "forced_bos_token_id", "forced_eos_token_id")
_GENERATION_CONFIG = "generation_config.json"


def copy_tokenizer(target: Path, folders: Sequence[Path]) -> Iterator[Finding]:
    """Copy the tokenizer and the processor, each from the first of the folders that has one."""
    with_one = [folder for folder in folders if any((folder / name).exists() for name in _SIGNS_OF_A_TOKENIZER)]
    home = _copy_from_first(target, with_one, _TOKENIZER)
    for folder in reversed(folders):  # a processor has several files, of which a run may have saved only some
        _copy_from_first(target, [folder], _PROCESSORS)
    if home is None:
        message = "No tokenizer was saved with the model, and no base has one, so the export has none."
        yield Finding("no-tokenizer", "warning", message, "Give --base, or save your tokenizer into the export.")
        return
    with_template = next((folder for folder in (home, *folders) if Saved(folder, {}).has_chat_template), home)
    is_copied = _copy_from_first(target, [with_template], _TEMPLATES)
    if with_template != home:
        template = Saved(with_template, {}).json("tokenizer_config.json").get("chat_template")
        if not is_copied:
            _edit_json(target / "tokenizer_config.json", {"chat_template": template})
        yield Finding(
            "lost-template", "note", f"The saved tokenizer has no chat template, so it got {with_template}'s."
        )


def copy_model_files(target: Path, folders: Sequence[Path]) -> None:
    """Copy the generation config, the licence and the model's own code, each from the first folder that has it."""
    from transformers.dynamic_module_utils import get_relative_import_files

    copy_generation_config(target, folders)
    _copy_from_first(target, folders, _LICENCES)
    for folder in reversed(folders):  # a save has only some of its base's code
        for module in {path for pattern in _OWN_CODE for path in folder.glob(pattern)}:
            files = [module]
            with suppress(FileNotFoundError):  # it is not loadable from here either
                files += map(Path, get_relative_import_files(module))
            for file in files:
                shutil.copyfile(file, target / file.name)


def copy_generation_config(target: Path, folders: Sequence[Path]) -> None:
    """Copy the generation config of the first folder that has one."""
    _copy_from_first(target, folders, [_GENERATION_CONFIG])


def _copy_from_first(target: Path, folders: Sequence[Path], patterns: Sequence[str]) -> Path | None:
    """Copy the matching files of the first folder that has any, and return that folder."""
    for folder in folders:
        files = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
        for path in files:
            copy = target / path.relative_to(folder)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
        if files:
            return folder
    return None


def write_config(target: Path, source: Path, changes: Mapping[str, Any], keeps_quantization: bool) -> None:
    """Write the config of the folder `source`. `changes` may have a dtype, a vocab_size and an untying."""
    config = Saved(source, {}).json("config.json")
    inner_configs = [value for key, value in config.items() if key.endswith("_config") and isinstance(value, dict)]
    text_config = config.get("text_config") or config
    for part in (config, *inner_configs):
        part.pop("_name_or_path", None)
        if not keeps_quantization:
            part.pop("quantization_config", None)
        for key in part.keys() & {"dtype", "torch_dtype"}:
            part[key] = changes.get("dtype", part[key])
        if part.get("use_cache") is False:
            part["use_cache"] = True  # Trainer turns it off, and generating is slow without it
    if "dtype" in changes and "torch_dtype" not in config:
        config["dtype"] = changes["dtype"]
    if "vocab_size" in changes:
        text_config["vocab_size"] = changes["vocab_size"]
    if "tie_word_embeddings" in changes:
        config["tie_word_embeddings"] = text_config["tie_word_embeddings"] = False
    _write_json(target / "config.json", config)


def mend_generation_config(target: Path) -> Iterator[Finding]:
    """Make generation use its cache, and stop at the tokenizer's end token. An adapter's save does not keep that."""
    saved, path = Saved(target, {}), target / _GENERATION_CONFIG
    if saved.json(_GENERATION_CONFIG).get("use_cache") is False:
        _edit_json(path, {"use_cache": True})
    end_token = saved.tokenizers_end_token()
    if end_token and saved.stop_ids and end_token[1] not in saved.stop_ids:
        stop_ids = sorted(saved.stop_ids)
        if not path.exists():  # a new one hides the tokens that config.json names
            _write_json(path, {key: token for key, token in saved.json("config.json").items() if key in _TOKEN_IDS})
        _edit_json(path, {"eos_token_id": [end_token[1], *stop_ids]})
        yield Finding("lost-stop-token", "note", f"Generation now also stops at the tokenizer's {end_token[0]!r}.")


def _edit_json(path: Path, changes: Mapping[str, Any]) -> None:
    _write_json(path, {**Saved(path.parent, {}).json(path.name), **changes})


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", "utf-8")
