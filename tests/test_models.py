import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import reference
from dinrec.models import DIN, DPN, Base, Dice, History, Inputs, ModelConfig, Refiner, Segments, Widths
from dinrec.models.ops.attention import top

WIDTHS = Widths(5, {"clicks": 8, "purchases": 4}, refiner=16)
LENGTHS = {"clicks": [0, 1, 2, 4, 7, 40, 5], "purchases": [2, 0, 0, 3, 1, 9, 0]}
VARIANTS = {
    "base": {"name": "base"},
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
every_model = pytest.mark.parametrize("variant", VARIANTS)


def build(variant):
    torch.manual_seed(0)
    config = ModelConfig(**{"dim": 4, "attention_layers": [6, 5], "head_layers": [9, 4]} | VARIANTS[variant])
    tower = {"base": Base, "din": DIN, "dpn": DPN}[config.name](config, WIDTHS).double()
    for parameter in tower.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return config, tower


def random_inputs(lengths=LENGTHS):
    def vectors(*shape):
        return torch.randn(*shape, dtype=torch.float64, requires_grad=True)

    count = len(lengths["clicks"])
    histories = {
        name: History(
            vectors(sum(lengths[name]), width),
            torch.tensor([0, *lengths[name]]).cumsum(0),
            vectors(count, width),
            vectors(sum(lengths[name]), 16),
        )
        for name, width in WIDTHS.histories.items()
    }
    return Inputs(vectors(count, 5), histories, torch.ones(count, dtype=torch.bool))


def expected_logits(config, tower, inputs):
    histories = [
        (h.events.split(sizes := h.offsets.diff().tolist()), h.candidate, h.refiner_events.split(sizes))
        for h in inputs.histories.values()
    ]
    return reference.tower(tower.state_dict(keep_vars=True), config, inputs.features, histories, tower.training)


def gradients(logits, tower, inputs):
    leaves = [inputs.features, *(t for h in inputs.histories.values() for t in (h.events, h.candidate))]
    loss = F.binary_cross_entropy_with_logits(logits, (torch.arange(len(logits)) % 2).double())
    return torch.autograd.grad(loss, [*leaves, *tower.parameters()], materialize_grads=True)


@every_model
def test_outputs_and_gradients_match_the_reference(variant):
    config, tower = build(variant)
    inputs = random_inputs()
    for training in (True, False):
        tower.train(training)
        actual, expected = tower(inputs), expected_logits(config, tower, inputs)
        assert_close(actual, expected)
        assert_close(gradients(actual, tower, inputs), gradients(expected, tower, inputs))


@every_model
def test_filler_changes_no_score_gradient_or_statistic(variant):
    (_, plain), (_, padded) = build(variant), build(variant)
    inputs = random_inputs()

    def junk(tensor, rows):
        return torch.cat([tensor, 50 * torch.randn(rows, tensor.shape[1])])

    # Two filler samples, of which one has events, and then positions that belong to no sample.
    histories = {
        name: History(
            junk(h.events, 9),
            torch.cat([h.offsets, h.offsets[-1:] + torch.tensor([3, 3])]),
            junk(h.candidate, 2),
            junk(h.refiner_events, 9),
        )
        for name, h in inputs.histories.items()
    }
    expected = plain(inputs)
    actual = padded(Inputs(junk(inputs.features, 2), histories, F.pad(inputs.real, (0, 2))))[:-2]
    assert_close(actual, expected)
    assert_close(gradients(actual, padded, inputs), gradients(expected, plain, inputs))
    assert_close(padded.state_dict(), plain.state_dict())


@every_model
@pytest.mark.parametrize("lengths", [[0, 0, 0], [0], [1], [1, 0, 3], []])
def test_short_and_empty_batches_stay_finite(variant, lengths):
    _, tower = build(variant)
    logits = tower(random_inputs({"clicks": lengths, "purchases": lengths}))
    logits.sum().backward()
    results = [logits, *tower.state_dict().values(), *(p.grad for p in tower.parameters() if p.grad is not None)]
    assert all(tensor.isfinite().all() for tensor in results)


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
    assert top(scores, Segments.of(offsets, len(scores)), count).tolist() == expected


def test_the_refiners_loss_is_a_softmax_over_the_window():
    refiner, events = Refiner(8, 5).double(), torch.randn(2, 5, 8, dtype=torch.float64)
    wanted = torch.tensor([[1, 0, 1, 0, 1], [0, 0, 1, 1, 1]], dtype=torch.bool)
    p = {f"refiner.{name}": parameter for name, parameter in refiner.named_parameters()}
    expected = [-reference.refiner_logits(p, events[i]).softmax(0)[wanted[i]].log().sum() for i in range(2)]
    assert_close(refiner.loss(events, wanted), torch.stack(expected))
