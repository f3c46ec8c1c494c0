"""The model card. It is made of numbers and of names that pass a pattern, so no path or secret can get into it."""

import json
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData

from ..checkpoints.base_samples import evenly_picked
from ..checkpoints.saved_arguments import saved_arguments
from ..findings import Finding
from .movement import describe_parts

CARD = "README.md"
_OUR_MARK = "<!-- Written by hf-freeze export. Delete this line, and a later export will keep the card as it is. -->"
_TRAINING_HEADING = "## Training"
_SETTINGS = """learning_rate lr_scheduler_type warmup_steps warmup_ratio optim weight_decay per_device_train_batch_size
    gradient_accumulation_steps num_train_epochs max_length bf16 fp16 seed""".split()
_PLAIN_WORD = re.compile(r"[a-z][a-z0-9_]{0,30}")
_PLAIN_PATH = re.compile(r"[\w., -]+")
_MOST_LOSSES = 10
# What the cards of peft, Trainer and TRL say until someone has worked on them, and at least how often.
_SIGNS_OF_A_GENERATED_CARD = {
    _OUR_MARK: 1,
    "[More Information Needed]": 39,
    "More information needed": 3,
    "It has been trained using [TRL]": 1,
}


@dataclass(frozen=True)
class Facts:
    """What a card says."""

    name: str  # of the export's folder
    model_class: str
    base_id: str | None  # on the Hub
    is_adapter: bool
    vocabulary_size: int | None  # that an adapter's base has to be resized to
    lora: dict[str, Any]  # the settings of an adapter that trained
    trained_parts: Sequence[str]
    state: dict[str, Any]  # Trainer's


def write_card(target: Path, folders: Sequence[Path], facts: Facts) -> Iterator[Finding]:
    """Copy the user's own card from one of the folders, or else write one. The first is the checkpoint."""
    texts = {
        folder / CARD: (folder / CARD).read_text("utf-8", "replace") for folder in folders if (folder / CARD).is_file()
    }
    for path, text in texts.items():
        if not any(text.count(sign) >= times for sign, times in _SIGNS_OF_A_GENERATED_CARD.items()):
            shutil.copyfile(path, target / CARD)
            yield Finding("card", "note", f"Your own {path} is the export's model card, as it is.")
            return
    earlier = next((text for text in texts.values() if _OUR_MARK in text), "")
    # An export that is exported again has only its card to say how it was trained.
    training = _training(saved_arguments(folders[0]), facts) or earlier.partition(_TRAINING_HEADING)[2].strip()
    data = ModelCardData(
        base_model=facts.base_id,
        library_name="peft" if facts.is_adapter else "transformers",
        pipeline_tag="text-generation" if _is_causal(facts) else None,
        tags=["hf_freeze"],
    )
    sections = [_OUR_MARK, f"# {_plain(facts.name)}", _introduction(facts), "## Use", _loading_code(facts)]
    if training:
        sections += [_TRAINING_HEADING, training]
    ModelCard(f"---\n{data.to_yaml()}\n---\n\n" + "\n\n".join(sections) + "\n").save(target / CARD)


def _plain(text: str) -> str:
    return text if _PLAIN_PATH.fullmatch(text) else "model"


def _is_causal(facts: Facts) -> bool:
    return facts.model_class.endswith(("ForCausalLM", "LMHeadModel"))


def _introduction(facts: Facts) -> str:
    base = (
        f"[{facts.base_id}](https://huggingface.co/{facts.base_id})"
        if facts.base_id
        else "a model that is not on the Hub"
    )
    text = f"An adapter that holds a fine-tune of {base}." if facts.is_adapter else f"A fine-tune of {base}."
    if facts.trained_parts:
        text += f" What trained: {'; '.join(f'`{_plain(part)}`' for part in describe_parts(facts.trained_parts))}."
    return text


def _loading_code(facts: Facts) -> str:
    loader = "AutoModelForCausalLM" if _is_causal(facts) else facts.model_class
    lines = [f"from transformers import {loader}, AutoTokenizer", ""]
    lines.append(f"name = {json.dumps(_plain(facts.name))}  # this folder, or its id on the Hub")
    if facts.is_adapter:
        lines.insert(0, "from peft import PeftModel")
        lines.append(f"base = {loader}.from_pretrained({json.dumps(facts.base_id or 'BASE_MODEL')})")
        if facts.vocabulary_size:
            lines.append(f"base.resize_token_embeddings({facts.vocabulary_size})")
        lines.append("model = PeftModel.from_pretrained(base, name)")
    else:
        lines.append(f"model = {loader}.from_pretrained(name)")
    lines.append("tokenizer = AutoTokenizer.from_pretrained(name)")
    return "\n".join(["```python", *lines, "```"])


def _training(arguments: dict[str, Any], facts: Facts) -> str:
    """Return tables of the settings and the losses, or nothing if the checkpoint holds neither."""
    settings = {name: arguments.get(name) for name in _SETTINGS} | {"steps": facts.state.get("global_step")}
    if any(value is not None for value in settings.values()):
        settings |= {f"LoRA's {name}": facts.lora.get(name) for name in ("r", "lora_alpha", "use_rslora", "use_dora")}
    rows = [f"| {name} | {value} |" for name, value in settings.items() if value and _is_safe(value)]
    tables = ["\n".join(["| Setting | Value |", "|---|---|", *rows])] if rows else []
    losses = _losses_by_step(facts.state)
    steps = sorted(losses)
    shown = {*evenly_picked(steps, _MOST_LOSSES - 1), *steps[-1:]}
    rows = [
        f"| {step} | {losses[step].get('loss', '')} | {losses[step].get('eval_loss', '')} |" for step in sorted(shown)
    ]
    if rows:
        tables.append("\n".join(["| Step | Training loss | Validation loss |", "|---|---|---|", *rows]))
    return "\n\n".join(tables)


def _is_safe(value: object) -> bool:
    return isinstance(value, (int, float)) or (isinstance(value, str) and bool(_PLAIN_WORD.fullmatch(value)))


def _losses_by_step(state: dict[str, Any]) -> dict[int, dict[str, str]]:
    history = state.get("log_history")
    losses: dict[int, dict[str, str]] = {}
    for entry in history if isinstance(history, list) else []:
        for kind in ("loss", "eval_loss"):
            if (
                isinstance(entry, dict)
                and isinstance(entry.get("step"), int)
                and isinstance(entry.get(kind), (int, float))
            ):
                losses.setdefault(entry["step"], {})[kind] = f"{entry[kind]:.4g}"
    return losses
