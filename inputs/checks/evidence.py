"""How much one column says about the label. The checks and `init` share these measures."""

from math import log

import numpy as np

from dinrec.inputs.checks.values import is_number, mid_ranks
from dinrec.inputs.samples import Array

GIVEAWAY_AUC = 0.97

_BINS = 32


def auc(scores: Array, label: Array) -> float:
    ranks = mid_ranks(scores)
    return float(0.5 + ranks[label].mean() - ranks[~label].mean())


def auc_alone(values: Array, label: Array) -> float:
    """What a model could make of this column alone: of each value's label rate, and of a number's size."""
    by_rate = auc(_rates_of_other_half(values, label), label)
    by_size = auc(values, label) if is_number(values) else 0.5
    return max(by_rate, by_size, 1 - by_size)


def surprise(positives: int, count: int, rate: float) -> float:
    """Minus the logarithm of Chernoff's bound on the chance of so many positives in `count` rows picked blindly."""
    sides = ((positives, rate), (count - positives, 1 - rate))
    return sum(found * log(found / count / share) for found, share in sides if found)


def _rates_of_other_half(values: Array, label: Array) -> Array:
    """Each row's score is its value's label rate in the other half of the rows, so that no id is learnt by heart."""
    codes = (mid_ranks(values) * _BINS).astype(int) if is_number(values) else np.unique(values, return_inverse=True)[1]
    half = np.empty(len(label), int)
    half[np.argsort(label, kind="stable")] = np.arange(len(label)) % 2
    cells, size = 2 * codes + half, 2 * codes.max() + 2
    rates = (np.bincount(cells, label, size) + label.mean()) / (np.bincount(cells, minlength=size) + 1)
    return rates[cells ^ 1]
