"""What is trained, on which batches and with which loss: DPN's pre-training, and the clicks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinrec.embeddings.exchange import Packed, Request
from dinrec.embeddings.tables import Tables
from dinrec.inputs.loader import Loader
from dinrec.models.dpn import DPN
from dinrec.models.inputs import Inputs
from dinrec.trainer.model import Batch, Model, fitted, padded

_PRETRAINING_STEPS = 2000


class Loaded(NamedTuple):
    """One rank's part of a step."""

    batch: Any
    targets: tuple[Packed, ...]
    most: list[int]
    """The most rows that any rank has in each `growing` group."""


class Stage(ABC):
    name: str
    tables: Tables
    parameters: dict[str, nn.Parameter]
    steps: int
    """The length of the schedule."""
    events_per_sample: float
    decays = True

    def __init__(self, model: Model, loader: Loader) -> None:
        self.model, self.loader = model, loader
        self.stride = loader.share.most(min(loader.batch_size, len(loader.data.splits["train"])))
        """The samples in every step on every rank, filler included."""

    @abstractmethod
    def load(self, step: int) -> Loaded:
        """Read and pack a batch with NumPy alone, so in any thread."""

    @abstractmethod
    def send(self, batch: Any) -> Callable[[], Any]:
        """Start the exchange of an uploaded batch's ids. The call returned gives the loss its inputs."""

    @abstractmethod
    def loss(self, inputs: Any, *targets: Tensor) -> Tensor:
        """This rank's term of the global batch's mean loss."""

    @abstractmethod
    def growing(self, inputs: Any) -> list[list[Tensor]]:
        """The groups of tensors whose number of rows varies between steps. Rows of zeros don't change the loss."""


class Clicks(Stage):
    name = "train"

    def __init__(self, model: Model, loader: Loader) -> None:
        super().__init__(model, loader)
        self.tables, self.steps = model.tables, model.job.train.epochs * loader.steps_per_epoch
        self.parameters = {name: p for name, p in model.tower.named_parameters() if not name.startswith("refiner.")}
        split, job = loader.data.splits["train"], model.job
        self.events_per_sample = 1 + sum(map(split.mean_length, job.all_histories))
        # Keeping a share of the negatives raises the odds by its inverse. The tower learns the true odds.
        self._offset = -math.log(job.data.kept_negatives) if job.data else 0.0
        with torch.no_grad():  # Adam would need thousands of steps to move the bias to a rare label's odds.
            model.tower.head.last.bias.fill_(split.log_odds() - self._offset)

    def load(self, step: int) -> Loaded:
        samples, _, most = self.loader.batch(step)
        targets = padded(samples.label, self.stride), padded(samples.weight, self.stride)
        return Loaded(self.model.pack(samples, self.stride, training=True), targets, most)

    def send(self, batch: Batch) -> Callable[[], Inputs]:
        return self.model.send(batch)

    def loss(self, inputs: Inputs, *targets: Tensor) -> Tensor:
        label, weight = targets
        return F.binary_cross_entropy_with_logits(
            self.model.tower(inputs) + self._offset, label, weight, reduction="sum"
        )

    def growing(self, inputs: Inputs) -> list[list[Tensor]]:
        return [
            [events for events in (history.events, history.refiner_events) if events is not None]
            for history in inputs.histories.values()
        ]


class Pretraining(Stage):
    name = "pretrain"
    decays = False  # it is short, and far from converged when it ends

    def __init__(self, model: Model, loader: Loader) -> None:
        super().__init__(model, loader)
        assert isinstance(model.tower, DPN)
        assert model.tower.refiner
        assert model.refiner_tables
        self.tables, self.refiner, self.options = (
            model.refiner_tables,
            model.tower.refiner,
            model.job.model.dpn,
        )
        epochs = self.options.pretrain_epochs or min(4, max(1, _PRETRAINING_STEPS / loader.steps_per_epoch))
        self.steps = math.ceil(epochs * loader.steps_per_epoch)
        self.parameters, self.events_per_sample = dict(self.refiner.named_parameters()), self.options.window

    def load(self, step: int) -> Loaded:
        windows = self.loader.windows(step, self.model.job.pattern_history, self.options.window, self.options.keep)
        weights = (windows.wanted / max(windows.total, 1)).astype("float32")
        return Loaded(self.model.refiner_request(windows.events), (padded(weights, self.stride),), [])

    def send(self, batch: Request) -> Callable[[], Tensor]:
        receive, window = self.model.send_to_refiner(batch), self.options.window
        return lambda: fitted(receive(), self.stride * window).unflatten(0, (self.stride, window))

    def loss(self, inputs: Tensor, *targets: Tensor) -> Tensor:
        return self.refiner.loss(inputs, *targets).sum()

    def growing(self, inputs: Tensor) -> list[list[Tensor]]:
        return []


def stages_of(model: Model, loader: Loader) -> list[Stage]:
    kinds = (Pretraining, Clicks) if model.job.model.refines else (Clicks,)
    return [kind(model, loader) for kind in kinds]
