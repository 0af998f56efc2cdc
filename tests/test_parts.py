"""What every registered encoder and head must do. A new part is taken through all of it with no change here."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import examples.own_encoder  # noqa: F401  (it registers `dot`)
from curves import loss_curves
from dinrec.inputs.errors import UserError
from dinrec.models import Encoded, Encoder, EncoderConfig, TableSet, register_encoder, registry
from dinrec.models.registry import ENCODERS, HEADS
from dinrec.serving import Scorer
from dinrec.trainer import export, load_job, predict, train
from jobs import changed, last_checkpoint, rows, slates, write_job
from ranks import on_ranks
from towers import OWNER, assert_same_step, build, random_inputs, unshared, with_filler


class Auxiliary(Encoder):
    """It has what no other part has: an auxiliary loss, and tables of its own that train with the clicks."""

    def __init__(self, width):
        super().__init__()
        self.width = width

    def forward(self, history):
        total = history.pairs.sum(history.own_events)
        return Encoded(total, loss=(total - 1).square().mean(1))


@register_encoder("auxiliary")
class AuxiliaryConfig(EncoderConfig):
    def build(self, model, history):
        return Auxiliary(history.own_tables.width)

    def own_tables(self, history):
        return TableSet(name=f"more{history.index}", features=history.stored_fields, dim=4)


PARTS = {name: {"name": name} for name in ENCODERS.names() if name != "base"}
PARTS |= {name: {"name": "sum", "head": name} for name in HEADS.names() if name != "mlp"}
every_part = pytest.mark.parametrize("part", PARTS)


@every_part
def test_shared_histories_equal_copies(part):
    assert_same_step(PARTS[part], OWNER, unshared)


@every_part
@pytest.mark.parametrize("owner", [None, OWNER], ids=["unshared", "shared"])
def test_filler_changes_nothing(part, owner):
    assert_same_step(PARTS[part], owner, with_filler)


@every_part
@pytest.mark.parametrize(
    ("lengths", "owner"),
    [([0, 0, 0], None), ([0], None), ([1], None), ([1, 0, 3], None), ([], None), ([0], [0, 0]), ([0, 1], [0, 1, 1])],
)
def test_short_and_empty_histories_stay_finite(part, lengths, owner):
    _, tower = build(PARTS[part])
    logits = tower(random_inputs(tower, [lengths, lengths], owner)).logits
    logits.sum().backward()
    results = [logits, *tower.state_dict().values(), *(p.grad for p in tower.parameters() if p.grad is not None)]
    assert all(tensor.isfinite().all() for tensor in results)


@every_part
@pytest.mark.parametrize("owner", [None, OWNER], ids=["unshared", "shared"])
def test_no_step_looks_at_a_value(part, owner):
    """The `meta` device has none, so it fails on what would break a CUDA graph."""
    _, tower = build(PARTS[part])
    inputs = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), random_inputs(tower, owner=owner))
    logits = tower.to("meta")(inputs).logits
    (gradient,) = torch.autograd.grad(logits.sum(), inputs.features)
    assert (logits.shape, gradient.shape) == (inputs.real.shape, inputs.features.shape)


@pytest.fixture(scope="module")
def slates_file(tmp_path_factory):
    return write_job(tmp_path_factory.mktemp("slates"), slates(251, 0), slates(80, 1), slates(80, 2))


def job_for(slates_file, part):
    return load_job(slates_file, {f"model.{key}": value for key, value in PARTS[part].items()} | {"train.epochs": 1})


@every_part
def test_captures_buffers_change_no_loss(slates_file, part):
    eager, captured = (loss_curves(job_for(slates_file, part), way, 7) for way in ("eager", "captured"))
    assert_close([stage.losses for stage in captured], [stage.losses for stage in eager], atol=2e-5, rtol=1e-4)


@every_part
def test_two_ranks_equal_one_and_the_export_equals_both(slates_file, tmp_path, part):
    job, one, two = job_for(slates_file, part), tmp_path / "one", tmp_path / "two"
    train(job, one)
    on_ranks(2, train, job, two)
    assert_close(last_checkpoint(two), last_checkpoint(one), atol=2e-4, rtol=1e-3)
    export(two, tmp_path / "model")
    table = rows(200, seed=8, items=70)  # with unseen ids and empty histories
    no_events = changed(table[:3], clicked=[[]] * 3, clicked_category=[[]] * 3, bought=[[]] * 3)
    large_request = changed(table.take([3] * 300), item=np.arange(300) % 70)
    scorer, tables = Scorer(tmp_path / "model"), [table, table[:1], no_events, large_request, slates(200, 9)]
    for each in tables:
        errors = np.abs(scorer.score(each) - predict(two, each))
        assert np.quantile(errors, 0.99 if part == "dpn" else 1) < 1e-5  # rounding can flip what DPN retrieves


def test_an_auxiliary_loss_trains_the_encoders_own_tables(slates_file, tmp_path):
    """It pulls each sum to 1 from about 0, where it costs 1 for each of the two histories."""
    job = job_for(slates_file, "auxiliary")
    (with_it,), (without,) = (loss_curves(each, "eager", 1) for each in (job, job_for(slates_file, "sum")))
    assert with_it.losses[0] - without.losses[0] == pytest.approx(2, abs=0.2)
    train(job, tmp_path)
    assert last_checkpoint(tmp_path)["more0_tables.table0"].mean() > 0.05


@pytest.mark.parametrize(
    ("vector", "message"),
    [
        (lambda h: h.pairs.sum(h.pairs.dot(h.events, h.candidate)[:, None] * h.events), "candidates share a history"),
        (lambda h: h.candidate * h.events.sum(0), "its export would score otherwise"),
    ],
    ids=["pairs taken for events", "all rows taken for one history"],
)
def test_a_part_that_cant_export_is_refused_before_it_trains(job_file, tmp_path, monkeypatch, vector, message):
    class Wrong(Auxiliary):
        def forward(self, history):
            return Encoded(vector(history))

    class WrongConfig(EncoderConfig):
        def build(self, model, history):
            return Wrong(history.width)

    monkeypatch.setitem(registry.ENCODERS._configs, "wrong", WrongConfig)
    with pytest.raises(UserError, match=message):
        train(load_job(job_file, {"model.name": "wrong"}), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["din", "base", "cross", "dim"])
def test_a_name_that_is_taken_is_refused(name):
    with pytest.raises(ValueError, match="choose another name"):
        register_encoder(name)(AuxiliaryConfig)
