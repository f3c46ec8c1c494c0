"""Samples of unequal lengths, and their padding."""

import torch

from helpers import tiny


def ragged(count=8, seed=0):
    rows = [sample["input_ids"][: 5 + index % 6] for index, sample in enumerate(tiny.samples(count, seed=seed))]
    return [{"input_ids": row} for row in rows]


def padding(side="right", score_padding=False):
    def collate(batch):
        ids = torch.nn.utils.rnn.pad_sequence([sample["input_ids"] for sample in batch], True, padding_side=side)
        return {
            "input_ids": ids,
            "attention_mask": (ids != 0).long(),
            "labels": ids if score_padding else ids.masked_fill(ids == 0, -100),
        }

    return collate
