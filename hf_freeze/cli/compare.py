"""Did it get better on your data, and what did it forget?"""

import gc
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from ..findings import Finding
from ..text import printable
from .output import EXIT_FOUND_PROBLEM, EXIT_OK, Parser, print_json, print_lines

if TYPE_CHECKING:
    from ..compare.results import Comparison, Result

_LONGEST_QUOTE = 300


def _parser() -> Parser:
    about = f"""{__doc__}
MODEL is a checkpoint, an adapter, a run's output folder or an export. FILE holds data that it did not train on; a
second one of ordinary text shows forgetting."""
    parser = Parser("compare MODEL... --data FILE... [options]", about)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL")
    parser.flag("data", nargs="+", action="extend", required=True, metavar="FILE", help="or an id on the Hub")
    parser.flag("base", metavar="MODEL", help="to compare with, if not the one that each model names")
    parser.flag("all", action="store_true", help="each checkpoint of a run's folder")
    parser.flag("plot", type=Path, metavar="FILE", help="draw those losses against the step; needs matplotlib")
    parser.flag("trust_remote_code", action="store_true", help="run the model's own code")
    return parser


def main(words: list[str], stdout: TextIO) -> int:
    """Run `hf-freeze compare`, and return its exit status."""
    options = _parser().parse_args(words)

    gc.set_threshold(100_000)  # the imports make many objects, and little garbage

    from ..compare.comparison import checkpoints_of, compare, read_data
    from ..compare.loss_plot import check_can_plot, plot_losses

    if options.plot:
        check_can_plot(options.plot)
    data = read_data(options.data)
    findings: list[Finding] = []
    wants_all = options.all or options.plot
    paths_by_run = {str(run): checkpoints_of(run, findings) if wants_all else [run] for run in options.models}
    paths = [path for paths in paths_by_run.values() for path in paths]
    comparison = compare(paths, data, options.base, options.trust_remote_code)
    comparison.findings[:0] = findings

    if options.json:
        print_json(stdout, comparison.to_dict())
    else:
        print_lines(stdout, describe(comparison))
    if options.plot and comparison.results:  # last, so that its failure loses no figure
        by_run = {
            run: [result for result in comparison.results if Path(result.model) in paths]
            for run, paths in paths_by_run.items()
        }
        plot_losses(by_run, options.plot)
    return EXIT_FOUND_PROBLEM if any(item.severity == "error" for item in comparison.findings) else EXIT_OK


def describe(comparison: "Comparison") -> list[Finding | str]:
    """Return the table, one answer of each model's beside its base's, and the findings."""
    from ..compare.results import table_rows

    results = comparison.results
    if not results:
        return list(comparison.findings)
    rows = [list(map(printable, row)) for row in table_rows(results)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = [str.ljust, str.ljust] + [str.rjust] * (len(widths) - 2)
    table = [
        "  ".join(align(cell, width) for align, cell, width in zip(aligns, row, widths, strict=True)) for row in rows
    ]
    base_of = {result.model: result.base for result in results}
    has_one_base = len(set(base_of.values())) == 1
    bases = results[0].base if has_one_base else ", ".join(f"{base} for {model}" for model, base in base_of.items())
    legend = f"The base is {printable(bases)}. A change below 0 is a gain; ± is its standard error."
    return [*table, legend, *_answers(results), *comparison.findings]


def _answers(results: list["Result"]) -> list[str]:
    """The answers to the question of the first file that has any. Models that have the same base share its lines."""
    with_answers = [result for result in results if result.shown]
    lines: list[str] = []
    heading: list[str] = []
    for result in with_answers:
        if result.shown is None or result.data != with_answers[0].data:
            continue
        own_heading = [
            f"Asked: {_quoted(result.shown.prompt, True)}",
            f"  the base: {_quoted(result.shown.base_answer)}",
        ]
        if own_heading != heading:
            heading = own_heading
            lines += ["", *heading]
        lines.append(f"  {printable(result.model)}: {_quoted(result.shown.answer)}")
    return lines


def _quoted(text: str, keeps_end: bool = False) -> str:
    """Quote a text on one line, cut to a length that can be read."""
    if len(text) > _LONGEST_QUOTE:
        text = f"...{text[-_LONGEST_QUOTE:]}" if keeps_end else f"{text[:_LONGEST_QUOTE]}..."
    return f'"{printable(text)}"'
