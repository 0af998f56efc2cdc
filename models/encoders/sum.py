"""The base model of the DIN paper, which pools a history without a look at the candidate."""

from dinrec.models.config import ModelConfig
from dinrec.models.inputs import History
from dinrec.models.parts import Encoded, Encoder
from dinrec.models.registry import EncoderConfig, register_encoder
from dinrec.models.spec import HistorySpec


class Sum(Encoder):
    """sum_k e_k"""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, history: History) -> Encoded:
        return Encoded(history.pairs.sum(history.events))


@register_encoder("sum")
class SumConfig(EncoderConfig):
    def build(self, model: ModelConfig, history: HistorySpec) -> Encoder:
        return Sum(history.width)
