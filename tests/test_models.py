import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import reference
from dinrec.models import Dice, Segments
from dinrec.models.ops.dispatch import REFERENCE
from dinrec.models.ops.grid import Grid
from dinrec.models.probe import check_layouts
from towers import OWNER, assert_same_step, build, gradients, random_inputs, unshared, with_filler

VARIANTS = {
    "base": {"name": "base"},
    "cross": {"name": "sum", "head": "cross"},
    "cross-low-rank": {"head": "cross", "cross": {"layers": 3, "rank": 2}},
    "din": {},
    "din-outer": {"attention": "outer"},
    "din-softmax": {"softmax": True},
    "din-prelu": {"activation": "prelu"},
    "din-relu": {"activation": "relu"},
    "din-deep": {"attention_layers": [7, 5, 3], "head_layers": []},
    "din-paper": {"paper": True},
    "dpn": {"name": "dpn"},
    "dpn-paper": {"name": "dpn", "paper": True},
    "dpn-softmax": {"name": "dpn", "softmax": True},
    "dpn-sizes": {"name": "dpn", "dpn": {"patterns": 2, "window": 3, "keep": 1}},
    "dpn-no-retrieval": {"name": "dpn", "dpn": {"retrieval": False}},
    "dpn-no-refinement": {"name": "dpn", "dpn": {"refinement": False}},
    "dpn-no-pattern-attention": {"name": "dpn", "dpn": {"pattern_attention": False}},
}


def expected_logits(config, tower, inputs):
    histories = []
    for events, candidate, layout, own_events in inputs.histories:
        sizes = layout.offsets.diff().tolist()
        histories.append((events.split(sizes), candidate, None if own_events is None else own_events.split(sizes)))
    return reference.tower(tower.state_dict(keep_vars=True), config, inputs.features, histories, tower.training)


@pytest.mark.parametrize("variant", VARIANTS)
def test_outputs_and_gradients_match_the_reference(variant):
    config, tower = build(VARIANTS[variant])
    inputs = random_inputs(tower)
    for training in (True, False):
        tower.train(training)
        actual, expected = tower(inputs).logits, expected_logits(config, tower, inputs)
        assert_close(actual, expected)
        assert_close(gradients(actual, tower, inputs), gradients(expected, tower, inputs))


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_shares_histories_ignores_filler_and_fits_an_exports_layout(variant):
    assert_same_step(VARIANTS[variant], OWNER, lambda inputs: with_filler(unshared(inputs)))
    assert_same_step(VARIANTS[variant], OWNER, with_filler)
    check_layouts(build(VARIANTS[variant])[1].float())


def test_dice_statistics_move_in_training_only_and_survive_a_reload():
    dice, first, second = Dice(3), torch.randn(100, 3) * 2 + 5, torch.randn(50, 3)
    dice(first)
    assert_close((dice.mean, dice.variance), (first.mean(0), first.var(0, correction=0)))
    dice(second)
    mean = (90 * first.mean(0) + 50 * second.mean(0)) / 140
    assert_close(dice.mean, mean)
    assert_close(dice.variance, (90 * first.var(0, correction=0) + 50 * second.var(0, correction=0)) / 140)
    dice(second[:0])
    scores = dice.eval()(second)
    assert_close(dice.mean, mean)
    reloaded = Dice(3).eval()
    reloaded.load_state_dict(dice.state_dict())
    assert torch.equal(reloaded(second), scores)


def test_dice_keeps_float32_statistics_of_bfloat16_inputs():
    dice, s = Dice(2), (torch.randn(5000, 2) + 30).bfloat16()
    assert dice(s).dtype == torch.bfloat16
    assert_close(dice.variance, s.double().var(0, correction=0).float(), rtol=1e-4, atol=0)


@given(st.lists(st.lists(st.integers(-2, 2), max_size=7), min_size=1, max_size=5), st.integers(1, 4))
def test_retrieval_takes_the_highest_and_of_ties_the_later(lists, count):
    offsets = torch.tensor([0, *map(len, lists)]).cumsum(0)
    scores = torch.tensor([score for scores in lists for score in scores] + [9, 9], dtype=torch.float32)
    expected = [
        ([start + i for i in reference.highest(own, count)] + [-1] * count)[:count]
        for start, own in zip(offsets.tolist(), lists, strict=False)
    ]
    assert Segments.of(offsets, len(scores), REFERENCE).top(scores, count).tolist() == expected
    padded = torch.tensor([[9] * (7 - len(own)) + own for own in lists], dtype=torch.float32)
    found = Grid(padded < 9, len(lists)).top(padded.flatten(), count)
    shifts = 7 * torch.arange(1, len(lists) + 1) - offsets[1:]
    assert torch.where(found < 0, -1, found - shifts.unsqueeze(1)).tolist() == expected


def test_the_refiners_loss_is_a_softmax_over_the_window():
    task, events = build(VARIANTS["dpn"])[1].pretrainings()[0], torch.randn(2, 5, 16, dtype=torch.float64)
    wanted = torch.tensor([[1, 0, 1, 0, 1], [0, 0, 1, 1, 1]], dtype=torch.bool)
    p = {f"{reference.REFINER}.{name}": parameter for name, parameter in task.module.named_parameters()}
    expected = [-reference.refiner_logits(p, events[i]).softmax(0)[wanted[i]].log().sum() for i in range(2)]
    assert_close(task.loss(events, wanted), torch.stack(expected))


def test_pretraining_windows_hide_a_run_of_events_in_noise():
    task, lengths = build(VARIANTS["dpn"])[1].pretrainings()[0], np.arange(200) % 9
    positions, wanted = task.draw(100 * np.arange(200), lengths, np.random.default_rng(0))
    assert len(positions) == (lengths >= 3).sum()
    assert (positions % 100 < lengths[positions // 100]).all()
    assert (np.diff(positions[wanted].reshape(-1, 3)) == 1).all()
    assert wanted[:, -1].all()
    assert wanted[:, :-1].mean(0) == pytest.approx(0.5, abs=0.15)
