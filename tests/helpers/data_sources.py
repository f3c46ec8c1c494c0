"""The forms in which users hold their samples. Those that run code of the user's give other samples at each read."""

import random

from torch.utils.data import Dataset, IterableDataset


def as_table(rows):
    from datasets import Dataset

    return Dataset.from_list(rows).with_format("torch")


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        yield from self.rows


class Augmenting:
    """Rolls each sample that it is given, by a seeded generator of its own, and counts them."""

    def __init__(self):
        self.chance, self.reads = random.Random(0), 0

    def __call__(self, row):
        self.reads += 1
        shift = self.chance.randrange(5)
        return {name: values.roll(shift) for name, values in row.items()}


class AugmentedDataset(Dataset):
    def __init__(self, rows):
        self.rows, self.augment = rows, Augmenting()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.augment(self.rows[index])


class AugmentedStream(IterableDataset):
    def __init__(self, rows):
        self.rows, self.augment = rows, Augmenting()

    def __iter__(self):
        return map(self.augment, self.rows)


def augmented_table(rows):
    """A datasets.Dataset with a transform, which has the attribute `augment` too."""
    import torch

    augment = Augmenting()

    def transform(batch):
        samples = [
            dict(zip(batch, map(torch.tensor, values), strict=True)) for values in zip(*batch.values(), strict=True)
        ]
        augmented = list(map(augment, samples))
        return {name: [sample[name] for sample in augmented] for name in batch}

    table = as_table(rows).with_transform(transform)
    table.augment = augment
    return table
