"""The names of the files that loaders read beside a model's weights."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
# What a vocabulary is read from, beside tokenizer.json. llama.cpp's converter needs some that transformers 5 drops.
VOCABULARIES = """tokenizer.model tokenizer.model.v1 tokenizer.model.v3 tokenizer.model.v7 spiece.model spm.model
    sentencepiece.model sentencepiece.bpe.model source.spm target.spm vocab.json target_vocab.json vocab.txt merges.txt
    bpe.codes normalizer.json tekken.json tiktoken.model qwen.tiktoken""".split()
TOKENIZER = [TOKENIZER_CONFIG, "tokenizer.json", "special_tokens_map.json", "added_tokens.json", *VOCABULARIES]
TEMPLATES = ["chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"]
PROCESSOR = ["processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"]
LICENCES = [f"{name}{suffix}" for name in ("LICENSE", "NOTICE", "USE_POLICY") for suffix in ("", ".txt", ".md")]
SETTINGS = [GENERATION_CONFIG, TOKENIZER_CONFIG, *TEMPLATES, *PROCESSOR]  # small ones that a save may or may not write
NAMING_CODE = [CONFIG, TOKENIZER_CONFIG, *PROCESSOR]  # each may have an auto_map

# An entry of an auto_map whose code is in the folder. With "--" in it, one names another repository.
_OWN_CLASS = re.compile(r"(?P<module>\w+)\.\w+")


def settings_files(folder: Path) -> dict[Path, str]:
    """Return a digest of each of a folder's SETTINGS."""
    paths = (path for name in SETTINGS for path in folder.glob(name) if path.is_file())
    return {path: xxhash.xxh3_64_hexdigest(path.read_bytes()) for path in paths}


def own_code(settings: Mapping[str, Any]) -> list[str]:
    """Return the names of the Python files that a config's auto_map expects beside it."""
    auto_map = settings.get("auto_map") or ()
    entries: list[object] = []
    for entry in auto_map.values() if isinstance(auto_map, dict) else [auto_map]:
        entries += entry if isinstance(entry, list) else [entry]  # a tokenizer has a slow class and a fast one
    matches = (_OWN_CLASS.fullmatch(str(entry)) for entry in entries)
    return sorted({f"{match['module']}.py" for match in matches if match})
