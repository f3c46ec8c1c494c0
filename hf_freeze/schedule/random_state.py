"""The state of torch's random generators: the host's, and one device's."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch


@dataclass(frozen=True, eq=False)
class RandomState:
    """The generators as they were at one moment. As a context, it puts them back so on leaving."""

    device: torch.device
    of_host: torch.Tensor
    of_device: torch.Tensor | None  # None if the device is the host

    @classmethod
    def now(cls, device: torch.device) -> "RandomState":
        of_device = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
        return cls(device, torch.get_rng_state(), of_device)

    def is_current(self) -> bool:
        """Whether no random number has been drawn since."""
        now = self.now(self.device)
        if self.of_device is not None and now.of_device is not None and not torch.equal(self.of_device, now.of_device):
            return False
        return torch.equal(self.of_host, now.of_host)

    def restore(self) -> None:
        torch.set_rng_state(self.of_host)
        if self.of_device is not None:
            torch.get_device_module(self.device).set_rng_state(self.of_device, self.device)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.restore()


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """A context in which random numbers come from this seed. Afterwards the generators are as they were."""
    with RandomState.now(device):
        # Not torch.manual_seed, which would seed every other device too.
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)
        yield
