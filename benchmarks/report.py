"""Step timings as a Markdown table and as a plot."""

from pathlib import Path
from typing import NamedTuple


class Timing(NamedTuple):
    shape: str
    contender: str
    batch_size: int
    seconds: float
    warm_up: float
    peak_bytes: int

    @property
    def rate(self) -> float:
        return self.batch_size / self.seconds


def table(timings: list[Timing]) -> str:
    lines = [
        "| shape | contender | ms a step | samples/s | x best stock | warm-up, s | GPU GiB beyond tables |",
        "|---" * 7 + "|",
    ]
    for t in timings:
        stock = [other.rate for other in timings if other.shape == t.shape and other.contender.startswith("stock")]
        ratio = f"{t.rate / max(stock):.2f}" if stock else ""
        memory = f"{t.peak_bytes / 2**30:.2f}" if t.peak_bytes else ""
        figures = f"{t.seconds * 1e3:.1f} | {t.rate:,.0f} | {ratio} | {t.warm_up:.0f} | {memory}"
        lines.append(f"| {t.shape} | {t.contender} | {figures} |")
    return "\n".join(lines) + "\n"


def plot(timings: list[Timing], path: Path) -> None:
    from matplotlib.figure import Figure

    shapes = list(dict.fromkeys(t.shape for t in timings))
    figure = Figure((8, 0.8 * len(shapes) + 0.28 * len(timings)), layout="constrained")
    for shape, (axes,) in zip(shapes, figure.subplots(len(shapes), squeeze=False), strict=True):
        rows = sorted((t for t in timings if t.shape == shape and "pre-" not in t.contender), key=lambda t: t.rate)
        colours = ["#1769aa" if t.contender.startswith("dinrec") else "#9aa5b1" for t in rows]
        axes.bar_label(axes.barh([t.contender for t in rows], [t.rate for t in rows], color=colours), fmt=" {:,.0f}")
        axes.set(xlabel=f"training samples per second, shape {shape!r}")
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
