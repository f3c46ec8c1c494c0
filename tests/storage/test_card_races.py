"""The simulated card reports races, and so a test fails if one of streaming's waits is taken out."""

import pytest
import torch

from helpers import card
from helpers.streaming import ACCUMULATING, CHECKPOINTING, lora, streamed, train
from hf_freeze.storage import host_memory, layer_copy, link

pytestmark = pytest.mark.card


def test_two_streams_race_unless_one_waits_for_the_other():
    values, side = torch.ones(8, device="cuda"), torch.cuda.Stream()
    with torch.cuda.stream(side):
        values.add_(1)
    assert "add began while another stream" in card.take_race()
    torch.cuda.current_stream().wait_stream(side)
    values.sum()
    assert card.take_race() is None
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        values.add_(1)
    del values
    assert "freed while another stream" in card.take_race()


def test_the_host_cannot_use_pinned_memory_before_its_copy_has_ended():
    way = link.link_to(torch.device("cuda"))
    on_host, on_card = way.pinned_bytes(8), torch.full((8,), 3, dtype=torch.uint8, device="cuda")
    arrived = way.copy([(on_host, on_card)], after=[way.mark()])
    assert not (on_host == 3).any()
    arrived.wait()
    assert (on_host == 3).all()
    sent = way.copy([(on_card, on_host)])
    on_host.zero_()
    sent.wait()
    assert "wrote to pinned memory" in card.take_race()


def without_waiting_for_marks(monkeypatch):
    copy = link.CudaLink.copy
    monkeypatch.setattr(link.CudaLink, "copy", lambda way, copies, after=(): copy(way, copies))


REMOVED_WAITS = {
    "the card's, for a copy": lambda patch: patch.setattr(link._CudaMark, "hold_device", lambda _: None),
    "the host's, for the card": lambda patch: patch.setattr(link._CudaMark, "wait", lambda _: None),
    "a copy's, for another stream": without_waiting_for_marks,
}


@pytest.mark.parametrize("wait", [None, *REMOVED_WAITS])
def test_a_streamed_run_races_if_a_wait_is_removed(wait, monkeypatch):
    monkeypatch.setattr(host_memory, "room", lambda: 400_000)  # so that some weights are not pinned
    monkeypatch.setattr(layer_copy, "STAGING_BYTES", 4096)
    if wait:
        REMOVED_WAITS[wait](monkeypatch)
    train(lora()(), streamed(0, verify=False), **{**ACCUMULATING, "max_steps": 1}, **CHECKPOINTING)
    assert bool(card.take_race()) == bool(wait)
