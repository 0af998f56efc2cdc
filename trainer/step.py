"""The training step: lookup, tower, loss, and the update of tower and tables."""

import math
from collections.abc import Generator, Iterator
from itertools import chain, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dinrec.inputs.prefetch import ahead
from dinrec.trainer import speed
from dinrec.trainer.capture import Captured
from dinrec.trainer.compiling import Compiled
from dinrec.trainer.feeding import upload
from dinrec.trainer.job import TrainConfig
from dinrec.trainer.shortcuts import Kernels, Shortcut, account
from dinrec.trainer.stages import Loaded, Stage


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
        stage.tables.regularise(job.embeddings.strength(job.train.batch_size))
        self._parameters: list[Tensor] = list(stage.parameters.values())
        self._lr = torch.tensor(job.train.lr, device=self.device)
        self._adam = torch.optim.Adam(self._parameters, self._lr, fused=True, capturable=self.device.type == "cuda")
        for p in self._parameters:  # Adam would wait for its first step, but a checkpoint needs a place to load into.
            moments = {name: torch.zeros_like(p) for name in ("exp_avg", "exp_avg_sq")}
            self._adam.state[p] = {"step": torch.zeros((), device=self.device), **moments}
        self._other = [p.detach().clone() for p in self._parameters]
        """Between runs the tower holds the averaged weights, and this the trained ones. In a run they trade places."""
        events = self.stop * job.train.batch_size * stage.events_per_sample / self.ranks
        strict = job.train.strict
        self.kernels = Kernels(self.device, strict, speed.why_not_kernels(job, self.device, events))
        self._compiling = Shortcut("compiled", strict, speed.why_not_compiled(job, self.device, events))
        self._capturing = Shortcut("captured", strict, speed.why_not_captured(job, self.device))
        self._loss = Compiled(stage.loss, self._compiling) if self._compiling.open else stage.loss
        # Buffers also give all ranks the same shapes, so that they compile the same graph.
        self._buffered = self._capturing.open or self._compiling.open
        self.captured = Captured(self._update, self._capturing)

    def path(self) -> dict[str, Any]:
        """Which shortcuts the steps so far have taken, and why not the others."""
        return account(self.kernels, self._compiling, self._capturing)

    def close(self) -> None:
        """Free the CUDA graph."""
        self.captured.release()

    def state(self) -> dict[str, Any]:
        """Both optimizers' state, sharing the live memory."""
        adam = {name: self._adam.state[p] for name, p in self.stage.parameters.items()}
        trained = dict(zip(self.stage.parameters, self._other, strict=True))
        return {"tower": adam, "trained": trained, "tables": self.stage.tables.optimizer_state()}

    def run(self, start: int, stop: int) -> Generator[Tensor, None, None]:
        """Take these steps, and yield each one's global loss without waiting for the device.

        Threads load the coming batches, and the next batch's ids travel while this one is computed.
        """
        self.stage.model.tower.train()
        self._trade_places()
        try:
            yield from self._steps(start, stop)
        finally:
            self._trade_places()

    @torch.no_grad()
    def _trade_places(self) -> None:
        for parameter, other in zip(self._parameters, self._other, strict=True):
            held = parameter.clone()
            parameter.copy_(other)
            other.copy_(held)

    def load(self, step: int) -> Loaded:
        return upload(self.stage.load(step), self.device)

    def _steps(self, start: int, stop: int) -> Iterator[Tensor]:
        sent = ((loaded, self.stage.send(loaded.batch)) for loaded in ahead(self.load, range(start, stop)))
        for step, (current, _) in enumerate(pairwise(chain(sent, [None])), start):
            assert current
            loaded, receive = current
            factor = schedule(self.config, step, self.stage)
            self._lr.fill_(self.config.lr * factor)
            self.stage.tables.schedule(step, factor)
            loss = self._step(receive(), loaded)
            with torch.no_grad():  # Early weights are soon out of date, so the average starts short.
                torch._foreach_lerp_(self._other, self._parameters, max(1 / self.config.averaging, 10 / (step + 10)))
            yield loss

    def _step(self, inputs: Any, loaded: Loaded) -> Tensor:
        """TorchRec's lookup waits for the host, so only what follows it can be captured."""
        if not self._buffered:
            return self._update(inputs, *loaded.targets)
        groups = zip(self.stage.growing(inputs), loaded.most, strict=True)
        return self.captured((inputs, *loaded.targets), [(tensor, most) for group, most in groups for tensor in group])

    def _update(self, inputs: Any, *targets: Tensor) -> Tensor:
        """Update the tower, and backpropagate into the inputs, which updates the tables that they came from."""
        if self._compiling.open:
            for tensor in chain(*self.stage.growing(inputs)):
                torch._dynamo.maybe_mark_dynamic(tensor, 0)  # one compilation serves every size
        bf16 = self.config.bf16 and self.device.type == "cuda"
        autocast = torch.autocast(self.device.type, torch.bfloat16, enabled=bf16, cache_enabled=False)
        with autocast, self.kernels.in_use():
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
