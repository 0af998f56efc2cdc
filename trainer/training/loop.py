"""Training a job from its start or its last checkpoint to its metrics."""

import logging
import math
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from os import PathLike
from typing import Any, NoReturn

import torch
from torch import Tensor

from dinrec.embeddings.capacity import spare_host_memory
from dinrec.inputs.errors import UserError
from dinrec.inputs.loader import Loader, held_out
from dinrec.inputs.prepare import Prepared
from dinrec.inputs.samples import Samples
from dinrec.inputs.system.memory import reuse_freed_memory
from dinrec.trainer.distributed.process import Stopped, noting_signals
from dinrec.trainer.distributed.ranks import Ranks, joined
from dinrec.trainer.distributed.watchdog import Watchdog, collective_timeout
from dinrec.trainer.distributed.workers import RankWorkers
from dinrec.trainer.evaluation.evaluator import Evaluator
from dinrec.trainer.evaluation.metrics import Metrics
from dinrec.trainer.job.config import Job
from dinrec.trainer.model.sharded import ShardedModel
from dinrec.trainer.run.checkpoint.series import Checkpoints
from dinrec.trainer.run.checkpoint.warm_start import warm_start
from dinrec.trainer.run.checkpoint.writing import Snapshot
from dinrec.trainer.run.folder import Run, prepare_job
from dinrec.trainer.run.progress import Progress, Validation
from dinrec.trainer.training.monitor import Monitor
from dinrec.trainer.training.stages import stages_of
from dinrec.trainer.training.step import Stepper

log = logging.getLogger("dinrec")

_STEPS_PER_REPORT = {"cpu": 10, "cuda": 200}
_SECONDS_PER_REPORT = 1.0
"""Only at a report do the ranks agree to stop or save, so slow steps are reported sooner."""


def train(job: Job, out: str | PathLike[str]) -> dict[str, Any]:
    """Train `job` into the run folder `out`, or go on where it stopped. Returns what `metrics.json` holds.

    Under torchrun, or inside a process group of the caller's, every rank makes this call.
    """
    run = Run(out)
    with joined() as ranks, ExitStack() as held:
        watchdog = held.enter_context(Watchdog(job.train.timeout))
        held.enter_context(ranks.timing_out(collective_timeout(job.train.timeout)))
        job = ranks.from_leader(lambda: run.continuing(job))
        ranks.from_leader(lambda: run.check(job))
        data = prepare_job(job, run, RankWorkers(ranks.host))
        ranks.barrier()  # nodes with caches of their own may finish far apart
        training = Training(job, data, run, ranks, watchdog)
        if ranks.leads:
            held.enter_context(run.claim(job, data))
            training.monitor = held.enter_context(Monitor(run.folder / "tensorboard"))
        held.callback(training.checkpoints.wait)
        for stepper in training.steppers:
            held.callback(stepper.close)
        training.start()
        # Until here a signal ends the process at once, since there was nothing to save.
        training.signals = held.enter_context(noting_signals())
        results = training.complete()
        ranks.from_leader(lambda: run.write_metrics(results))
    return results


class Training:
    def __init__(self, job: Job, data: Prepared, run: Run, ranks: Ranks, watchdog: Watchdog) -> None:
        self.config, self.data, self.ranks, self.watchdog = job.train, data, ranks, watchdog
        self.signals: list[int] = []
        self.loader = Loader(data, job.train.batch_size, job.train.seed, ranks.share)
        self.model = ShardedModel(job, data.encoding, ranks.device)
        self.model.start_at_odds(data.splits["train"])
        self.steppers = [Stepper(stage) for stage in stages_of(self.model, self.loader)]
        self.evaluator = Evaluator(self.model, data.encoding, ranks)
        self.checkpoints = Checkpoints(run.checkpoints, ranks)
        self.progress = Progress()
        self.monitor: Monitor | None = None
        self._room_for_copy: bool | None = None
        self._seconds_per_step = {stepper.stage.name: math.inf for stepper in self.steppers}
        """Lately, on the slowest rank. All ranks hold the same figures."""

    def complete(self) -> dict[str, Any]:
        resumed_from = self.progress.steps["train"]
        for stepper in self.steppers:
            self._train(stepper)
            stepper.close()
        self._wait_for_checkpoint("train")
        steps, seconds = self.progress.steps, self.progress.seconds
        best = steps["train"]
        if any(validation.step != best for validation in self.progress.ranked()[:1]):
            checkpoint, then = self.checkpoints.best()
            checkpoint.load(self.model.state())
            self.ranks.barrier()  # as in `start`
            best = then.steps["train"]
        try:
            test = self._measure("test", best) if "test" in self.data.splits else None
        except Stopped:
            self._stop("train")
        samples = self.loader.samples_before(steps["train"])
        return {
            "valid": self.progress.metrics_at(best),
            "test": test,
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
            "path": self.steppers[-1].path(),
            "tables": self.model.main_tables.plan.placements(),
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
            self.model.initialise_tables()
            if self.config.warm_start:
                self._warm_start(Run(self.config.warm_start))
        reuse_freed_memory()
        self.ranks.barrier()  # unequal shards fill minutes apart, and NCCL would not wait that long

    def _warm_start(self, earlier: Run) -> None:
        old, new = earlier.encoding().vocabularies, self.data.encoding.vocabularies
        owners = dict(self.model.tables)
        for stage in (stepper.stage for stepper in self.steppers):
            owners |= {f"optimizers.{stage.name}.{key}": tables for key, tables in stage.tables.items()}
        vocabularies = {
            f"{owner}.{key}": (old[feature], new[feature])
            for owner, tables in owners.items()
            for feature, key in tables.plan.keys.items()
        }
        warm_start(Checkpoints(earlier.checkpoints, self.ranks).best()[0], self._state(), vocabularies)

    def _train(self, stepper: Stepper) -> None:
        """Train in stretches that each end with a checkpoint, and some with a validation before it."""
        config, progress, stage = self.config, self.progress, stepper.stage.name
        intervals = list(filter(None, [config.checkpoint_every, self._validation_interval(stage)]))
        if self._validation_is_due(stepper):  # a signal cut it short
            self._end_stretch(stepper)
        while (start := progress.steps[stage]) < stepper.stop and not progress.out_of_patience(config.patience):
            stop = min([stepper.stop, *(_next_multiple(start, interval) for interval in intervals)])
            progress.validations = progress.scheduled()
            with self.watchdog.stepping():
                self._take_steps(stepper, start, stop)
            self._end_stretch(stepper)

    def _end_stretch(self, stepper: Stepper) -> None:
        stage = stepper.stage.name
        if self._validation_is_due(stepper):
            with suppress(Stopped):  # saving comes first, and the next start validates
                self._validate()
        self.save(stage)
        if self._told_to_stop():
            self._stop(stage)

    def _validation_interval(self, stage: str) -> int:
        """In steps, or 0 if the stage is never validated."""
        if stage != "train" or "valid" not in self.data.splits:
            return 0
        return self.config.validate_every or self.loader.steps_per_epoch

    def _validation_is_due(self, stepper: Stepper) -> bool:
        step, interval = self.progress.steps["train"], self._validation_interval(stepper.stage.name)
        if not (step and interval) or self.progress.metrics_at(step):
            return False
        return step % interval == 0 or step == stepper.stop

    def _validate(self) -> None:
        step = self.progress.steps["train"]
        metrics = self._measure("valid", step)
        scheduled = step % self._validation_interval("train") == 0
        self.progress.validations.append(Validation(step=step, metrics=metrics, scheduled=scheduled))

    def _told_to_stop(self) -> bool:
        return self.ranks.on_any_rank(bool(self.signals))

    def _stop(self, stage: str) -> NoReturn:
        self.checkpoints.wait()
        kind = KeyboardInterrupt if signal.SIGINT in self.signals else Stopped
        step = self.progress.steps[stage]
        raise kind(f"Stopped and saved at {stage} step {step}. The same command goes on from there.")

    def save(self, stage: str) -> None:
        """Training pauses for a copy to the host, of which there is one at a time, or else for the whole write."""
        self._wait_for_checkpoint(stage)
        began, snapshot = time.perf_counter(), Snapshot(self._state(), self.ranks.leads)
        if self._has_room_to_copy(snapshot):
            snapshot.copy_to_host()
        if self.ranks.on_any_rank(not snapshot.is_finite()):
            _diverged("a weight", self.progress.steps[stage])
        self.progress.seconds[stage] += time.perf_counter() - began
        self.checkpoints.save(snapshot, self.progress, stage)
        if snapshot.live:
            self._wait_for_checkpoint(stage)

    def _has_room_to_copy(self, snapshot: Snapshot) -> bool:
        """Decided once: the process keeps the first copy's memory for the next, and so it never looks free again."""
        if self._room_for_copy is None:
            self._room_for_copy = not self.ranks.on_any_rank(snapshot.nbytes > spare_host_memory())
            if self.monitor and not self._room_for_copy:
                log.info("Host memory has no room for a copy of the tables, so training waits for each checkpoint.")
        return self._room_for_copy

    def _wait_for_checkpoint(self, stage: str) -> None:
        began = time.perf_counter()
        self.checkpoints.wait()
        self.progress.seconds[stage] += time.perf_counter() - began

    def _take_steps(self, stepper: Stepper, start: int, stop: int) -> None:
        """Up to `stop`, or to an earlier report if any rank was told to stop or it is time for a checkpoint."""
        stage, losses, began = stepper.stage.name, list[Tensor](), time.perf_counter()
        report_at = min(stop, self._next_report(stage, start))
        steps = stepper.run(start, stop)
        for step, loss in enumerate(steps, start + 1):
            losses.append(loss)
            self.watchdog.step = step
            if step < report_at:
                continue
            # Only here does the host wait for the device.
            recent, before, now = torch.stack(losses).cpu(), step - len(losses), time.perf_counter()
            if not recent.isfinite().all():
                _diverged("the loss", before + 1 + int(recent.isfinite().int().argmin()))
            self.progress.steps[stage] = step
            self.progress.seconds[stage] += now - began
            if self.monitor:
                self.monitor.path(stage, stepper.path())
                samples = self.loader.samples_before(step) - self.loader.samples_before(before)
                self.monitor.steps(stage, step, stepper.stop, float(recent.mean()), samples / (now - began))
            must_save = bool(self.signals) or self.checkpoints.idle_seconds() >= self.config.checkpoint_seconds
            any_must_save, self._seconds_per_step[stage] = self.ranks.maximum(must_save, (now - began) / len(losses))
            if any_must_save:
                steps.close()
            losses, began = [], now
            report_at = min(stop, self._next_report(stage, step))

    def _next_report(self, stage: str, step: int) -> int:
        """The same on every rank."""
        steps_in_time = max(1, int(_SECONDS_PER_REPORT / self._seconds_per_step[stage]))
        return min(step + steps_in_time, _next_multiple(step, _STEPS_PER_REPORT[self.ranks.device.type]))

    def _measure(self, split: str, step: int) -> Metrics:
        """Raises `Stopped` on all ranks as soon as one was told to stop."""

        def chunks() -> Iterator[Samples]:
            for chunk in held_out(self.data.splits[split], self.config.seed):
                if self._told_to_stop():
                    raise Stopped
                yield chunk

        try:
            metrics = self.evaluator.measure(chunks())
        except FloatingPointError:
            _diverged("a score", step)
        if self.monitor:
            self.monitor.metrics(split, step, metrics)
        return metrics


def _next_multiple(step: int, interval: int) -> int:
    return step - step % interval + interval


def _diverged(what: str, step: int) -> NoReturn:
    raise UserError(
        f"training diverged: {what} became NaN or infinite at step {step}. Earlier checkpoints are intact. "
        "Try a lower embeddings.lr or train.lr."
    )
