"""Contenders warm up side by side, each on ranks of its own. Then they take turns, so that drift treats them alike."""

import statistics
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Connection, Pipe
from operator import attrgetter, methodcaller
from pathlib import Path
from typing import Any, Self

import torch

from benchmarks.contenders import Contender
from benchmarks.report import Timing
from benchmarks.shapes import SHAPES, Shape, write_job
from dinrec.launch.local import spawn
from dinrec.trainer.distributed.ranks import joined


class Race(ExitStack):
    """The warm-up begins on entry."""

    def __init__(self, shapes: Sequence[str], names: Sequence[str], ranks: int = 1, items: int | None = None) -> None:
        super().__init__()
        items = items or (10_000_000 if torch.cuda.device_count() else 2_000_000)
        self._shapes = {name: SHAPES[name]._replace(items=items) for name in shapes}
        for name, shape in self._shapes.items():
            if shape.cpu_batch_size and not torch.cuda.device_count():
                self._shapes[name] = shape._replace(batch_size=shape.cpu_batch_size)
        self._names, self._ranks = names, ranks
        self._pipes: dict[tuple[str, str], Connection] = {}
        self.failed: list[str] = []

    def __enter__(self) -> Self:
        folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        threads = self.enter_context(ThreadPoolExecutor(len(self._shapes) * len(self._names)))
        for shape_name, shape in self._shapes.items():
            job_file = write_job(shape, shape.batches_in_a_file, folder / shape_name)
            for name in self._names:
                ours, theirs = Pipe()
                self._pipes[shape_name, name] = self.enter_context(ours)
                threads.submit(_start, partial(_answer, theirs, name, shape, job_file), theirs, self._ranks)
        return self

    def run(self, rounds: int) -> list[Timing]:
        """A contender that fails has shown its error, and is left out."""
        warm_up = self._ask_each(attrgetter("warm_up"))
        turns = [self._ask_each(methodcaller("turn")) for _ in range(rounds)]
        peaks = self._ask_each(methodcaller("peak_bytes"))
        profiles = self._ask_each(methodcaller("profile"))
        timings = []
        for key, kernels in profiles.items():
            seconds = statistics.median(turn[key] for turn in turns)
            timings.append(Timing(*key, self._shapes[key[0]].batch_size, seconds, warm_up[key], peaks[key], kernels))
        return timings

    def _ask_each(self, question: Any) -> dict[tuple[str, str], Any]:
        answers = {}
        for key, pipe in list(self._pipes.items()):
            try:
                pipe.send(question)
                answers[key] = pipe.recv()
            except (EOFError, OSError):
                del self._pipes[key]
                self.failed.append(f"{key[1]} at {key[0]}")
        return answers


def _start(work: Any, pipe: Connection, ranks: int) -> None:
    with pipe:
        spawn(work, ranks)


def _answer(pipe: Connection, name: str, shape: Shape, job_file: Path) -> None:
    def next_question() -> Any:
        try:
            return pipe.recv()
        except (EOFError, OSError):
            return None

    with joined() as ranks:
        contender = Contender(name, shape, job_file, shape.batches_in_a_file, ranks)
        while question := ranks.from_leader(next_question):
            answer = question(contender)
            if ranks.leads:
                pipe.send(answer)
