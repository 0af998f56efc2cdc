"""Exact, weighted metrics over a whole evaluation set. One that the labels leave undefined is None."""

import math

import numpy as np
import torch
from torch import Tensor

from dinrec.inputs.samples import Array

Metrics = dict[str, float | None]

_BYTES_PER_ROW = 256
"""The most that measuring holds at once."""


def measure(
    logits: Array, labels: Array, weights: Array, groups: Array | None, device: torch.device | None = None
) -> Metrics:
    """On `device` if it has the room: a host would take longer to sort the scores than a GPU took to make them."""
    if device and device.type == "cuda" and _BYTES_PER_ROW * len(logits) > torch.cuda.mem_get_info(device)[0]:
        device = None
    logit, label, weight = (torch.tensor(array, device=device).double() for array in (logits, labels, weights))
    logit, order = logit.sort(stable=True)
    label, weight = label[order], weight[order]
    positive, negative = weight * label, weight * (1 - label)
    total = float(weight.sum())
    rate = float(positive.sum()) / total
    losses = torch.logaddexp(torch.zeros_like(logit), torch.where(label == 1, -logit, logit))
    logloss = float((losses * weight).sum()) / total
    auc, _ = _mean_auc(logit, positive, negative, torch.zeros_like(order))
    gauc = left_out = None
    if groups is not None:
        group, by_group = torch.tensor(groups.astype(np.int64), device=device)[order].sort(stable=True)
        gauc, left_out = _mean_auc(logit[by_group], positive[by_group], negative[by_group], group)
    entropy = None if auc is None else -rate * math.log(rate) - (1 - rate) * math.log1p(-rate)
    return {
        "auc": auc,
        "gauc": gauc,
        "logloss": logloss,
        "rows": len(logit),
        "normalized_entropy": logloss / entropy if entropy else None,
        "calibration": float((logit.sigmoid() * weight).sum()) / total / rate if rate else None,
        "groups_left_out": left_out,
    }


def relative_improvement(auc: float, base_auc: float) -> float:
    """RelaImpr: the gain in AUC above chance."""
    return (auc - 0.5) / (base_auc - 0.5) - 1


def _mean_auc(score: Tensor, positive: Tensor, negative: Tensor, group: Tensor) -> tuple[float | None, int]:
    """The groups' AUCs averaged by weight, and the number of groups with only one label.

    Rows are sorted by group and then by score. A tie counts as half.
    """
    new_group = _changes(group)
    new_tie = new_group | _changes(score)
    positive, negative = _sums_of_runs(new_tie, positive, negative)
    new_group = new_group[new_tie]
    below = negative.cumsum(0) - negative
    below -= below[new_group][new_group.cumsum(0) - 1]
    wins, positives, negatives = _sums_of_runs(new_group, positive * (below + negative / 2), positive, negative)
    both = (positives > 0) & (negatives > 0)
    left_out = int((~both).sum())
    if left_out == len(both):
        return None, left_out
    wins, positives, negatives = wins[both], positives[both], negatives[both]
    sizes = positives + negatives
    return float((wins / (positives * negatives) * sizes).sum() / sizes.sum()), left_out


def _changes(values: Tensor) -> Tensor:
    """True where a run of equal values starts."""
    return torch.cat([torch.ones_like(values[:1], dtype=torch.bool), values[1:] != values[:-1]])


def _sums_of_runs(starts: Tensor, *columns: Tensor) -> list[Tensor]:
    """Each column's sum over each run."""
    run = starts.cumsum(0) - 1
    runs = int(run[-1]) + 1
    return [column.new_zeros(runs).index_add_(0, run, column) for column in columns]
