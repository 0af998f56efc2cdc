"""Exact, weighted metrics over a whole evaluation set. One that the labels leave undefined is None."""

import numpy as np

from dinrec.inputs.samples import Array
from dinrec.inputs.scores import probability

Metrics = dict[str, float | None]


def measure(logit: Array, label: Array, weight: Array, group: Array | None) -> Metrics:
    logit, label, weight = (array.astype(np.float64) for array in (logit, label, weight))
    order = np.argsort(logit)
    logit, label, weight = logit[order], label[order], weight[order]
    positive, negative = weight * label, weight * (1 - label)
    rate = positive.sum() / weight.sum()
    logloss = float(np.average(np.logaddexp(0, np.where(label == 1, -logit, logit)), weights=weight))
    auc, _ = _mean_auc(logit, positive, negative, np.zeros(len(logit), np.uint8))
    gauc = left_out = None
    if group is not None:
        by_group = np.argsort(group[order], kind="stable")
        gauc, left_out = _mean_auc(logit[by_group], positive[by_group], negative[by_group], group[order][by_group])
    entropy = None if auc is None else float(-rate * np.log(rate) - (1 - rate) * np.log1p(-rate))
    return {
        "auc": auc,
        "gauc": gauc,
        "logloss": logloss,
        "rows": len(logit),
        "normalized_entropy": logloss / entropy if entropy else None,
        "calibration": float(np.average(probability(logit), weights=weight) / rate) if rate else None,
        "groups_left_out": left_out,
    }


def relative_improvement(auc: float, base_auc: float) -> float:
    """RelaImpr: the gain in AUC above chance."""
    return (auc - 0.5) / (base_auc - 0.5) - 1


def _mean_auc(score: Array, positive: Array, negative: Array, group: Array) -> tuple[float | None, int]:
    """The groups' AUCs averaged by weight, and the number of groups with only one label.

    Rows are sorted by group and then by score. A tie counts as half.
    """
    new_group = np.append(True, group[1:] != group[:-1])
    ties = np.flatnonzero(new_group | np.append(True, score[1:] != score[:-1]))
    positive, negative = np.add.reduceat(positive, ties), np.add.reduceat(negative, ties)
    starts = np.flatnonzero(new_group[ties])
    below = np.cumsum(negative) - negative
    below -= np.repeat(below[starts], np.diff(starts, append=len(ties)))
    wins, positives, negatives = (
        np.add.reduceat(x, starts) for x in (positive * (below + negative / 2), positive, negative)
    )
    both = (positives > 0) & (negatives > 0)
    if not both.any():
        return None, len(starts)
    wins, positives, negatives = wins[both], positives[both], negatives[both]
    return float(np.average(wins / (positives * negatives), weights=positives + negatives)), int((~both).sum())
