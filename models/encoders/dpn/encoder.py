"""Retrieving patterns, refining them, and attending to them."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinrec.models.config import ModelConfig
from dinrec.models.encoders.din import DIN, activation_unit
from dinrec.models.encoders.dpn import DPNConfig
from dinrec.models.encoders.dpn.refiner import Refiner, RefinerPretraining
from dinrec.models.inputs import History
from dinrec.models.ops.pairs import pick
from dinrec.models.parts import Encoded, Pretraining
from dinrec.models.spec import HistorySpec


class DPN(DIN):
    """DIN's vectors with the sum, then v_p * E_pT, and unless `model.paper` E_pT too."""

    def __init__(self, model: ModelConfig, config: DPNConfig, history: HistorySpec) -> None:
        super().__init__(model, history, with_sum=True)
        self.model, self.config, self.history = model, config, history
        self.width += history.width if model.paper else 2 * history.width

    def add_layers(self) -> None:
        self.patterns = PatternAttention(self.model, self.config, self.history)

    def forward(self, history: History) -> Encoded:
        attended = super().forward(history)
        found = self.patterns(history, attended.weights)
        vectors = [attended.vector, found.interest * found.target]
        if not self.patterns.paper:
            vectors.append(found.target)
        return Encoded(torch.cat(vectors, 1), attended.weights)

    def pretraining(self) -> Pretraining | None:
        refiner = self.patterns.refiner
        return None if refiner is None else RefinerPretraining(refiner, self.config)

    def explain(self, history: History) -> dict[str, list[dict[str, Any]]]:
        found = self.patterns(history, super().forward(history).weights)
        patterns = [
            {"retrieved": window[window >= 0].tolist(), "kept": kept[kept >= 0].tolist(), "weight": float(weight)}
            for window, kept, weight in zip(found.windows[0], found.kept[0], found.weights, strict=True)
            if window[-1] >= 0
        ]
        return {"patterns": patterns}


class Patterns(NamedTuple):
    """Positions are rows of the events, in time order. A short pattern starts with -1s, and a missing one is all -1."""

    windows: Tensor
    """[B, K, l] the retrieved positions."""
    kept: Tensor
    """[B, K, s] those left after refinement."""
    weights: Tensor
    """[B * K] a(E_pT, E_pk)"""
    interest: Tensor
    """[B, D] v_p = sum_k a(E_pT, E_pk) E_pk"""
    target: Tensor
    """[B, D] E_pT, of the newest s - 1 events and the candidate."""


class PatternAttention(nn.Module):
    """Patterns are made of the events as looked up, without their distances: an old run can then equal a new one."""

    def __init__(self, model: ModelConfig, config: DPNConfig, history: HistorySpec) -> None:
        super().__init__()
        self.paper, self.retrieval = model.paper, config.retrieval
        self.count, self.window, self.keep = config.patterns, config.window, config.keep
        self.encoder = nn.Linear(config.keep * history.width, history.width)
        self.unit = activation_unit(model, history.width) if config.pattern_attention else None
        self.refiner = Refiner(history.own_tables.width, config.window) if history.own_tables else None

    def forward(self, history: History, event_weights: Tensor) -> Patterns:
        windows = self.retrieve(history, event_weights)
        kept = self.refine(history, windows)
        encoded = self.encoder(pick(history.events, kept).flatten(2)).flatten(0, 1)
        first, end = history.pairs.bounds()
        recent = pick(history.events, _ending_at(end - 1, self.keep - 1, first))
        target = self.encoder(torch.cat([recent.flatten(1), history.candidate], 1))
        slots = history.pairs.slots(windows[:, :, -1] >= 0)
        if self.unit is None:
            weights = slots.softmax(torch.zeros_like(slots.real, dtype=history.events.dtype))
        else:
            weights = self.unit(encoded, target, slots)
        return Patterns(windows, kept, weights, slots.pool(encoded, weights), target)

    @torch.no_grad()
    def retrieve(self, history: History, event_weights: Tensor) -> Tensor:
        """[B, K, l] the windows that end at the events with the highest weights.

        Nothing ties a weight's sign to relevance, so unless `model.paper` the cosine with the candidate is added.
        """
        pairs, scores = history.pairs, event_weights.detach()
        if not self.retrieval:
            scores = torch.zeros_like(scores)
        elif not self.paper:
            scores = scores + pairs.dot(F.normalize(history.events), F.normalize(history.candidate))
        first, _ = pairs.bounds()
        return _ending_at(pairs.top(scores, self.count), self.window, first.unsqueeze(1))

    @torch.no_grad()
    def refine(self, history: History, windows: Tensor) -> Tensor:
        """[B, K, l] -> [B, K, s] the events that the frozen refinement network rates highest. Ties go to the later."""
        if self.refiner is None:
            return windows[:, :, self.window - self.keep :]
        assert history.own_events is not None
        positions, slot = windows.flatten(0, 1), torch.arange(self.window, device=windows.device)
        logits = self.refiner(pick(history.own_events, positions), positions >= 0)
        # For so few events, comparing all pairs beats sorting, and it exports.
        mine, other = logits.unsqueeze(2), logits.unsqueeze(1)
        beaten_by = (other > mine) | ((other == mine) & (slot > slot.unsqueeze(1)))
        chosen = beaten_by.long().sum(2) < self.keep
        place = chosen.long().cumsum(1) * chosen  # from 1 to s, and 0 for the others
        at_place = place.unsqueeze(1) == slot[: self.keep, None] + 1
        kept = (at_place * positions.unsqueeze(1)).sum(2)
        return kept.view(*windows.shape[:2], self.keep)


def _ending_at(ends: Tensor, length: int, first: Tensor) -> Tensor:
    """[...] -> [..., length] the positions up to each end, with -1 for those before `first`."""
    positions = ends.unsqueeze(-1) + torch.arange(1 - length, 1, device=ends.device)
    return positions.masked_fill(positions < first.unsqueeze(-1), -1)
