"""Tensors of the host that visit the device a group at a time, with the copies both ways beside the computing."""

from collections.abc import Callable, Hashable, Mapping, Sequence

import torch

from ..storage.link import Copy, Link, Mark

GROUPS_IN_TRANSIT = 3  # one arrives, one is worked on, and one leaves


class Visit:
    """One group's copies on the device, by the group's own keys."""

    def __init__(self, group: Mapping[Hashable, torch.Tensor], link: Link) -> None:
        """Start the copies."""
        self.on_device = {key: torch.empty(t.shape, dtype=t.dtype, device=link.device) for key, t in group.items()}
        copies = [(self.on_device[key], tensor.detach()) for key, tensor in group.items()]
        # Kernels in the queue may still use the memory that was just allocated.
        self.arrived = link.copy(copies, after=[link.mark()]) if copies else Mark()
        self.going_back: list[Copy] = []
        self.left = Mark()

    def send_back(self, home: torch.Tensor, value: torch.Tensor) -> None:
        """Have a tensor of the device copied into a contiguous one of the host, when the work on this group is done."""
        self.going_back.append((home.detach(), value.detach().contiguous()))
        torch.autograd.graph.increment_version(home)  # a CPU's link copies behind torch's back


def visit_in_turn(
    groups: Sequence[Mapping[Hashable, torch.Tensor]], link: Link, work: Callable[[int, Visit], None]
) -> None:
    """Call `work` with each group's index and its visit. Returns when the host has all that was sent back."""
    visits: list[Visit] = []
    try:
        for index in range(len(groups)):
            visits += [Visit(group, link) for group in groups[len(visits) : index + 2]]  # this one and the next
            visit = visits[index]
            with link.waits.waiting():
                visit.arrived.hold_device()
            work(index, visit)
            visit.on_device.clear()
            if visit.going_back:
                visit.left = link.copy(visit.going_back, after=[link.mark()])
            if index:
                with link.waits.waiting():
                    visits[index - 1].left.hold_device()  # before its tensors are freed
                visits[index - 1].going_back.clear()
    finally:
        for visit in visits:
            visit.arrived.wait()
            visit.left.wait()
