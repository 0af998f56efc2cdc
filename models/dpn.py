"""The Deep Pattern Network (Zhang et al., SIGIR 2024): DIN, plus attention over short runs of events."""

import torch
from torch import Tensor, nn

from dinrec.models.config import ModelConfig
from dinrec.models.din import DIN, Attended, activation_unit
from dinrec.models.inputs import History, Widths
from dinrec.models.ops.attention import top
from dinrec.models.ops.jagged import Segments, pick
from dinrec.models.refiner import Refiner


class DPN(DIN):
    """The head also sees v_p * E_pT, and unless `config.paper` E_pT too.

    Patterns are tensors of positions in time order. A short one starts with -1s, and a missing one is all -1.
    """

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
        if name != self.history:
            return parts
        positions = self.refine(self.retrieve(attended), history)
        patterns = self.encoder(pick(attended.events, positions).flatten(2)).flatten(0, 1)
        recent = _ending_at(history.offsets[1:] - 1, self.options.keep - 1, history.offsets[:-1])
        target = self.encoder(torch.cat([pick(attended.events, recent).flatten(1), history.candidate], 1))
        slots = _slots(positions[:, :, -1] >= 0)
        weights = self.weigh(patterns, target, slots)
        parts.append(slots.sum(weights.unsqueeze(1) * patterns) * target)
        return parts if self.paper else [*parts, target]

    def retrieve(self, attended: Attended) -> Tensor:
        """[B, K, l] the windows that end at the events with the highest weights."""
        segments = attended.segments
        scores = attended.weights.detach() if self.options.retrieval else torch.zeros_like(attended.weights)
        ends = top(scores, segments, self.options.patterns)
        return _ending_at(ends, self.options.window, segments.offsets[:-1].unsqueeze(1))

    @torch.no_grad()
    def refine(self, windows: Tensor, history: History) -> Tensor:
        """[B, K, l] -> [B, K, s] the events that the frozen refinement network rates highest."""
        keep, length = self.options.keep, self.options.window
        if self.refiner is None:
            return windows[:, :, length - keep :]
        if history.refiner_events is None:
            raise ValueError(f"DPN refines the history {self.history!r}, which needs `refiner_events`")
        flat = windows.flatten(0, 1)
        logits = self.refiner(pick(history.refiner_events, flat), flat >= 0)
        best = logits.argsort(dim=1, stable=True)[:, length - keep :]
        return flat.gather(1, best.sort(1).values).view(*windows.shape[:2], keep)

    def weigh(self, patterns: Tensor, target: Tensor, slots: Segments) -> Tensor:
        """[B * K, D], [B, D] -> [B * K] a(E_pT, E_pk)"""
        if self.unit is None:
            return slots.softmax(torch.zeros_like(slots.real, dtype=self.encoder.weight.dtype))
        return self.unit(patterns, target, slots)


def _ending_at(ends: Tensor, length: int, first: Tensor) -> Tensor:
    """[...] -> [..., length] the positions up to each end, with -1 for those before `first`."""
    positions = ends.unsqueeze(-1) + torch.arange(1 - length, 1, device=ends.device)
    return positions.masked_fill(positions < first.unsqueeze(-1), -1)


def _slots(filled: Tensor) -> Segments:
    """[B, K] -> K positions for each sample, of which the filled ones are real."""
    samples, count = filled.shape
    offsets = torch.arange(samples + 1, device=filled.device) * count
    return Segments(offsets, torch.arange(samples * count, device=filled.device) // count, filled.flatten())
