"""The page: tables from a template, and charts drawn into it as SVG."""

import io
from collections.abc import Callable, Iterable, Sequence
from importlib.resources import files
from os import PathLike
from pathlib import Path

import jinja2
from markupsafe import Markup
from matplotlib.figure import Figure

from dinrec.inputs.errors import UserError
from dinrec.launch.report.analysis import ROWS, Analysis, analyse
from dinrec.trainer.evaluation.metrics import relative_improvement
from dinrec.trainer.run.folder import Run

_COLOURS = ("#1769aa", "#d9822b", "#2a9d6f", "#b0447a", "#6b5bb5", "#7a8691")
_MARK = '<meta name="generator" content="dinrec">'

Points = Iterable[tuple[float, float]]


def write_report(runs: Sequence[str | PathLike[str]], out: str | PathLike[str]) -> None:
    """RelaImpr is against the first run of the base model, or else the first run."""
    path, folders = Path(out), [Run(run) for run in runs]
    if path.exists() and not (path.is_file() and _MARK.encode() in path.read_bytes()[:500]):
        raise UserError(f"{out} is not a report; choose another --out")
    names = [run.folder.resolve().name for run in folders]
    names = names if len(set(names)) == len(names) else list(map(str, runs))
    analyses = [analyse(name, run) for name, run in zip(names, folders, strict=True)]
    base = next((a for a in analyses if a.job.model.name == "base"), analyses[0])
    charts = {
        "Validation AUC": _chart(analyses, "step", "AUC", lambda a: _curve(a, "auc")),
        "Validation log loss": _chart(analyses, "step", "log loss", lambda a: _curve(a, "logloss")),
        "Calibration": _chart(analyses, "mean score", "mean label", lambda a: a.calibration, diagonal=True),
        "AUC by history length": _chart(analyses, "events, from", "AUC", lambda a: a.by_length.items(), log=True),
        "AUC by item frequency": _chart(
            analyses, "training samples, from", "AUC", lambda a: a.by_frequency.items(), log=True
        ),
    }
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["figure"] = lambda value, form=".4f": "" if value is None else format(value, form)
    page = environment.from_string((files("dinrec.launch.report") / "page.html").read_text("utf-8")).render(
        runs=[(a, _COLOURS[i % len(_COLOURS)], _gain(a, base)) for i, a in enumerate(analyses)],
        base=base,
        charts={title: chart for title, chart in charts.items() if chart},
        rows=ROWS,
    )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, "utf-8")
    except OSError as error:
        raise UserError(f"{out}: can't be written: {error.strerror}") from error


def _gain(analysis: Analysis, base: Analysis) -> float | None:
    """Only between runs that were measured on the same rows."""
    if analysis is not base and (analysis.rows is None or analysis.rows != base.rows):
        return None
    auc, base_auc = ((a.metrics["test"] or a.metrics["valid"] or {}).get("auc") for a in (analysis, base))
    return relative_improvement(auc, base_auc) if auc and base_auc and base_auc > 0.5 else None


def _curve(analysis: Analysis, metric: str) -> Points:
    return [(v["step"], v[metric]) for v in analysis.metrics["validations"] if v[metric] is not None]


def _chart(
    analyses: list[Analysis],
    x: str,
    y: str,
    points: Callable[[Analysis], Points],
    log: bool = False,
    diagonal: bool = False,
) -> Markup | None:
    """It holds none of users' text: the page's colours say which line is which run."""
    axes = (figure := Figure((4.6, 3.1), layout="constrained")).add_subplot(xlabel=x, ylabel=y)
    for i, analysis in enumerate(analyses):
        if pairs := list(points(analysis)):
            axes.plot(*zip(*pairs, strict=True), marker="o", markersize=3.5, color=_COLOURS[i % len(_COLOURS)])
    if not axes.lines:
        return None
    if diagonal:
        axes.axline((0, 0), slope=1, color="#bbb", linewidth=1, zorder=0)
    if log:
        axes.set_xscale("symlog", base=2, linthresh=1)
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.tick_params("x", labelrotation=45)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(svg := io.StringIO(), format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return Markup(svg.getvalue()[svg.getvalue().index("<svg") :])
