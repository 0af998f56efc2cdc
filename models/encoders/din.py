"""The Deep Interest Network (Zhou et al., KDD 2018)."""

import torch

from dinrec.models.config import ModelConfig
from dinrec.models.inputs import History
from dinrec.models.layers.attention import ActivationUnit
from dinrec.models.layers.recency import Recency
from dinrec.models.parts import Encoded, Encoder
from dinrec.models.registry import EncoderConfig, register_encoder
from dinrec.models.spec import HistorySpec


class DIN(Encoder):
    """v_T = sum_k a(e_k, e_T) e_k, and unless `model.paper` also sum_k e_k and v_T * e_T."""

    def __init__(self, model: ModelConfig, history: HistorySpec, *, with_sum: bool = False) -> None:
        """`with_sum` adds the sum to the paper's model too."""
        super().__init__()
        self.with_sum, self.with_product = with_sum or not model.paper, not model.paper
        self.width = history.width * (1 + self.with_sum + self.with_product)
        self.recency = None if model.paper else Recency(history.width)
        self.unit = activation_unit(model, history.width)

    def forward(self, history: History) -> Encoded:
        events, pairs = history.events, history.pairs
        if self.recency is not None:
            events = self.recency(events, pairs)
        weights = self.unit(events, history.candidate, pairs)
        interest, total = pairs.pool_and_sum(events, weights)
        vectors = [interest]
        if self.with_sum:
            vectors.append(total)
        if self.with_product:
            vectors.append(interest * history.candidate)
        return Encoded(torch.cat(vectors, 1), weights)


@register_encoder("din")
class DINConfig(EncoderConfig):
    def build(self, model: ModelConfig, history: HistorySpec) -> Encoder:
        return DIN(model, history)


def activation_unit(model: ModelConfig, width: int) -> ActivationUnit:
    return ActivationUnit(width, model.attention_layers, model.attention, model.activation, model.softmax)
