"""What an encoder and a head must do. Shapes must not depend on values, or a GPU can't capture the step."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from dinrec.models.inputs import History


class Encoded(NamedTuple):
    vector: Tensor
    """[B, width] what the head sees of the history."""
    weights: Tensor | None = None
    """[P] each pair's attention weight, for `explain`."""
    loss: Tensor | None = None
    """[B] an auxiliary loss, which training adds to each candidate's log loss."""


class Encoder(nn.Module, ABC):
    """Sums up one history for each candidate."""

    width: int

    @abstractmethod
    def forward(self, history: History) -> Encoded: ...

    def add_layers(self) -> None:
        """Called once all encoders and the head exist. Layers made here don't shift the others' random weights."""

    def pretraining(self) -> "Pretraining | None":
        """A stage that runs before the clicks. What it trains, with the encoder's own tables, is then frozen."""
        return None

    def explain(self, history: History) -> dict[str, list[dict[str, Any]]]:
        """Lists that `explain` shows beside the weights, for a single candidate."""
        return {}


class Head(nn.Module, ABC):
    """Turns the features and the encoders' vectors, side by side, into logits."""

    @abstractmethod
    def forward(self, x: Tensor, real: Tensor) -> Tensor:
        """[B, width], [B] -> [B, outputs]"""

    @property
    def output_layer(self) -> nn.Linear:
        """Training starts its bias at the label's log odds. By default it is the last linear layer."""
        return [module for module in self.modules() if isinstance(module, nn.Linear)][-1]


class Pretraining(ABC):
    """Trains a module and an encoder's own tables on W examples a step, each made of `length` events."""

    module: nn.Module
    length: int

    @abstractmethod
    def steps(self, steps_per_epoch: int) -> int: ...

    @abstractmethod
    def draw(
        self, starts: NDArray[Any], lengths: NDArray[Any], random: np.random.Generator
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """From where each history of a global batch lies: [W, length] events' positions, and [W, ...] targets.

        There may be no more examples than histories.
        """

    @abstractmethod
    def loss(self, events: Tensor, targets: Tensor) -> Tensor:
        """[W, length, R], [W, ...] -> [W]"""
