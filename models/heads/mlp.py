"""The papers' head: fully connected layers."""

from torch import Tensor

from dinrec.models.config import ModelConfig
from dinrec.models.layers.mlp import MLP
from dinrec.models.parts import Head
from dinrec.models.registry import HeadConfig, register_head


class MLPHead(Head):
    def __init__(self, model: ModelConfig, width: int, outputs: int) -> None:
        super().__init__()
        self.mlp = MLP(width, model.head_layers, model.activation, outputs)

    def forward(self, x: Tensor, real: Tensor) -> Tensor:
        return self.mlp(x, real)


@register_head("mlp")
class MLPConfig(HeadConfig):
    def build(self, model: ModelConfig, width: int, outputs: int) -> Head:
        return MLPHead(model, width, outputs)
