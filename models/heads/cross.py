"""DCN-V2 (Wang et al., WWW 2021), in its stacked form: cross layers, and then the usual MLP."""

from pydantic import Field
from torch import Tensor, nn

from dinrec.models.config import ModelConfig
from dinrec.models.layers.mlp import MLP
from dinrec.models.parts import Head
from dinrec.models.registry import HeadConfig, register_head


@register_head("cross")
class CrossConfig(HeadConfig):
    layers: int = Field(2, ge=1, le=16)
    """Each raises the degree of the features' products by one."""
    rank: int | None = Field(None, ge=1, le=16_384)
    """Factor each layer's matrix into two of this rank; a full matrix if unset."""

    def build(self, model: ModelConfig, width: int, outputs: int) -> Head:
        return CrossHead(model, self, width, outputs)


class CrossHead(Head):
    """x_{l+1} = x_0 * (W_l x_l + b_l) + x_l"""

    def __init__(self, model: ModelConfig, config: CrossConfig, width: int, outputs: int) -> None:
        super().__init__()
        self.crosses = nn.ModuleList(_matrix(width, config.rank) for _ in range(config.layers))
        self.mlp = MLP(width, model.head_layers, model.activation, outputs)

    def forward(self, x: Tensor, real: Tensor) -> Tensor:
        crossed = x
        for layer in self.crosses:
            crossed = x * layer(crossed) + crossed
        return self.mlp(crossed, real)


def _matrix(width: int, rank: int | None) -> nn.Module:
    if rank is None:
        return nn.Linear(width, width)
    return nn.Sequential(nn.Linear(width, rank, bias=False), nn.Linear(rank, width))
