"""A model's loss on each sample, and its KL from a base that has been scored before."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch.nn.utils.rnn import pad_sequence

from ..data.files.text_format import Encoded
from .head_output import Head, hidden_states
from .placed_model import PlacedModel

_LOGITS_AT_A_TIME = 2**22


@dataclass
class Scores:
    """Sums over the scored tokens of each sample."""

    tokens: list[int]
    losses: list[float]
    kl: float | None = None  # over all samples
    # Of a base, to make its predictions again: the head, and its input at each sample's scored tokens, on the host.
    head: Head | None = None
    hidden: dict[int, torch.Tensor] = field(default_factory=dict)

    @property
    def loss(self) -> float:
        """The mean over all scored tokens."""
        return sum(self.losses) / sum(self.tokens)

    def deviations(self) -> list[float]:
        """What each sample adds to the error of `loss`."""
        loss, total = self.loss, sum(self.tokens)
        return [(own - loss * tokens) / total for own, tokens in zip(self.losses, self.tokens, strict=True)]


def standard_error(model: Scores, base: Scores) -> float | None:
    """Return that of the difference between two losses on the same samples. None for a single sample."""
    count = len(model.tokens)
    if count < 2:
        return None
    differences = [ours - theirs for ours, theirs in zip(model.deviations(), base.deviations(), strict=True)]
    return math.sqrt(count / (count - 1) * sum(difference * difference for difference in differences))


def score(
    model: PlacedModel, samples: Sequence[Encoded], advance: Callable[[int], object], base: Scores | None, is_base: bool
) -> Scores:
    """Score the samples. With `base`, which has the same tokens, also find the KL from that."""
    scores = Scores([len(sample.scored) for sample in samples], [0.0] * len(samples))
    kl = 0.0
    for batch in _batches(samples, model.tokens_per_batch):
        # Padding comes last, where a causal model's earlier tokens do not see it.
        ids = pad_sequence([torch.tensor(samples[index].ids) for index in batch], batch_first=True).to(model.device)
        hidden, head = hidden_states(model.module, ids)
        for row, index in enumerate(batch):
            places = torch.tensor(samples[index].scored, device=model.device)
            before, targets = hidden[row, places - 1], ids[row, places]
            for chunk in _chunks(len(places), head.width):
                predicted = head.log_probabilities(before[chunk])
                scores.losses[index] -= predicted.gather(1, targets[chunk, None]).sum().item()
                if base and base.head:
                    expected = base.head.log_probabilities(base.hidden[index][chunk].to(model.device))
                    kl += _kl(expected, predicted)
            if is_base:
                scores.hidden[index], scores.head = before.cpu(), head
        advance(len(batch))
    scores.kl = kl / sum(scores.tokens) if base else None
    return scores


def _kl(expected: torch.Tensor, predicted: torch.Tensor) -> float:
    """Add up KL(expected, predicted) over the rows. Both are log-probabilities, and both are used up."""
    predicted.neg_().add_(expected)
    return float(torch.dot(expected.exp_().flatten(), predicted.flatten()))


def _batches(samples: Sequence[Encoded], most_tokens: int) -> Iterator[list[int]]:
    """Yield the samples' indices in groups of like length, the longest first."""
    waiting = sorted(range(len(samples)), key=lambda index: -len(samples[index].ids))
    while waiting:
        size = max(1, most_tokens // len(samples[waiting[0]].ids))
        yield waiting[:size]
        waiting = waiting[size:]


def _chunks(rows: int, width: int) -> Iterator[slice]:
    size = max(32, _LOGITS_AT_A_TIME // width)
    return (slice(start, start + size) for start in range(0, rows, size))
