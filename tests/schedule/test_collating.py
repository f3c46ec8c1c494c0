"""Working out how a collator pads from the batches that it has made."""

import random

import pytest
import torch

from hf_freeze.data.collating import are_same_tokens, collate_like, tokens_of


def drawn_collator(chance):
    side, pad_id, longest = chance.choice(["left", "right"]), chance.choice([0, 2, 999]), chance.choice([20, 99])
    multiple, with_positions = chance.choice([1, 8, 64]), chance.random() < 0.5

    def pad(values, width, filler):
        gap = [filler] * (width - len(values))
        return [*values, *gap] if side == "right" else [*gap, *values]

    def collate(rows):
        cut = [row["input_ids"][:longest] for row in rows]
        width = max(map(len, cut))
        width += -width % multiple if longest == 99 else 0
        batch = {
            "input_ids": torch.tensor([pad(ids, width, pad_id) for ids in cut]),
            "attention_mask": torch.tensor([pad([True] * len(ids), width, False) for ids in cut]),
            "teacher": torch.zeros(len(rows), width, 5),
        }
        if with_positions:
            batch["position_ids"] = torch.tensor([pad(range(len(ids)), width, 0) for ids in cut])
        return batch

    return collate


def drawn_rows(chance, count):
    return [{"input_ids": [chance.randint(3, 90) for _ in range(chance.randint(1, 30))]} for _ in range(count)]


@pytest.mark.parametrize("seed", range(40))
def test_any_usual_padding_is_learnt_after_a_few_wrong_guesses(seed):
    chance = random.Random(seed)
    collator, batch_size = drawn_collator(chance), chance.choice([1, 2, 5])
    examples, guess = [], None
    for _ in range(30):
        rows = drawn_rows(chance, batch_size)
        real = tokens_of(collator(rows))
        if not (guess and are_same_tokens(guess(rows), real)):
            examples.append((rows, real))
            guess = collate_like(collator, examples)
    assert len(examples) <= 4 and "teacher" not in real


@pytest.mark.parametrize(
    "rows", [[{"text": "no tokens"}], ["no tokens"], [{"input_ids": [5, 6, 7]}], [{"input_ids": [7, 6]}] * 2]
)
def test_a_collator_that_does_more_than_pad_is_not_imitated(rows):
    assert collate_like(lambda _: pytest.fail("called"), [(rows, {"input_ids": torch.tensor([[7, 6, 5]])})]) is None
