"""Fine-tune a small model in full, half frozen and with spaced layers, side by side."""

from typing import Any, TextIO

from ..text import count, size
from .output import EXIT_OK, Parser, print_json, print_lines


def main(words: list[str], stdout: TextIO) -> int:
    """Run `hf-freeze demo`, and return its exit status."""
    parser = Parser("demo [options]", __doc__)
    parser.flag("tiny", action="store_true", help="a tiny random model, which needs no download")
    options = parser.parse_args(words)

    from ..demo import compare

    result = compare(options.tiny)
    if options.json:
        print_json(stdout, {**result, "findings": []})
    else:
        print_lines(stdout, _describe(result))
    return EXIT_OK


def _describe(result: dict[str, Any]) -> list[str]:
    """The lines of a table with one column for each run, followed by text that the frozen run's model generated."""
    full, frozen, spaced = result["full"], result["frozen"], result["spaced"]
    labels = [
        "",
        "trainable parameters",
        f"peak memory ({result['memory']})",
        "step time",
        "held-out loss before",
        "held-out loss after",
    ]
    columns = [
        _column("full", full),
        _column(f"{frozen['frozen_layers']} layers frozen", frozen),
        _column(f"{spaced['frozen_layers']} layers frozen, train_every={spaced['train_every']}", spaced),
    ]
    lines = [f"\n{result['model']}, {result['steps']} steps on Python's documentation, on {result['device']}"]
    for row in zip(labels, *columns, strict=True):
        lines.append("{:28}{:>10}{:>20}{:>34}".format(*row))
    lines.append(f"\nFrom the frozen run's model, saved, verified ({frozen['verdict']}) and reloaded:")
    lines.append(frozen["sample"])
    return lines


def _column(heading: str, run: dict[str, Any]) -> list[str]:
    """One run's cells, in the order of the table's rows."""
    return [
        heading,
        count(run["trainable_parameters"]),
        size(run["peak_bytes"]),
        f"{run['step_seconds']:.2f} s",
        f"{run['loss_before']:.3f}",
        f"{run['loss_after']:.3f}",
    ]
