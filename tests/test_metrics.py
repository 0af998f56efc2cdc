import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss, roc_auc_score

from dinrec.trainer.evaluation.metrics import measure, relative_improvement


@given(st.integers(0, 10_000), st.integers(20, 200))
def test_metrics_match_scikit_learn(seed, count):
    random = np.random.default_rng(seed)
    logit, label = random.integers(-3, 4, count) / 2, np.append([0, 1], random.integers(2, size=count - 2))
    weight, group = random.uniform(0.1, 3, count), np.append([0, 0], random.integers(12, size=count - 2))
    p, rate = 1 / (1 + np.exp(-logit)), np.average(label, weights=weight)
    users = [mine for user in set(group) if len(set(label[mine := group == user])) == 2]
    aucs = [roc_auc_score(label[mine], p[mine], sample_weight=weight[mine]) for mine in users]
    loss = log_loss(label, p, sample_weight=weight)
    assert measure(logit, label, weight, group) == pytest.approx(
        {
            "auc": roc_auc_score(label, p, sample_weight=weight),
            "gauc": np.average(aucs, weights=[weight[mine].sum() for mine in users]),
            "logloss": loss,
            "rows": count,
            "normalized_entropy": loss / log_loss(label, np.full(count, rate), sample_weight=weight),
            "calibration": np.average(p, weights=weight) / rate,
            "groups_left_out": len(set(group)) - len(users),
        }
    )


def test_gauc_by_hand():
    """User 1 has 3 rows and AUC (1 + 1/2) / 2, user 2 has 2 rows and AUC 0, and user 3 has only one label."""
    group, label, logit = np.array([(1, 1, 2), (2, 0, 5), (3, 1, 0), (1, 0, 2), (2, 1, 4), (1, 0, 1), (3, 1, 9)]).T
    metrics = measure(logit, label, np.ones(7), group)
    assert (metrics["gauc"], metrics["groups_left_out"]) == (pytest.approx((3 * 0.75 + 2 * 0) / 5), 1)


def test_constant_scores_give_one_half():
    metrics = measure(np.zeros(6), np.array([0, 1, 1, 0, 0, 1]), np.ones(6), np.array([0, 0, 0, 1, 1, 1]))
    assert metrics["auc"] == metrics["gauc"] == 0.5


def test_one_label_leaves_the_auc_undefined():
    metrics = measure(np.array([800.0, -1]), np.zeros(2), np.ones(2), np.zeros(2))
    assert metrics["auc"] is metrics["gauc"] is metrics["calibration"] is None
    assert metrics["logloss"] == pytest.approx((800 + np.log1p(np.exp(-1))) / 2)


def test_relative_improvement():
    assert relative_improvement(0.8, 0.7) == pytest.approx(0.5)
