"""The Deep Pattern Network (Zhang et al., SIGIR 2024): DIN, plus attention over short runs of events."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinrec.models.config import ModelConfig
from dinrec.models.din import DIN, Attended, activation_unit
from dinrec.models.inputs import History, Widths
from dinrec.models.ops.attention import Layout, pool, top
from dinrec.models.ops.grid import Grid
from dinrec.models.ops.jagged import Segments, pick
from dinrec.models.refiner import Refiner


class Patterns(NamedTuple):
    """Positions are in time order. A short pattern starts with -1s, and a missing one is all -1."""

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


class DPN(DIN):
    """The head also sees v_p * E_pT, and unless `config.paper` E_pT too."""

    def __init__(self, config: ModelConfig, widths: Widths) -> None:
        history = config.dpn.history or next(iter(widths.histories))
        width = widths.histories[history]
        super().__init__(config, widths, width if config.paper else 2 * width)
        self.history, self.options, self.paper = history, config.dpn, config.paper
        self.encoder = nn.Linear(config.dpn.keep * width, width)
        self.unit = activation_unit(config, width) if config.dpn.pattern_attention else None
        self.refiner = Refiner(widths.refiner, config.dpn.window) if config.refines else None

    def summarise(self, name: str, history: History, attended: Attended) -> list[Tensor]:
        parts = super().summarise(name, history, attended)
        if name == self.history:
            found = self.patterns(history, attended)
            parts += [found.interest * found.target, *([] if self.paper else [found.target])]
        return parts

    def patterns(self, history: History, attended: Attended) -> Patterns:
        """They are made of the events as looked up, without their distances: an old run can then equal a new one."""
        windows = self.retrieve(history, attended)
        kept = self.refine(windows, history)
        encoded = self.encoder(pick(history.events, kept).flatten(2)).flatten(0, 1)
        first, end = attended.segments.bounds()
        recent = pick(history.events, _ending_at(end - 1, self.options.keep - 1, first))
        target = self.encoder(torch.cat([recent.flatten(1), history.candidate], 1))
        slots = _slots(windows[:, :, -1] >= 0, attended.segments)
        if self.unit is None:
            weights = slots.softmax(torch.zeros_like(slots.real, dtype=history.events.dtype))
        else:
            weights = self.unit(encoded, target, slots)
        return Patterns(windows, kept, weights, pool(encoded, weights, slots)[0], target)

    @torch.no_grad()
    def retrieve(self, history: History, attended: Attended) -> Tensor:
        """[B, K, l] the windows that end at the events with the highest weights.

        Nothing ties a weight's sign to relevance, so unless `config.paper` the cosine with the candidate is added.
        """
        scores = attended.weights.detach()
        if not self.options.retrieval:
            scores = torch.zeros_like(scores)
        elif not self.paper:
            scores = scores + attended.segments.dot(F.normalize(history.events), F.normalize(history.candidate))
        ends = top(scores, attended.segments, self.options.patterns)
        return _ending_at(ends, self.options.window, attended.segments.bounds()[0].unsqueeze(1))

    @torch.no_grad()
    def refine(self, windows: Tensor, history: History) -> Tensor:
        """[B, K, l] -> [B, K, s] the events that the frozen refinement network rates highest. Ties go to the later."""
        keep, length = self.options.keep, self.options.window
        if self.refiner is None:
            return windows[:, :, length - keep :]
        if history.refiner_events is None:
            raise ValueError(f"DPN refines the history {self.history!r}, which needs `refiner_events`")
        flat, slot = windows.flatten(0, 1), torch.arange(length, device=windows.device)
        logits = self.refiner(pick(history.refiner_events, flat), flat >= 0)
        # For so few events, comparing all pairs beats sorting, and it exports.
        mine, other = logits.unsqueeze(2), logits.unsqueeze(1)
        chosen = ((other > mine) | ((other == mine) & (slot > slot.unsqueeze(1)))).long().sum(2) < keep
        place = chosen.long().cumsum(1) * chosen
        return ((place.unsqueeze(1) == slot[:keep, None] + 1) * flat.unsqueeze(1)).sum(2).view(*windows.shape[:2], keep)


def _ending_at(ends: Tensor, length: int, first: Tensor) -> Tensor:
    """[...] -> [..., length] the positions up to each end, with -1 for those before `first`."""
    positions = ends.unsqueeze(-1) + torch.arange(1 - length, 1, device=ends.device)
    return positions.masked_fill(positions < first.unsqueeze(-1), -1)


def _slots(filled: Tensor, like: Layout) -> Layout:
    """[B, K] -> K positions for each sample, of which the filled ones are real."""
    samples, count = filled.shape
    if isinstance(like, Grid):
        return Grid(filled, samples)
    offsets = torch.arange(samples + 1, device=filled.device) * count
    return Segments(offsets, torch.arange(samples * count, device=filled.device) // count, filled.flatten())
