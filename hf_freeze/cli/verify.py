"""Check a saved model, a checkpoint, or a folder of checkpoints."""

from typing import TextIO

from ..text import printable
from .output import COULD_NOT, FINE, FOUND, Parser, print_result


def main(words: list[str], stdout: TextIO) -> int:
    parser = Parser("verify PATH [options]", __doc__)
    parser.add_argument("path", metavar="PATH")
    parser.flag("base", metavar="MODEL", help="the model that it was tuned from: a folder or a Hub id")
    parser.flag("trust_remote_code", action="store_true", help="run the model's own code, to check keys and shapes")
    options = parser.parse_args(words)

    from ..checkpoints.verify import verify_checkpoint

    report = verify_checkpoint(options.path, options.base, trust_remote_code=options.trust_remote_code)
    lines = [f"not checked: {item}" for item in report.unchecked]
    lines += [f"{verdict}: {folder}" for folder, verdict in report.checkpoints.items()]
    print_result(stdout, *report.findings, *map(printable, lines), as_json=report.to_dict() if options.json else None)
    return {"ok": FINE, "not-checked": COULD_NOT}.get(report.verdict, FOUND)
