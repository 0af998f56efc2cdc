"""DPN's refinement network, which tells a pattern's events from the noise between them."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from dinrec.models.encoders.dpn import DPNConfig
from dinrec.models.parts import Pretraining

_STEPS = 2000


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


class RefinerPretraining(Pretraining):
    """Teaches the network to find s consecutive events among l - s random ones."""

    def __init__(self, refiner: Refiner, config: DPNConfig) -> None:
        self.module, self.length = refiner, config.window
        self._keep, self._epochs = config.keep, config.pretrain_epochs

    def steps(self, steps_per_epoch: int) -> int:
        epochs = self._epochs or min(4, max(1, _STEPS / steps_per_epoch))
        return math.ceil(epochs * steps_per_epoch)

    def draw(
        self, starts: NDArray[Any], lengths: NDArray[Any], random: np.random.Generator
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """A window from each long enough history, and which of its events are the pattern's.

        The last event stays last. The noise comes from the batch's histories too, so that it is as popular as the
        pattern is.
        """
        long_enough = lengths >= self._keep
        starts, lengths = starts[long_enough], lengths[long_enough]
        wanted = np.tile(np.arange(self.length) >= self.length - self._keep, (len(starts), 1))
        wanted[:, :-1] = random.permuted(wanted[:, :-1], axis=1)
        pattern_starts = starts + random.integers(lengths - self._keep + 1)
        pattern = pattern_starts[:, None] + wanted.cumsum(1) - 1
        donors = random.integers(max(1, len(starts)), size=wanted.shape)
        noise = starts[donors] + random.integers(lengths[donors])
        return np.where(wanted, pattern, noise), wanted

    def loss(self, events: Tensor, targets: Tensor) -> Tensor:
        """Minus the sum of log o_j over the pattern's events, where o is a softmax over the window."""
        logits: Tensor = self.module(events, torch.ones_like(targets))
        return -(logits.log_softmax(1) * targets).sum(1)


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
