"""What is trained, on which batches and with which loss: any pre-training of the encoders, and then the clicks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinrec.embeddings.lookup import ArrayOrTensor, Lookup, Query
from dinrec.embeddings.tables import Tables
from dinrec.inputs.loader import Loader
from dinrec.models.inputs import Inputs
from dinrec.models.ops.segments import Packed
from dinrec.trainer.model.model import Batch, padded, with_filler
from dinrec.trainer.model.sharded import ShardedModel


class Loaded(NamedTuple):
    """One rank's part of a step."""

    queries: dict[str, Query]
    targets: tuple[ArrayOrTensor, ...]
    largest: list[int]
    """The most rows that any rank has in each of the stage's `growing` groups."""
    batch: Batch | None = None


class Stage(ABC):
    name: str
    tables: dict[str, Tables]
    """The sets of tables that it trains."""
    parameters: dict[str, nn.Parameter]
    steps: int
    """The length of the schedule."""
    events_per_sample: float
    decays = True

    def __init__(self, model: ShardedModel, loader: Loader) -> None:
        self.model, self.loader, self.split = model, loader, loader.data.splits["train"]
        self.stride = loader.share.largest(min(loader.batch_size, len(self.split)))
        """The samples in every step on every rank, filler included."""

    @abstractmethod
    def load(self, step: int) -> Loaded:
        """Read and pack a batch with NumPy alone, so in any thread."""

    @abstractmethod
    def inputs(self, loaded: Loaded, lookups: Mapping[str, Lookup]) -> Any:
        """Finish an uploaded batch's lookups, and give what `loss` takes first."""

    @abstractmethod
    def loss(self, inputs: Any, *targets: Tensor) -> Tensor:
        """This rank's term of the global batch's mean loss."""

    @abstractmethod
    def growing(self, inputs: Any) -> list[list[Tensor]]:
        """The groups of tensors whose number of rows varies between steps. Rows of zeros don't change the loss."""


class ClickStage(Stage):
    name = "train"

    def __init__(self, model: ShardedModel, loader: Loader) -> None:
        super().__init__(model, loader)
        self.tables = {key: tables for key, tables in model.tables.items() if key not in model.pretrained}
        self.parameters = model.tower.click_parameters()
        self.steps = model.job.train.epochs * loader.steps_per_epoch
        self.events_per_sample = 1 + sum(map(self.split.mean_length, model.job.all_histories))
        # Keeping a share of the negatives raises the odds by its inverse. The tower learns the true odds.
        self._offset = -math.log(model.job.kept_negatives)

    def load(self, step: int) -> Loaded:
        samples, sizes = self.loader.batch(step)
        shared = self.split.shares_histories  # the same in every step, so that one captured graph serves all
        batch = self.model.pack(samples, self.stride, shared=shared, real=samples.weight > 0)
        targets = padded(samples.label, self.stride), padded(samples.weight, self.stride)
        largest = [rows for history in self.model.spec.histories for rows in sizes[history.name]]
        return Loaded(batch.queries, targets, largest, batch._replace(queries={}))

    def inputs(self, loaded: Loaded, lookups: Mapping[str, Lookup]) -> Inputs:
        assert loaded.batch
        return self.model.inputs(loaded.batch, lookups)

    def loss(self, inputs: Inputs, *targets: Tensor) -> Tensor:
        label, weight = targets
        logits, auxiliary_losses = self.model.tower(inputs)
        loss = F.binary_cross_entropy_with_logits(logits + self._offset, label, weight, reduction="sum")
        for auxiliary in auxiliary_losses:
            loss = loss + (auxiliary * weight).sum()
        return loss

    def growing(self, inputs: Inputs) -> list[list[Tensor]]:
        """For each history, those with a row per event, and those with a row per pair."""
        groups = []
        for events, _, layout, own_events in inputs.histories:
            assert isinstance(layout, Packed)
            groups.append([events] if own_events is None else [events, own_events])
            groups.append([] if layout.is_pair is None else [layout.is_pair])
        return groups


class PretrainingStage(Stage):
    """All encoders that pre-train do so side by side, for as long as the longest asks."""

    name = "pretrain"
    decays = False  # it is short, and far from converged when it ends

    def __init__(self, model: ShardedModel, loader: Loader) -> None:
        super().__init__(model, loader)
        self._tasks = model.tower.pretrainings()
        self.tables = {key: tables for key, tables in model.tables.items() if key in model.pretrained}
        of_clicks = model.tower.click_parameters()
        self.parameters = {name: p for name, p in model.tower.named_parameters() if name not in of_clicks}
        self.steps = max(task.steps(loader.steps_per_epoch) for task in self._tasks.values())
        self.events_per_sample = sum(task.length for task in self._tasks.values())

    def load(self, step: int) -> Loaded:
        """Every rank draws the examples of the global batch, and keeps its share."""
        rows, random = self.loader.rows(step), self.loader.pretraining_random(step)
        queries, all_targets = {}, list[ArrayOrTensor]()
        for index, task in self._tasks.items():
            history, tables = self.model.spec.histories[index].name, self.model.own_tables(index)
            positions, targets = task.draw(*self.split.spans(history, rows), random)
            mine = self.loader.share.of(len(positions))
            events = {name: ids[positions[mine].ravel()] for name, ids in self.split.events(history).items()}
            queries[tables.key] = self.model.own_query(tables, events)
            weights = np.full(len(positions), 1 / max(len(positions), 1), np.float32)
            all_targets += [padded(targets[mine], self.stride), padded(weights[mine], self.stride)]
        return Loaded(queries, tuple(all_targets), [])

    def inputs(self, loaded: Loaded, lookups: Mapping[str, Lookup]) -> list[Tensor]:
        """[stride, length, R] for each task."""
        examples = []
        for index, task in self._tasks.items():
            (events,) = lookups[self.model.own_tables(index).key].vectors().groups
            examples.append(with_filler(events, self.stride * task.length).unflatten(0, (self.stride, task.length)))
        return examples

    def loss(self, inputs: list[Tensor], *targets: Tensor) -> Tensor:
        terms = zip(self._tasks.values(), inputs, targets[::2], targets[1::2], strict=True)
        return torch.stack([(task.loss(events, wanted) * weight).sum() for task, events, wanted, weight in terms]).sum()

    def growing(self, inputs: list[Tensor]) -> list[list[Tensor]]:
        return []


def stages_of(model: ShardedModel, loader: Loader) -> list[Stage]:
    kinds = (PretrainingStage, ClickStage) if model.pretrained else (ClickStage,)
    return [kind(model, loader) for kind in kinds]
