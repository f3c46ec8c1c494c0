"""Turn a checkpoint or an adapter into a folder to serve or share."""

import gc
from dataclasses import asdict, fields, replace
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from ..config.parsing import dtype_name
from ..findings import Finding
from ..text import printable
from . import compare
from .output import EXIT_OK, Parser, print_json, print_lines

if TYPE_CHECKING:
    from ..export.export_request import Report

_DTYPES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}
_LAYERS_IN_A_LINE = 8


def _parser() -> Parser:
    about = f"{__doc__}\nCHECKPOINT is a checkpoint, a LoRA adapter, or a run's output folder. OUT is new or empty."
    parser = Parser("export CHECKPOINT OUT [options]", about)
    parser.add_argument("checkpoint", type=Path, metavar="CHECKPOINT")
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.flag("changes_only", action="store_true", help="write just what trained, as a peft adapter")
    parser.flag("base", metavar="MODEL", help="the model that it was tuned from, if not the one that it names")
    parser.flag("dtype", type=dtype_name, choices=list(_DTYPES), help="of the weights (default: the base's)")
    rounding_help = "of an update to 16 bits (default: stochastic wherever nearest, as peft rounds, would lose some)"
    parser.flag("rounding", choices=["stochastic", "nearest"], help=rounding_help)
    qlora_help = "for QLoRA: the 4-bit weights that it trained on (the default), or those that they were made from"
    parser.flag("merge_into", choices=["dequantized", "original"], help=qlora_help)
    data_help = "compare it with its base on this data, and put the result on its card"
    parser.flag("data", nargs="+", action="extend", default=[], metavar="FILE", help=data_help)
    parser.flag("trust_remote_code", action="store_true", help="run the model's own code, or the checkpoint's")
    return parser


def main(words: list[str], stdout: TextIO) -> int:
    """Run `hf-freeze export`, and return its exit status."""
    options = _parser().parse_args(words)

    gc.set_threshold(100_000)  # the imports make many objects, and little garbage

    import torch

    from ..export.export import export
    from ..export.export_request import Request

    torch.set_num_threads(max(1, torch.get_num_threads() - 1))  # the writing needs a core
    given = {field.name: getattr(options, field.name) for field in fields(Request)}
    given["dtype"] = _DTYPES.get(options.dtype)
    given["data"] = tuple(options.data)
    request = Request(**given)
    judge = None
    if request.data:
        from ..compare.export_judge import ExportJudge

        judge = ExportJudge(request)
    report = export(request, judge)
    if judge:
        report.findings += judge.comparison.findings
    if options.json:
        print_json(stdout, asdict(report) | ({"results": judge.comparison.to_dict()["results"]} if judge else {}))
    else:
        table = compare.describe(replace(judge.comparison, findings=[])) if judge else []
        print_lines(stdout, [*table, *_describe(report)])
    return EXIT_OK


def _describe(report: "Report") -> list[Finding | str]:
    reason = f", {report.reason}" if report.reason else ""
    base = f" Its base is {report.base}." if report.base else ""
    lines = [f"Exported {report.checkpoint}{reason}.{base}", *_movement(report.moved)]
    last_line = " ".join([f"Verified {report.path}. It loads without hf_freeze.", *report.limits])
    return [*map(printable, lines), *report.findings, printable(last_line)]


def _percent(share: float) -> str:
    """Two significant digits, and never an exponent."""
    return f"{Decimal(f'{100 * share:.2g}'):f}%"


def _movement(moved: dict[str, float]) -> list[str]:
    """List how far each layer and module moved, with the layers of one stack side by side."""
    cells_by_stack: dict[str, list[str]] = {}
    for part, share in moved.items():
        stack, _, index = part.rpartition(".")
        if index.isdecimal():
            cells_by_stack.setdefault(stack, []).append(f"{index:>3}: {_percent(share)}".ljust(12))
        else:
            cells_by_stack[f"{part}: {_percent(share)}"] = []
    lines = ["How far the changed weights moved, against their size in the base:"] if moved else []
    for heading, cells in cells_by_stack.items():
        lines.append(f"  {heading}")
        for start in range(0, len(cells), _LAYERS_IN_A_LINE):
            lines.append("  " + " ".join(cells[start : start + _LAYERS_IN_A_LINE]).rstrip())
    return lines
