"""DIN's activation unit."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinrec.models.config import Activation, Attention
from dinrec.models.layers.mlp import MLP
from dinrec.models.ops.pairs import Pairs


class ActivationUnit(nn.Module):
    """a(e_k, e_T): an MLP that weighs each event for a candidate.

    Its input is [e_T, e_k, e_T - e_k, e_T * e_k] for `concat` and [e_T, e_k, vec(e_T (x) e_k)] for `outer`.
    Neither is ever built: the first layer is linear, so its part in e_T alone is computed once per candidate.
    """

    def __init__(
        self,
        width: int,
        hidden: Sequence[int] = (80, 40),
        attention: Attention = "concat",
        activation: Activation = "dice",
        softmax: bool = False,
    ) -> None:
        super().__init__()
        self.outer, self.softmax = attention == "outer", softmax
        self.mlp = MLP(2 * width + width**2 if self.outer else 4 * width, hidden, activation)

    def forward(self, events: Tensor, candidate: Tensor, segments: Pairs) -> Tensor:
        """[E, D], [B, D] -> [P] weights."""
        weights = self.mlp.after_first(self._first_layer(events, candidate, segments), segments.real).squeeze(1)
        return segments.softmax(weights) if self.softmax else weights

    def _first_layer(self, events: Tensor, candidate: Tensor, pairs: Pairs) -> Tensor:
        width, weight, bias = events.shape[1], self.mlp.first.weight, self.mlp.first.bias
        if self.outer:
            of_candidate, of_event, of_product = weight.split([width, width, width**2], 1)
            matrices = of_event.T.flatten().addmm(candidate, of_product.T.reshape(width, -1))
            return pairs.project(events, F.linear(candidate, of_candidate, bias), matrices.unflatten(1, (width, -1)))
        of_candidate, of_event, of_difference, of_product = weight.chunk(4, 1)
        shift = F.linear(candidate, of_candidate + of_difference, bias)
        matrices = torch.stack([of_event - of_difference, of_product]).mT
        return pairs.project_product(events, shift, matrices, candidate)
