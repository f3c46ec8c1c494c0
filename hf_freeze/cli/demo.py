"""Fine-tune a small model in full and half frozen, side by side."""

from typing import TextIO

from ..text import size
from .output import FINE, Parser, print_result


def main(words: list[str], stdout: TextIO) -> int:
    parser = Parser("demo [options]", __doc__)
    parser.flag("tiny", action="store_true", help="a tiny random model, which needs no download")
    options = parser.parse_args(words)

    from ..demo import compare

    result = compare(options.tiny)
    full, frozen = result["full"], result["frozen"]
    rows = [
        ("", "full", f"{frozen['frozen_layers']} layers frozen"),
        (f"peak memory ({result['memory']})", size(full["peak_bytes"]), size(frozen["peak_bytes"])),
        ("step time", f"{full['step_seconds']:.2f} s", f"{frozen['step_seconds']:.2f} s"),
        ("held-out loss before", f"{full['loss_before']:.3f}", f"{frozen['loss_before']:.3f}"),
        ("held-out loss after", f"{full['loss_after']:.3f}", f"{frozen['loss_after']:.3f}"),
    ]
    lines = [f"\n{result['model']}, {result['steps']} steps on Python's documentation, on {result['device']}"]
    lines += [f"{label:36}{left:>12}{right:>20}" for label, left, right in rows]
    lines += [f"\nFrom the frozen run's model, saved, verified ({frozen['verdict']}) and reloaded:", frozen["sample"]]
    print_result(stdout, *lines, as_json={**result, "findings": []} if options.json else None)
    return FINE
