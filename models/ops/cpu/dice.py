"""Dice and the linear layer after it. The activations are never stored: the backward pass makes them again.

Per-column values come repeated for a tile's rows, which turns a tile into one long, vectorised loop.
"""

import numpy as np
import torch
from torch import Tensor

from dinrec.models.ops.cpu.tiles import Array, add_product, kernel, parts, prange, share, sigmoid

_ROWS = 24
_ONE = np.float32(1)


def moments(s: Tensor, real: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    sums, count = torch.zeros(parts(), 2, s.shape[1], dtype=torch.float64), real.sum(dtype=torch.float32)
    _moments(s, real, sums)
    mean, square = sums.sum(0) / count.clamp(min=1)
    return count, mean.float(), (square - mean * mean).clamp(min=0).float()


def dice_forward(s: Tensor, mean: Tensor, scale: Tensor, alpha: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    output = bias.expand(len(s), -1).clone(memory_format=torch.contiguous_format)
    _forward(s, _tiled(mean, scale, alpha), weight.T, output)
    return output


def dice_backward(
    gradient: Tensor, s: Tensor, mean: Tensor, scale: Tensor, alpha: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    direct, of_weight = torch.empty_like(s), s.new_zeros(parts(), *weight.shape)
    partial = s.new_zeros(parts(), 3, _ROWS * s.shape[1])
    _backward(gradient, s, _tiled(mean, scale, alpha), weight, direct, partial, of_weight)
    sums = partial.unflatten(2, (_ROWS, -1)).sum((0, 2))
    return direct, sums[:2], sums[2], of_weight.sum(0)


def add_affine(direct: Tensor, s: Tensor, real: Tensor, factor: Tensor, term: Tensor) -> Tensor:
    _add_affine(direct, s, real, factor, term)
    return direct


def _tiled(*per_column: Tensor) -> Tensor:
    return torch.cat([values for values in per_column for _ in range(_ROWS)]).view(len(per_column), -1)


@kernel
def _moments(parts: int, s: Array, real: Array, sums: Array) -> None:
    for part in prange(parts):
        first, second = sums[part, 0], sums[part, 1]
        for i in range(*share(len(s), part, parts)):
            if real[i]:
                row = s[i]
                for j in range(len(row)):
                    first[j] += row[j]
                    second[j] += np.float64(row[j]) * row[j]


@kernel
def _forward(parts: int, s: Array, tiled: Array, weight: Array, output: Array) -> None:
    for part in prange(parts):
        mean, scale, alpha = tiled[0], tiled[1], tiled[2]
        activations = np.empty((_ROWS, s.shape[1]), np.float32)
        first, last = share(len(s), part, parts)
        for start in range(first, last, _ROWS):
            stop = min(start + _ROWS, last)
            x, y = s[start:stop].ravel(), activations.ravel()
            for i in range(len(x)):
                p = sigmoid((x[i] - mean[i]) * scale[i])
                y[i] = x[i] * (p + (_ONE - p) * alpha[i])
            add_product(output[start:stop], activations, weight)


@kernel
def _backward(
    parts: int, gradient: Array, s: Array, tiled: Array, weight: Array, direct: Array, sums: Array, of_weight: Array
) -> None:
    for part in prange(parts):
        mean, scale, alpha = tiled[0], tiled[1], tiled[2]
        of_z_sum, of_z_times_z, of_alpha = sums[part, 0], sums[part, 1], sums[part, 2]
        activations = np.empty((_ROWS, s.shape[1]), np.float32)
        p, of_z = np.empty(len(mean), np.float32), np.empty(len(mean), np.float32)
        first, last = share(len(s), part, parts)
        for start in range(first, last, _ROWS):
            stop = min(start + _ROWS, last)
            x, y, g = s[start:stop].ravel(), activations.ravel(), direct[start:stop].ravel()
            # Several short loops, since LLVM gives up on vectorising one that writes to many arrays.
            for i in range(len(x)):
                p[i] = sigmoid((x[i] - mean[i]) * scale[i])
                g[i] = 0
            add_product(direct[start:stop], gradient[start:stop], weight)
            for i in range(len(x)):
                leak = g[i] * x[i] * (_ONE - p[i])
                of_alpha[i] += leak
                of_z[i] = leak * p[i] * (_ONE - alpha[i])
            for i in range(len(x)):
                of_z_sum[i] += of_z[i]
                of_z_times_z[i] += of_z[i] * (x[i] - mean[i]) * scale[i]
            for i in range(len(x)):
                gate = p[i] + (_ONE - p[i]) * alpha[i]
                g[i], y[i] = g[i] * gate + of_z[i] * scale[i], x[i] * gate
            add_product(of_weight[part], gradient[start:stop].T, activations[: stop - start])


@kernel
def _add_affine(parts: int, direct: Array, s: Array, real: Array, factor: Array, term: Array) -> None:
    for i in prange(len(s)):
        if real[i]:
            for j in range(s.shape[1]):
                direct[i, j] += s[i, j] * factor[j] + term[j]
