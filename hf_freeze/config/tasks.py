"""What a run trains for, as far as that changes a step's memory and time."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Task:
    """What one sample costs."""

    name: str
    sequences: int = 1  # that train: 2 for a chosen and a rejected answer
    extra_passes: int = 0  # forward passes without a graph, for each that trains
    has_reference: bool = False  # a second model, unless an adapter can be switched off instead
    shares_frozen_weights: bool = False  # with that model
    has_known_inputs: bool = True  # the model is given the batches as they are, so that they can be read ahead

    def with_precomputed_reference(self) -> "Task":
        """Return the task as it is if the reference's part is computed once, before training."""
        return replace(self, has_reference=False, extra_passes=self.extra_passes // 2)

    def sharing_frozen_weights(self) -> "Task":
        """Return the task with a reference model that holds only what trains."""
        return replace(self, shares_frozen_weights=self.has_reference)


SFT = Task("sft")
TASKS = {
    "sft": SFT,
    "pt": Task("pt"),
    "dpo": Task("dpo", sequences=2, extra_passes=1, has_reference=True),
    "ipo": Task("ipo", sequences=2, extra_passes=1, has_reference=True),
    # Both models also read a mismatched answer.
    "kto": Task("kto", extra_passes=3, has_reference=True, has_known_inputs=False),
    **{name: Task(name, sequences=2) for name in ("orpo", "simpo", "cpo", "rm", "reward")},
}
