"""A picture of the loss on each file against the step."""

from pathlib import Path

from ..findings import FreezeError
from ..text import cause, printable
from ..versions import require_extra
from .results import Result

_FORMATS = (".png", ".svg", ".pdf", ".jpg")


def check_can_plot(path: Path) -> None:
    """Raise now for whatever would keep the picture from being written after the comparison."""
    require_extra("matplotlib", "--plot")
    if path.suffix.lower() not in _FORMATS:
        raise FreezeError(f"{path} must end in one of {', '.join(_FORMATS)}.")
    if path.is_dir():
        raise FreezeError(f"{path} is a folder. Give the name of a file for the plot.")
    if not path.parent.is_dir():
        raise FreezeError(f"There is no folder {path.parent} for the plot.")


def plot_losses(results_by_run: dict[str, list[Result]], path: Path) -> None:
    """Draw a panel for each file, with a line for each run. It starts at the base's loss, at step 0."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    files = list(dict.fromkeys(result.data for results in results_by_run.values() for result in results))
    figure = Figure(figsize=(4.8 * len(files), 3.6), layout="constrained")
    for panel, data in zip(figure.subplots(1, len(files), squeeze=False)[0], files, strict=True):
        for run, results in results_by_run.items():
            points = sorted((each.step, each.loss) for each in results if each.data == data and each.step is not None)
            bases = [(0, each.base_loss) for each in results if each.data == data]
            if points:
                panel.plot(*zip(bases[0], *points, strict=True), marker="o", label=_as_label(run))
            elif bases:  # such as an export, which has no step
                last = [each.loss for each in results if each.data == data][-1]
                panel.axhline(last, linestyle="--", color=f"C{len(panel.lines)}", label=_as_label(run))
        panel.set(title=_as_label(data), xlabel="step (0 is the base)", ylabel="loss")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
        if panel.lines:
            panel.legend(panel.lines, [line.get_label() for line in panel.lines])
    try:
        figure.savefig(path, dpi=120)
    except OSError as error:
        raise FreezeError(f"Cannot write {path} ({cause(error)}).") from error


def _as_label(name: str) -> str:
    """matplotlib takes text between dollar signs for a formula."""
    return printable(name).replace("$", r"\$")
