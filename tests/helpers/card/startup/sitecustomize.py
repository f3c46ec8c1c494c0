"""Installs the simulated card in a process that a test has started. Python runs this file first."""

import os

if os.environ.get("CUDA_VISIBLE_DEVICES"):
    from helpers import card

    card.install(int(os.environ.get(card.CAPACITY_VARIABLE, card.DEFAULT_CAPACITY)))
