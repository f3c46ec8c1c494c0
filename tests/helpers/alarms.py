"""What a run is told: the codes of its warnings, and of the findings that stop it."""

import re

from helpers import tiny
from hf_freeze import FreezeError


def told(action):
    """Call `action`, and return the text of each warning and of the error that ended it, if one did."""
    stopped = []
    with tiny.warned() as warnings:
        try:
            action()
        except FreezeError as error:
            stopped.append(str(error))
    return warnings + stopped


def codes_in(texts):
    """The codes of the warnings and errors in these texts."""
    return set(re.findall(r"(?:warning|error) \[([a-z0-9-]+)\]", " ".join(texts)))


def alarms(action):
    """Call `action`, and return the codes of its warnings and errors. One without a code fails the test."""
    texts = told(action)
    assert all(codes_in([text]) for text in texts), texts
    return codes_in(texts)
