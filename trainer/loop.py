"""Training a job from its start or its last checkpoint to its metrics."""

import logging
import signal
import time
from contextlib import ExitStack
from os import PathLike
from typing import Any, NoReturn

import torch
from torch import Tensor

from dinrec.embeddings.capacity import spare_host_memory
from dinrec.inputs.errors import UserError
from dinrec.inputs.loader import Loader, held_out
from dinrec.inputs.prepare import Prepared
from dinrec.trainer.checkpoint.series import Checkpoints
from dinrec.trainer.checkpoint.warm_start import warm_start
from dinrec.trainer.checkpoint.writing import Snapshot
from dinrec.trainer.job import Job
from dinrec.trainer.metrics import Metrics
from dinrec.trainer.model import Model
from dinrec.trainer.monitor import Monitor
from dinrec.trainer.process import Stopped, noting_signals
from dinrec.trainer.progress import Progress, Validation
from dinrec.trainer.ranks import Ranks, joined
from dinrec.trainer.run import Run, prepare_job
from dinrec.trainer.scoring import Scorer
from dinrec.trainer.speed import reuse_freed_memory
from dinrec.trainer.stages import stages_of
from dinrec.trainer.step import Stepper
from dinrec.trainer.watchdog import pulse

log = logging.getLogger("dinrec")

_STEPS_PER_REPORT = {"cpu": 10, "cuda": 200}


def train(job: Job, out: str | PathLike[str]) -> dict[str, Any]:
    """Train `job` into the run folder `out`, or go on where it stopped. Returns what `metrics.json` holds.

    Under torchrun, or inside a process group of the caller's, every rank makes this call.
    """
    run = Run(out)
    with joined() as ranks, ExitStack() as held:
        pulse.timeout = job.train.timeout
        held.callback(setattr, pulse, "timeout", None)
        ranks.from_leader(lambda: run.check(job))
        data = prepare_job(job)
        ranks.barrier()  # nodes with caches of their own may finish far apart
        training = Training(job, data, run, ranks, held.enter_context(noting_signals()))
        if ranks.leads:
            held.enter_context(run.claim(job, data))
            training.monitor = held.enter_context(Monitor(run.folder / "tensorboard"))
        held.callback(training.checkpoints.wait)
        results = training.complete()
        ranks.from_leader(lambda: run.write_metrics(results))
    return results


class Training:
    def __init__(self, job: Job, data: Prepared, run: Run, ranks: Ranks, signals: list[int]) -> None:
        self.config, self.data, self.ranks, self.signals = job.train, data, ranks, signals
        self.loader = Loader(data, job.train.batch_size, job.train.seed, ranks.share)
        self.model = Model(job, data.encoding, ranks.device)
        self.steppers = [Stepper(stage) for stage in stages_of(self.model, self.loader)]
        self.scorer = Scorer(self.model, data.encoding, ranks)
        self.checkpoints = Checkpoints(run.checkpoints, ranks)
        self.progress = Progress()
        self.monitor: Monitor | None = None
        self._room_for_copy: bool | None = None

    def complete(self) -> dict[str, Any]:
        self.start()
        resumed_from = self.progress.steps["train"]
        for stepper in self.steppers:
            self._train(stepper)
        self._wait_for_checkpoint("train")
        steps, seconds = self.progress.steps, self.progress.seconds
        best = steps["train"]
        if any(validation.step != best for validation in self.progress.ranked()[:1]):
            checkpoint, then = self.checkpoints.best()
            checkpoint.load(self.model.state())
            best = then.steps["train"]
        samples = self.loader.samples_before(steps["train"])
        return {
            "valid": self.progress.metrics_at(best),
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
            "tables": self.model.tables.plan.placements(),
            "validations": [{"step": v.step, **v.metrics} for v in self.progress.validations],
        }

    def _state(self) -> dict[str, Any]:
        return self.model.state() | {"optimizers": {s.stage.name: s.state() for s in self.steppers}}

    def start(self) -> None:
        if latest := self.checkpoints.latest():
            checkpoint, self.progress = latest
            checkpoint.load(self._state())
            if self.monitor:
                log.info("Resuming from %s", checkpoint.folder)
        else:
            for number, tables in enumerate(self.model.all_tables.values()):
                tables.initialise([self.config.seed, number])
            if self.config.warm_start:
                self._warm_start(Run(self.config.warm_start))
        reuse_freed_memory()
        self.ranks.barrier()  # unequal shards fill minutes apart, and NCCL would not wait that long

    def _warm_start(self, earlier: Run) -> None:
        old, new = earlier.encoding().vocabularies, self.data.encoding.vocabularies
        owners = {f"optimizers.{s.stage.name}.tables": s.stage.tables for s in self.steppers} | self.model.all_tables
        vocabularies = {
            f"{owner}.{key}": (old[feature], new[feature])
            for owner, tables in owners.items()
            for feature, key in tables.plan.keys.items()
        }
        warm_start(Checkpoints(earlier.checkpoints, self.ranks).best()[0], self._state(), vocabularies)

    def _train(self, stepper: Stepper) -> None:
        """Train in stretches that each end with a checkpoint, and some with a validation before it."""
        config, progress, stage = self.config, self.progress, stepper.stage.name
        validates = stage == "train" and "valid" in self.data.splits
        interval = config.validate_every or self.loader.steps_per_epoch
        while (start := progress.steps[stage]) < stepper.stop and not progress.out_of_patience(config.patience):
            intervals = [config.checkpoint_every, *([interval] if validates else [])]
            stop = min(stepper.stop, *(start - start % n + n for n in intervals))
            progress.validations = progress.scheduled()
            with pulse.stepping():
                self._take_steps(stepper, start, stop)
            step = progress.steps[stage]
            if validates and (step % interval == 0 or step == stepper.stop):
                metrics = self._measure("valid", step)
                progress.validations.append(Validation(step=step, metrics=metrics, scheduled=step % interval == 0))
            self.save(stage)
            if self.ranks.anywhere(bool(self.signals)):
                self.checkpoints.wait()
                kind = KeyboardInterrupt if signal.SIGINT in self.signals else Stopped
                raise kind(f"Stopped and saved at {stage} step {step}. The same command goes on from there.")

    def save(self, stage: str) -> None:
        """Training pauses for a copy to the host, of which there is one at a time, or else for the whole write."""
        self._wait_for_checkpoint(stage)
        began, snapshot = time.perf_counter(), Snapshot(self._state(), self.ranks.leads)
        if self._has_room_to_copy(snapshot):
            snapshot.copy_to_host()
        if self.ranks.anywhere(not snapshot.is_finite()):
            _diverged("a weight", self.progress.steps[stage])
        self.progress.seconds[stage] += time.perf_counter() - began
        self.checkpoints.save(snapshot, self.progress, stage)
        if snapshot.live:
            self._wait_for_checkpoint(stage)

    def _has_room_to_copy(self, snapshot: Snapshot) -> bool:
        """Decided once: the process keeps the first copy's memory for the next, and so it never looks free again."""
        if self._room_for_copy is None:
            self._room_for_copy = not self.ranks.anywhere(snapshot.nbytes > spare_host_memory())
            if self.monitor and not self._room_for_copy:
                log.info("Host memory has no room for a copy of the tables, so training waits for each checkpoint.")
        return self._room_for_copy

    def _wait_for_checkpoint(self, stage: str) -> None:
        began = time.perf_counter()
        self.checkpoints.wait()
        self.progress.seconds[stage] += time.perf_counter() - began

    def _take_steps(self, stepper: Stepper, start: int, stop: int) -> None:
        """Up to `stop`, or to an earlier report if any rank was told to stop."""
        stage, losses, began = stepper.stage.name, list[Tensor](), time.perf_counter()
        for step, loss in enumerate(steps := stepper.run(start, stop), start + 1):
            losses.append(loss)
            pulse.step = step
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
            if self.ranks.anywhere(bool(self.signals)):
                steps.close()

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
