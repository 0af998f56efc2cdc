"""Fully connected layers, shared by the activation unit and the heads."""

from collections.abc import Callable, Sequence
from itertools import pairwise

from torch import Tensor, nn

from dinrec.models.config import Activation
from dinrec.models.layers.dice import Dice

_ACTIVATIONS: dict[str, Callable[[int], nn.Module]] = {"dice": Dice, "prelu": nn.PReLU, "relu": lambda _: nn.ReLU()}


class MLP(nn.Module):
    def __init__(self, width: int, hidden: Sequence[int], activation: Activation, outputs: int = 1) -> None:
        super().__init__()
        self.first, *rest = (nn.Linear(a, b) for a, b in pairwise([width, *hidden, outputs]))
        self.rest = nn.ModuleList(rest)
        self.activations = nn.ModuleList(map(_ACTIVATIONS[activation], hidden))

    def forward(self, x: Tensor, real: Tensor) -> Tensor:
        """[N, width], [N] -> [N, outputs]"""
        return self.after_first(self.first(x), real)

    def after_first(self, s: Tensor, real: Tensor) -> Tensor:
        """The same, for a caller that has a quicker way to the first layer's output."""
        for activation, layer in zip(self.activations, self.rest, strict=True):
            assert isinstance(layer, nn.Linear)
            s = activation.then(layer, s, real) if isinstance(activation, Dice) else layer(activation(s))
        return s.to(self.first.weight.dtype)
