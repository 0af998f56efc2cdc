"""The base model and the Deep Interest Network (Zhou et al., KDD 2018)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from dinrec.models.attention import ActivationUnit
from dinrec.models.config import ModelConfig
from dinrec.models.inputs import History, Inputs, Widths
from dinrec.models.mlp import MLP
from dinrec.models.ops.attention import Layout, pool
from dinrec.models.recency import Recency
from dinrec.models.tower import Tower


class Base(Tower):
    """MLP([profile and context; e_T; sum_k e_k])"""

    def __init__(self, config: ModelConfig, widths: Widths) -> None:
        super().__init__(config, widths)
        self.head = MLP(widths.features + sum(widths.histories.values()), config.head_layers, config.activation)

    def forward(self, inputs: Inputs) -> Tensor:
        sums = [history.layout(inputs.real).sum(history.events) for history in inputs.histories.values()]
        return self.head(torch.cat([inputs.features, *sums], 1), inputs.real)


class Attended(NamedTuple):
    """One history, seen from the candidates."""

    events: Tensor
    """[P, D] e_k"""
    segments: Layout
    weights: Tensor
    """[P] a(e_k, e_T)"""
    interest: Tensor
    """[B, D] v_T = sum_k a(e_k, e_T) e_k"""
    total: Tensor
    """[B, D] sum_k e_k"""


class Interest(nn.Module):
    """Attention from the candidate over one history."""

    def __init__(self, config: ModelConfig, width: int) -> None:
        super().__init__()
        self.recency = None if config.paper else Recency(width)
        self.unit = activation_unit(config, width)

    def forward(self, history: History, real: Tensor) -> Attended:
        events, segments = history.events, history.layout(real)
        if self.recency is not None:
            events = self.recency(events, segments.distance())
        weights = self.unit(events, history.candidate, segments)
        return Attended(events, segments, weights, *pool(events, weights, segments))


class DIN(Tower):
    """MLP([profile and context; e_T; v_T]), and unless `config.paper` also over sum_k e_k and v_T * e_T."""

    def __init__(self, config: ModelConfig, widths: Widths, extra_width: int = 0) -> None:
        super().__init__(config, widths)
        self.sums, self.products = not config.paper or config.name == "dpn", not config.paper
        self.interests = nn.ModuleList(Interest(config, width) for width in widths.histories.values())
        width = widths.features + (1 + self.sums + self.products) * sum(widths.histories.values())
        self.head = MLP(width + extra_width, config.head_layers, config.activation)

    def forward(self, inputs: Inputs) -> Tensor:
        parts = [inputs.features]
        for (name, history), interest in zip(inputs.histories.items(), self.interests, strict=True):
            parts += self.summarise(name, history, interest(history, inputs.real))
        return self.head(torch.cat(parts, 1), inputs.real)

    def summarise(self, name: str, history: History, attended: Attended) -> list[Tensor]:
        """What the head sees of one history. A subclass that adds to it passes the `extra_width`."""
        parts = [attended.interest]
        if self.sums:
            parts.append(attended.total)
        if self.products:
            parts.append(attended.interest * history.candidate)
        return parts


def activation_unit(config: ModelConfig, width: int) -> ActivationUnit:
    return ActivationUnit(width, config.attention_layers, config.attention, config.activation, config.softmax)
