"""A few blocks of Python's own documentation, so that the examples need no data set."""

from pydoc_data.topics import topics

MODEL = "HuggingFaceTB/SmolLM2-135M"


def documentation(tokenizer, blocks=16, length=64):
    text = topics["compound"][: blocks * length * 8]  # your text goes here
    ids = tokenizer(text)["input_ids"]
    rows = [ids[start : start + length] for start in range(0, blocks * length, length)]
    return [{"input_ids": row, "labels": row} for row in rows]
