"""The layers that end in one number, shared by the activation unit and the head."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from dinrec.models.config import Activation
from dinrec.models.dice import Dice


class MLP(nn.Module):
    def __init__(self, width: int, hidden: Sequence[int], activation: Activation) -> None:
        super().__init__()
        self.first, *rest = (nn.Linear(a, b) for a, b in pairwise([width, *hidden, 1]))
        self.rest = nn.ModuleList(rest)
        make = {"dice": Dice, "prelu": nn.PReLU, "relu": lambda _: nn.ReLU()}[activation]
        self.activations = nn.ModuleList(map(make, hidden))

    def forward(self, x: Tensor, real: Tensor) -> Tensor:
        """[N, width], [N] -> [N]"""
        return self.after_first(self.first(x), real)

    def after_first(self, s: Tensor, real: Tensor) -> Tensor:
        """The same, for a caller that has a quicker way to the first layer's output."""
        for activation, layer in zip(self.activations, self.rest, strict=True):
            s = layer(activation(s, real) if isinstance(activation, Dice) else activation(s))
        return s.squeeze(1).to(self.first.weight.dtype)
