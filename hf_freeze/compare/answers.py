"""A few greedy answers of a model, and whether they stop."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..config.values import token_ids
from ..data.files.text_format import Encoded
from ..models.meta import without_upstream_logs
from .placed_model import PlacedModel
from .saved_model import SavedModel

_QUESTIONS = 8
_SPARE_TOKENS, _MOST_NEW_TOKENS = 32, 512


class Answer(NamedTuple):
    text: str
    has_stopped: bool


class Questions(NamedTuple):
    prompts: list[list[int]]
    most_new_tokens: int


def questions_in(samples: Sequence[Encoded]) -> Questions:
    """Return the first few prompts, with room for twice the longest of their true answers."""
    longest = max(sample.first_answer_length for sample in samples[:_QUESTIONS])
    prompts = [sample.ids[: sample.scored[0]] for sample in samples[:_QUESTIONS]]
    return Questions(prompts, min(_MOST_NEW_TOKENS, 2 * longest + _SPARE_TOKENS))


def generate(model: PlacedModel, saved: SavedModel, questions: Questions) -> list[Answer]:
    """Answer each prompt. An answer stops where the saved generation config says, as it would in a server."""
    longest = saved.text.longest_sequence or 2**30
    # A batch has only as much room as its longest prompt leaves, so those that leave too little go apart.
    places_by_room: dict[int, list[int]] = {}
    for place, prompt in enumerate(questions.prompts):
        places_by_room.setdefault(min(questions.most_new_tokens, max(1, longest - len(prompt))), []).append(place)
    answers: dict[int, Answer] = {}
    for room, places in places_by_room.items():
        batch = [questions.prompts[place] for place in places]
        answers.update(zip(places, _generate_batch(model, saved, batch, room), strict=True))
    return [answers[place] for place in range(len(answers))]


def _generate_batch(model: PlacedModel, saved: SavedModel, prompts: list[list[int]], room: int) -> list[Answer]:
    from transformers import GenerationConfig

    tokenizer, stop_ids = saved.text.tokenizer, sorted(token_ids(saved.generation.get("eos_token_id")))
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]).to(ids)

    settings = GenerationConfig(max_new_tokens=room, eos_token_id=stop_ids or None, pad_token_id=0, use_cache=True)
    inner = model.module.get_base_model() if hasattr(model.module, "get_base_model") else model.module
    inner.generation_config = settings  # or its own would fill in sampling and penalties
    with without_upstream_logs():
        written = model.module.generate(input_ids=ids, attention_mask=mask)[:, width:].tolist()
    answers = []
    for tokens in written:
        end = next((place for place, token in enumerate(tokens) if token in stop_ids), None)
        answers.append(Answer(tokenizer.decode(tokens[:end]), has_stopped=end is not None))
    return answers
