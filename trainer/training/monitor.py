"""Showing a run's progress: a bar on a terminal, plain lines elsewhere, and TensorBoard."""

import logging
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from torch.utils.tensorboard import SummaryWriter

from dinrec.inputs.system.terminal import printable
from dinrec.trainer.evaluation.metrics import Metrics
from dinrec.trainer.run.storage import copy_folder, is_local
from dinrec.trainer.training.shortcuts import in_words

log = logging.getLogger("dinrec")
_SECONDS_BETWEEN_LINES = 10


class Monitor:
    """Only rank 0 has one."""

    def __init__(self, folder: Path) -> None:
        # An event file grows by appending, which object stores can't do, so there it is uploaded now and then.
        self._folder, self._scratch = folder, None if is_local(folder) else tempfile.TemporaryDirectory()
        self._board = SummaryWriter(self._scratch.name if self._scratch else str(folder))
        console = Console(stderr=True)
        columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
        self._bar = Progress(
            *columns,
            TextColumn("{task.fields[figures]}"),
            console=console,
            transient=True,
            refresh_per_second=2,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("", figures="")
        self._last_line, self._last_path = time.monotonic(), ""

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        if not self._bar.disable:
            self._bar.stop()
        self._board.close()
        self._upload()

    def _upload(self) -> None:
        self._board.flush()
        if self._scratch:
            copy_folder(Path(self._scratch.name), self._folder)

    def steps(self, stage: str, step: int, steps: int, loss: float, samples_per_second: float) -> None:
        self._board.add_scalar(f"{stage}/loss", loss, step)
        self._board.add_scalar(f"{stage}/samples_per_second", samples_per_second, step)
        figures = f"loss {loss:.4f}, {samples_per_second:,.0f} samples/s"
        self._bar.update(self._task, description=stage, completed=step, total=steps, figures=figures)
        if self._bar.disable and (step == steps or time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES):
            log.info("%s step %d/%d: %s", stage, step, steps, figures)
            self._last_line = time.monotonic()

    def path(self, stage: str, path: Mapping[str, Any]) -> None:
        """One line after a stage's first steps, and another if it ever changes."""
        line = f"{stage} path: {in_words(path)}"
        if line != self._last_path:
            log.info("%s", line)
            self._last_path = line

    def metrics(self, split: str, step: int, metrics: Metrics) -> None:
        known = {name: value for name, value in metrics.items() if value is not None}
        for name, value in known.items():
            self._board.add_scalar(f"{split}/{name}", value, step)
        self._upload()
        shown = [f"{name} {known[name]:.4f}" for name in ("auc", "gauc", "logloss", "calibration") if name in known]
        shown.append(f"{known['unseen_share']:.1%} unseen ids")
        for key, share in known.items():
            if key.startswith("unseen_candidates/") and share >= 0.0005:
                shown.append(f"unseen {printable(key.partition('/')[2])} in {share:.1%} of candidates")
        log.info("%s at step %d: %s", split, step, ", ".join(shown))
