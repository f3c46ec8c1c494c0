"""Samples of unequal lengths, and their padding."""

import torch

from helpers import tiny


def ragged(count=8, seed=0):
    """Samples of 5 to 10 tokens, without labels."""
    samples = []
    for index, sample in enumerate(tiny.samples(count, seed=seed)):
        length = 5 + index % 6
        samples.append({"input_ids": sample["input_ids"][:length]})
    return samples


def padding(side="right", score_padding=False):
    """A collator that pads with token 0. With `score_padding`, the padding counts in the loss."""

    def collate(batch):
        rows = [sample["input_ids"] for sample in batch]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
        is_padding = ids == 0
        labels = ids if score_padding else ids.masked_fill(is_padding, -100)
        return {"input_ids": ids, "attention_mask": (~is_padding).long(), "labels": labels}

    return collate
