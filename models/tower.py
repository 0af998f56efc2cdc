"""What the trainer needs of a model."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from dinrec.models.config import ModelConfig
from dinrec.models.inputs import Inputs, Widths
from dinrec.models.mlp import MLP


class Tower(nn.Module, ABC):
    """Everything between the looked-up vectors and the logit. It is replicated on every rank."""

    head: MLP
    """Gives the logit. Training starts its last bias at the label's log odds."""

    def __init__(self, config: ModelConfig, widths: Widths) -> None:
        super().__init__()

    @abstractmethod
    def forward(self, inputs: Inputs) -> Tensor:
        """[B] logits."""
