"""Step timings as a Markdown table and as a plot."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


class Kernel(NamedTuple):
    """In one step."""

    seconds: float
    launches: float
    name: str


class Timing(NamedTuple):
    shape: str
    contender: str
    batch_size: int
    seconds: float
    warm_up: float
    peak_bytes: int
    kernels: list[Kernel]
    """The dearest first. There are none on a CPU."""

    @property
    def rate(self) -> float:
        return self.batch_size / self.seconds


def table(timings: list[Timing]) -> str:
    columns = ["shape", "contender", "ms a step", "samples/s", "x best stock", "warm-up, s"]
    if any(t.kernels for t in timings):
        columns += ["GPU busy, ms", "launches", "GPU GiB"]
    lines = [columns, ["---"] * len(columns)]
    for t in timings:
        stock = [other.rate for other in timings if other.shape == t.shape and other.contender.startswith("stock")]
        ratio = f"{t.rate / max(stock):.2f}" if stock else ""
        line = [t.shape, t.contender, f"{t.seconds * 1e3:.2f}", f"{t.rate:,.0f}", ratio, f"{t.warm_up:.0f}"]
        if t.kernels:
            busy, launches = sum(k.seconds for k in t.kernels), sum(k.launches for k in t.kernels)
            line += [f"{busy * 1e3:.2f}", f"{launches:.0f}", f"{t.peak_bytes / 2**30:.1f}"]
        lines.append(line)
    return _markdown(lines)


def profiles(timings: Iterable[Timing], most: int = 10) -> str:
    """Each contender's dearest kernels."""
    tables = []
    for t in timings:
        lines = [[f"kernel of {t.contender} at {t.shape}", "µs a step", "launches"], ["---"] * 3]
        lines += [[f"`{k.name[:100]}`", f"{k.seconds * 1e6:.0f}", f"{k.launches:.3g}"] for k in t.kernels[:most]]
        if t.kernels:
            tables.append(_markdown(lines))
    return "\n".join(tables)


def _markdown(lines: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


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
