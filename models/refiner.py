"""DPN's refinement network, which tells a pattern's events from the noise between them."""

import torch
from torch import Tensor, nn


class Refiner(nn.Module):
    """Position embeddings, two post-norm Transformer layers and an MLP, over windows of l events.

    Its activation is smooth. At ReLU's corner, rounding flips a gradient, and ranks then learn different networks.
    """

    def __init__(self, width: int, window: int) -> None:
        super().__init__()
        self.position = nn.Parameter(0.01 * torch.randn(window, width))
        self.layers = nn.ModuleList(_Layer(width) for _ in range(2))
        self.score = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 1, bias=False))

    def forward(self, events: Tensor, present: Tensor) -> Tensor:
        """[W, l, R], [W, l] -> [W, l] logits. A window near the start of a history has absent slots."""
        x = events + self.position
        for layer in self.layers:
            x = layer(x, present)
        logits: Tensor = self.score(x).squeeze(2).to(self.position.dtype)
        return logits.masked_fill(~present, -torch.inf)

    def loss(self, events: Tensor, wanted: Tensor) -> Tensor:
        """[W, l, R], [W, l] -> [W]: minus the sum of log o_j, each times `wanted`, where o is a softmax."""
        logits: Tensor = self(events, torch.ones_like(wanted, dtype=torch.bool))
        return -(logits.log_softmax(1) * wanted).sum(1)


class _Layer(nn.Module):
    """One head, written out: fused attention kernels are made for long sequences, and crawl on five events."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, 3 * width, bias=False)
        self.feed = nn.Sequential(nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))

    def forward(self, x: Tensor, present: Tensor) -> Tensor:
        query, key, value = self.project(x).chunk(3, 2)
        scores = query @ key.transpose(1, 2) * x.shape[2] ** -0.5
        scores = scores.masked_fill(~present.unsqueeze(1), torch.finfo(scores.dtype).min)
        x = self.norms[0](x + scores.softmax(2) @ value)
        return self.norms[1](x + self.feed(x))
