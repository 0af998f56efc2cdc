"""Training a job from its start or its last checkpoint to its metrics."""

import logging
import time
from contextlib import ExitStack
from os import PathLike
from typing import Any, NoReturn

import torch
from torch import Tensor

from dinrec.inputs.errors import UserError
from dinrec.inputs.loader import Loader, held_out
from dinrec.inputs.prepare import Prepared, prepare
from dinrec.trainer.checkpoints import Checkpoints
from dinrec.trainer.job import Job
from dinrec.trainer.metrics import Metrics
from dinrec.trainer.model import Model
from dinrec.trainer.monitor import Monitor
from dinrec.trainer.progress import Progress, Validation
from dinrec.trainer.ranks import Ranks, joined
from dinrec.trainer.run import Run
from dinrec.trainer.scoring import Scorer
from dinrec.trainer.speed import reuse_freed_memory
from dinrec.trainer.stages import stages_of
from dinrec.trainer.step import Stepper

log = logging.getLogger("dinrec")

_STEPS_PER_REPORT = {"cpu": 20, "cuda": 200}


def train(job: Job, out: str | PathLike[str]) -> dict[str, Any]:
    """Train `job` into the run folder `out`, or go on where it stopped. Returns what `metrics.json` holds.

    Under torchrun, or inside a process group of the caller's, every rank makes this call.
    """
    run = Run(out)
    with joined() as ranks, ExitStack() as held:
        ranks.from_leader(lambda: run.check(job))
        data = prepare(job)
        ranks.barrier()  # nodes with caches of their own may finish far apart
        training = Training(job, data, run, ranks)
        if ranks.leads:
            held.enter_context(run.claim(job, data))
            training.monitor = held.enter_context(Monitor(run.folder / "tensorboard"))
        results = training.complete()
        ranks.from_leader(lambda: run.write_metrics(results))
    return results


class Training:
    def __init__(self, job: Job, data: Prepared, run: Run, ranks: Ranks) -> None:
        self.config, self.data, self.ranks = job.train, data, ranks
        self.loader = Loader(data, job.train.batch_size, job.train.seed, ranks.share)
        self.model = Model(job, data.encoding, ranks.device)
        self.steppers = [Stepper(stage) for stage in stages_of(self.model, self.loader)]
        self.scorer = Scorer(self.model, data.encoding, ranks)
        self.checkpoints = Checkpoints(run.checkpoints, ranks)
        self.progress = Progress()
        self.monitor: Monitor | None = None

    def complete(self) -> dict[str, Any]:
        self._start()
        resumed_from = self.progress.steps["train"]
        for stepper in self.steppers:
            self._train(stepper)
        steps, seconds, best = self.progress.steps, self.progress.seconds, self.progress.best_step
        if best != steps["train"]:
            self.checkpoints.load(self.checkpoints.best(), self.model.state())
        samples = self.loader.samples_before(steps["train"])
        return {
            "valid": self.progress.best_metrics,
            "test": self._measure("test", best) if "test" in self.data.splits else None,
            "train": {
                "steps": steps["train"],
                "samples": samples,
                "samples_per_second": samples / seconds["train"],
                "world_size": self.ranks.size,
                "resumed_from": resumed_from,
                "best_step": best,
                "pretrain_steps": steps["pretrain"],
                "pretrain_seconds": seconds["pretrain"],
            },
            "tables": self.model.tables.placements(),
            "validations": [{"step": v.step, **v.metrics} for v in self.progress.validations],
        }

    def _state(self) -> dict[str, Any]:
        return self.model.state() | {"optimizers": {s.stage.name: s.state() for s in self.steppers}}

    def _start(self) -> None:
        if latest := self.checkpoints.latest():
            path, self.progress = latest
            self.checkpoints.load(path, self._state())
            if self.monitor:
                log.info("Resuming from %s", path)
        else:
            for number, tables in enumerate(self.model.all_tables().values()):
                tables.initialise([self.config.seed, number])
        reuse_freed_memory()

    def _train(self, stepper: Stepper) -> None:
        """Train in stretches that each end with a checkpoint, and some with a validation before it."""
        config, progress, stage = self.config, self.progress, stepper.stage.name
        validates = stage == "train" and "valid" in self.data.splits
        interval = config.validate_every or self.loader.steps_per_epoch
        while (start := progress.steps[stage]) < stepper.stop and not progress.out_of_patience(config.patience):
            intervals = [config.checkpoint_every, *([interval] if validates else [])]
            stop = min(stepper.stop, *(start - start % n + n for n in intervals))
            progress.validations = progress.scheduled()
            self._take_steps(stepper, start, stop)
            if validates and (stop % interval == 0 or stop == stepper.stop):
                metrics = self._measure("valid", stop)
                progress.validations.append(Validation(step=stop, metrics=metrics, scheduled=stop % interval == 0))
            if self.ranks.anywhere(not self.model.is_finite()):
                _diverged("a weight", stop)
            began = time.perf_counter()
            self.checkpoints.save(self._state(), progress, stage)
            progress.seconds[stage] += time.perf_counter() - began

    def _take_steps(self, stepper: Stepper, start: int, stop: int) -> None:
        stage, losses, began = stepper.stage.name, list[Tensor](), time.perf_counter()
        for step, loss in enumerate(stepper.run(start, stop), start + 1):
            losses.append(loss)
            if step % _STEPS_PER_REPORT[self.ranks.device.type] and step < stop:
                continue
            # Only here does the host wait for the device.
            recent, before, now = torch.stack(losses).cpu(), step - len(losses), time.perf_counter()
            if not recent.isfinite().all():
                _diverged("the loss", before + 1 + int(recent.isfinite().int().argmin()))
            self.progress.steps[stage] = step
            self.progress.seconds[stage] += now - began
            if self.monitor:
                samples = self.loader.samples_before(step) - self.loader.samples_before(before)
                self.monitor.steps(stage, step, stepper.stop, float(recent.mean()), samples / (now - began))
            losses, began = [], now

    def _measure(self, split: str, step: int) -> Metrics:
        try:
            metrics = self.scorer.measure(held_out(self.data.splits[split], self.config.seed))
        except FloatingPointError:
            _diverged("a score", step)
        if self.monitor:
            self.monitor.metrics(split, step, metrics)
        return metrics


def _diverged(what: str, step: int) -> NoReturn:
    raise UserError(
        f"training diverged: {what} became NaN or infinite at step {step}. Earlier checkpoints are intact. "
        "Try a lower embeddings.lr or train.lr."
    )
