"""A new encoder with a setting, in one file that is also a `dinrec` command which knows it.

python examples/own_encoder.py train job.toml --out run --set model.name=dot model.dot.temperature=2.0 --nproc 2
"""

import torch
from pydantic import Field
from torch import nn

from dinrec.launch.cli import main
from dinrec.models import Encoded, Encoder, EncoderConfig, History, HistorySpec, ModelConfig, register_encoder


class DotAttention(Encoder):
    """Softmax attention by dot products, with a query made from the candidate."""

    def __init__(self, width: int, temperature: float) -> None:
        super().__init__()
        self.width, self.temperature = 2 * width, temperature
        self.queries = nn.Linear(width, width)

    def forward(self, history: History) -> Encoded:
        scores = history.pairs.dot(history.events, self.queries(history.candidate))
        weights = history.pairs.softmax(scores / self.temperature)
        interest = history.pairs.pool(history.events, weights)
        return Encoded(torch.cat([interest, interest * history.candidate], 1), weights)


@register_encoder("dot")
class DotConfig(EncoderConfig):
    """The job's `[model.dot]`."""

    temperature: float = Field(1.0, gt=0)

    def build(self, model: ModelConfig, history: HistorySpec) -> Encoder:
        return DotAttention(history.width, self.temperature)


if __name__ == "__main__":
    main()
