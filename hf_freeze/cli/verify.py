"""Check a saved model, a checkpoint, or a folder of checkpoints."""

from typing import TextIO

from ..text import printable
from .output import EXIT_FAILED, EXIT_FOUND_PROBLEM, EXIT_OK, Parser, print_json, print_lines


def main(words: list[str], stdout: TextIO) -> int:
    """Run `hf-freeze verify`, and return its exit status."""
    parser = Parser("verify PATH [options]", __doc__)
    parser.add_argument("path", metavar="PATH")
    parser.flag("base", metavar="MODEL", help="the model that it was tuned from: a folder or a Hub id")
    parser.flag("trust_remote_code", action="store_true", help="run the model's own code, to check keys and shapes")
    options = parser.parse_args(words)

    from ..checkpoints.verifying.verify import verify_checkpoint

    report = verify_checkpoint(options.path, options.base, trust_remote_code=options.trust_remote_code)
    if options.json:
        print_json(stdout, report.to_dict())
    else:
        print_lines(stdout, report.findings)
        # `printable` escapes newlines too, so that a file's name cannot forge a line.
        for item in report.unchecked:
            print_lines(stdout, [printable(f"not checked: {item}")])
        for folder, verdict in report.checkpoints.items():
            print_lines(stdout, [printable(f"{verdict}: {folder}")])

    if report.verdict == "ok":
        return EXIT_OK
    if report.verdict == "not-checked":
        return EXIT_FAILED
    return EXIT_FOUND_PROBLEM
