"""Whether a sound save will also serve well: its template, stop tokens, processor and code, and its base."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...config.values import token_ids
from ...findings import Finding
from ...models.adapters import base_model_name
from ...text import some
from ..files.loader_files import CONFIG, NAMING_CODE, PROCESSOR, TOKENIZER_CONFIG, own_code
from ..files.stored_tensors import StoredTensor, json_in

_LORA_MATRIX = re.compile(r"(?P<module>.*)\.lora_(?P<half>[AB])\.weight")
_FLOATS = ("F32", "BF16", "F16")
_FROM_THE_BASE = "Copy the files from the base, or let `hf-freeze export` do that."


@dataclass(frozen=True)
class Saved:
    """A saved model or adapter: its folder, and the headers of its tensors."""

    folder: Path
    tensors: Mapping[str, StoredTensor]
    is_adapter: bool = False

    def json(self, name: str) -> dict[str, Any]:
        """One of its JSON files. One that is absent or damaged, which other checks report, is empty."""
        return json_in(self.folder, name)

    @property
    def has_chat_template(self) -> bool:
        return any(self.folder.glob("chat_template*")) or bool(self.json("tokenizer_config.json").get("chat_template"))

    @property
    def has_processor(self) -> bool:
        return any((self.folder / name).exists() for name in PROCESSOR)

    @property
    def stop_ids(self) -> set[int]:
        """The tokens at which its generation stops."""
        config = self.json("generation_config.json") or self.json("config.json")
        ids = config.get("eos_token_id")
        return token_ids(ids)

    def tokenizers_end_token(self) -> tuple[str, int] | None:
        """The text and the id of its tokenizer's end token, or None if its files do not say."""
        settings = self.json("tokenizer_config.json")
        text = settings.get("eos_token")
        text = text.get("content") if isinstance(text, dict) else text
        if not isinstance(text, str):
            return None
        # Entries of another form are the loader's to refuse.
        with suppress(AttributeError, KeyError, TypeError, ValueError):
            by_id = settings.get("added_tokens_decoder") or {}
            entries = [{**entry, "id": token} for token, entry in by_id.items()]
            for entry in entries or self.json("tokenizer.json")["added_tokens"]:
                if entry["content"] == text:
                    return text, int(entry["id"])
        return None


def lost_template(save: Saved, base: Saved | None) -> Iterator[Finding]:
    """The save has a tokenizer without the base's chat template."""
    has_tokenizer = (save.folder / "tokenizer_config.json").exists()
    if base and has_tokenizer and base.has_chat_template and not save.has_chat_template:
        message = "The base model has a chat template, and the tokenizer that is saved here has none."
        fix = "Save the tokenizer that you trained with into this folder, or copy the base's chat_template.jinja."
        yield Finding("lost-template", "warning", message, fix, str(save.folder))


def lost_stop_token(save: Saved, base: Saved | None) -> Iterator[Finding]:
    """Generation will not stop at the tokenizer's end token, or stops at only some of the base's."""
    generates = any((model.folder / "generation_config.json").exists() for model in (save, base) if model)
    if save.is_adapter or not generates or not save.stop_ids:
        return
    end_token = save.tokenizers_end_token()
    if end_token and end_token[1] not in save.stop_ids:
        lost, reason = {end_token[1]}, f"the tokenizer's end token {end_token[0]!r}"
    elif base and save.stop_ids < base.stop_ids:
        lost, reason = base.stop_ids - save.stop_ids, "where the base model's does"
    else:
        return
    message = f"Generation will not stop at {some(sorted(lost))}, {reason}."
    fix = f"Set eos_token_id in generation_config.json to {sorted(save.stop_ids | lost)}."
    yield Finding("lost-stop-token", "warning", message, fix, str(save.folder))


def adapter_misfit(save: Saved, base: Saved | None) -> Iterator[Finding]:
    """An adapter's tensors have shapes that its base's do not have, as after the embedding was resized."""
    if not save.is_adapter or base is None:
        return
    misfits = {}
    for key, tensor in save.tensors.items():
        lora = _LORA_MATRIX.fullmatch(base_model_name(key))
        original = base.tensors.get(f"{lora['module']}.weight" if lora else base_model_name(key))
        if original is None or original.dtype not in _FLOATS or original.shape[1:] == (1,):
            continue  # it is new, renamed or packed
        if lora and len(tensor.shape) == len(original.shape) == 2:
            # Some models store a linear layer transposed.
            fits = tensor.shape[1 if lora["half"] == "A" else 0] in original.shape
        else:
            fits = bool(lora) or tuple(tensor.shape) == tuple(original.shape)
        if not fits:
            misfits[key] = f"{key} is {list(tensor.shape)}, and the base's weight {list(original.shape)}"
    if misfits:
        message = f"The adapter will not load on the base model as it is: {some(misfits.values(), 1)}."
        fix = "If you added tokens, call resize_token_embeddings() on the base first. Otherwise this is another base."
        yield Finding("adapter-misfit", "warning", message, fix, str(save.folder))


def lost_code(save: Saved, _base: Saved | None) -> Iterator[Finding]:
    """A config names code of the model's own that is not beside it, as transformers 4.57 may save it."""
    named = [file for config in NAMING_CODE for file in own_code(save.json(config))]
    missing = [file for file in dict.fromkeys(named) if not (save.folder / file).exists()]
    if missing:
        message = f"The save's auto_map names {some(missing)}, which is not here, so its own class will not load."
        yield Finding("lost-code", "warning", message, _FROM_THE_BASE, str(save.folder))


def lost_processor(save: Saved, base: Saved | None) -> Iterator[Finding]:
    """The save has a tokenizer, but not the base's processor of pictures or sound, which its model still needs."""
    if base is None or save.is_adapter or not (save.folder / TOKENIZER_CONFIG).exists():
        return
    is_same_kind = save.json(CONFIG).get("model_type") == base.json(CONFIG).get("model_type")
    if is_same_kind and base.has_processor and not save.has_processor:
        message = "The base model has a processor, and only a tokenizer is saved here, so AutoProcessor will fail."
        fix = f"Give Trainer the processor as its processing_class. {_FROM_THE_BASE}"
        yield Finding("lost-processor", "warning", message, fix, str(save.folder))


RULES: list[Callable[[Saved, Saved | None], Iterator[Finding]]] = [
    lost_template,
    lost_stop_token,
    adapter_misfit,
    lost_code,
    lost_processor,
]


def check_serving(save: Saved, base: Saved | None) -> list[Finding]:
    """The findings of every rule. `base` is the model that it was tuned from, if that is known."""
    return [finding for rule in RULES for finding in rule(save, base)]
