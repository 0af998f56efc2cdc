"""The training step: lookup, tower, loss, and the update of tower and tables."""

import math
from collections.abc import Generator, Iterator
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dinrec.embeddings.lookup import Lookup
from dinrec.inputs.system.prefetch import prefetched
from dinrec.trainer.job.config import TrainConfig
from dinrec.trainer.model.upload import upload
from dinrec.trainer.training import speed
from dinrec.trainer.training.capture import Captured
from dinrec.trainer.training.compiling import Compiled
from dinrec.trainer.training.shortcuts import Kernels, Shortcut, account
from dinrec.trainer.training.stages import Loaded, Stage


def schedule(config: TrainConfig, step: int, stage: Stage) -> float:
    """The factor on both learning rates at `step`, counted from 0."""
    done = min(1, step / stage.steps) if stage.decays else 0
    decay = {"none": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[config.decay]
    return min(1, (step + 1) / max(config.warmup_steps, 1)) * decay


class Stepper:
    """Trains one stage. Every rank must take the same steps."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        job, self.device = stage.model.job, stage.model.device
        self.config, self.ranks = job.train, dist.get_world_size()
        self.stop = min(stage.steps, job.train.max_steps or stage.steps)
        self._parameters: list[Tensor] = list(stage.parameters.values())
        self._lr = torch.tensor(job.train.lr, device=self.device)
        self._adam = torch.optim.Adam(self._parameters, self._lr, fused=True, capturable=self.device.type == "cuda")
        for p in self._parameters:  # Adam would wait for its first step, but a checkpoint needs a place to load into.
            moments = {name: torch.zeros_like(p) for name in ("exp_avg", "exp_avg_sq")}
            self._adam.state[p] = {"step": torch.zeros((), device=self.device), **moments}
        self._spare_weights = [p.detach().clone() for p in self._parameters]
        """While `run` takes steps, the tower has the trained weights and this their moving average.
        At all other times the tower has the average, which scores better, and this the trained weights."""
        events = self.stop * job.train.batch_size * stage.events_per_sample / self.ranks
        self.follow(speed.plan_step(job, self.device, events))

    def follow(self, plan: speed.StepPlan) -> None:
        """Set up the shortcuts, before the first step."""
        self.plan, strict = plan, self.config.strict
        self._kernels = Kernels(plan.kernels, strict, plan.why_not_kernels)
        self._compiling = Shortcut("compiled", strict, plan.why_not_compiled)
        self._capturing = Shortcut("captured", strict, plan.why_not_captured)
        loss = self.stage.loss
        self._loss = Compiled(loss, self._compiling, plan.backend) if self._compiling.open else loss
        self.captured = Captured(self._update, self._capturing)

    def path(self) -> dict[str, Any]:
        """Which shortcuts the steps so far have taken, and why not the others."""
        return account(self._kernels, self._compiling, self._capturing)

    def close(self) -> None:
        """Free the CUDA graph."""
        self.captured.release()

    def state(self) -> dict[str, Any]:
        """Both optimizers' state, sharing the live memory."""
        adam = {name: self._adam.state[p] for name, p in self.stage.parameters.items()}
        trained = dict(zip(self.stage.parameters, self._spare_weights, strict=True))
        fused = {key: tables.optimizer_state() for key, tables in self.stage.tables.items()}
        return {"tower": adam, "trained": trained, **fused}

    def run(self, start: int, stop: int) -> Generator[Tensor, None, None]:
        """Take these steps, and yield each one's global loss without waiting for the device."""
        self.stage.model.tower.train()
        self._kernels.set_on(self.stage.model.tower)
        self._swap_weights()
        try:
            for step, (loaded, lookups) in enumerate(self._sent_batches(start, stop), start):
                yield self._step(step, loaded, lookups)
        finally:
            self._swap_weights()

    def load(self, step: int) -> Loaded:
        return upload(self.stage.load(step), self.device)

    @torch.no_grad()
    def _swap_weights(self) -> None:
        for parameter, spare in zip(self._parameters, self._spare_weights, strict=True):
            held = parameter.clone()
            parameter.copy_(spare)
            spare.copy_(held)

    def _sent_batches(self, start: int, stop: int) -> Iterator[tuple[Loaded, dict[str, Lookup]]]:
        """Threads load the coming batches. One is given out only once the next one's ids are on their way."""
        current = None
        for loaded in prefetched(self.load, range(start, stop)):
            following = loaded, self.stage.model.send(loaded.queries)
            if current:
                yield current
            current = following
        if current:
            yield current

    def _step(self, step: int, loaded: Loaded, lookups: dict[str, Lookup]) -> Tensor:
        factor = schedule(self.config, step, self.stage)
        self._lr.fill_(self.config.lr * factor)
        for tables in self.stage.tables.values():
            tables.schedule(step, factor)
        # TorchRec's lookup waits for the host, so only what follows it can be captured.
        inputs = self.stage.inputs(loaded, lookups)
        if self.plan.buffered:
            groups = zip(self.stage.growing(inputs), loaded.largest, strict=True)
            growing = [(tensor, rows) for group, rows in groups for tensor in group]
            loss = self.captured((inputs, *loaded.targets), growing)
        else:
            loss = self._update(inputs, *loaded.targets)
        # Early weights are soon out of date, so the average starts with a short memory.
        newest_share = max(1 / self.config.averaging, 10 / (step + 10))
        with torch.no_grad():
            torch._foreach_lerp_(self._spare_weights, self._parameters, newest_share)
        return loss

    def _update(self, inputs: Any, *targets: Tensor) -> Tensor:
        """Update the tower, and backpropagate into the inputs, which updates the tables that they came from."""
        if self._compiling.open:
            for tensor in chain(*self.stage.growing(inputs)):
                torch._dynamo.maybe_mark_dynamic(tensor, 0)  # one compilation serves every size
        bf16 = self.config.bf16 and self.device.type == "cuda"
        with torch.autocast(self.device.type, torch.bfloat16, enabled=bf16, cache_enabled=False):
            # TorchRec averages the tables' gradients over the ranks, so the tower's are averaged too.
            loss = self._loss(inputs, *targets) * self.ranks
        self._adam.zero_grad()
        loss.backward()
        loss = loss.detach()
        if self.ranks > 1:
            _average([loss, *(p.grad for p in self._parameters if p.grad is not None)])
        if self.config.clip_norm:
            torch.nn.utils.clip_grad_norm_(self._parameters, self.config.clip_norm)
        self._adam.step()
        return loss


def _average(tensors: list[Tensor]) -> None:
    """Over all ranks, in place. The tower is small enough for one message."""
    flat = torch.cat([tensor.flatten() for tensor in tensors]) / dist.get_world_size()
    dist.all_reduce(flat)
    parts = flat.split([tensor.numel() for tensor in tensors])
    torch._foreach_copy_(tensors, [part.view_as(tensor) for part, tensor in zip(parts, tensors, strict=True)])
