"""Fine-tune a small model in full, half frozen and with spaced layers, side by side."""

from typing import TextIO

from ..text import count, size
from .output import FINE, Parser, print_result


def main(words: list[str], stdout: TextIO) -> int:
    parser = Parser("demo [options]", __doc__)
    parser.flag("tiny", action="store_true", help="a tiny random model, which needs no download")
    options = parser.parse_args(words)

    from ..demo import compare

    result = compare(options.tiny)
    frozen, spaced = result["frozen"], result["spaced"]
    runs = (result["full"], frozen, spaced)
    first = [f"{run['frozen_layers']} layers frozen" for run in runs]
    rows = [
        ("", "full", first[1], f"{first[2]}, train_every={spaced['train_every']}"),
        ("trainable parameters", *(count(run["trainable_parameters"]) for run in runs)),
        (f"peak memory ({result['memory']})", *(size(run["peak_bytes"]) for run in runs)),
        ("step time", *(f"{run['step_seconds']:.2f} s" for run in runs)),
        *((f"held-out loss {when}", *(f"{run[f'loss_{when}']:.3f}" for run in runs)) for when in ("before", "after")),
    ]
    lines = [f"\n{result['model']}, {result['steps']} steps on Python's documentation, on {result['device']}"]
    lines += ["{:28}{:>10}{:>20}{:>34}".format(*row) for row in rows]
    lines += [f"\nFrom the frozen run's model, saved, verified ({frozen['verdict']}) and reloaded:", frozen["sample"]]
    print_result(stdout, *lines, as_json={**result, "findings": []} if options.json else None)
    return FINE
