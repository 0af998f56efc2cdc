"""An exported model scores as its run does."""

import json
import shutil
import sys
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.numpy import load_file

from dinrec.inputs.errors import UserError
from dinrec.serving import Scorer
from dinrec.serving.manifest import FORMAT
from dinrec.trainer import export, load_job, predict, train
from dinrec.trainer.run import export as exporting
from dinrec.trainer.run.checkpoint import reading, writing
from jobs import changed, clicks, command, contents, last_checkpoint, log_job, rows, write_job
from ranks import on_ranks

MODELS = {
    "base": {"name": "base"},
    "din-outer-prelu": {"attention": "outer", "activation": "prelu", "softmax": True},
    "dpn-ablated": {"name": "dpn", "paper": True, "dpn.retrieval": False, "dpn.pattern_attention": False},
}


@pytest.fixture(scope="module")
def exported(job_file, tmp_path_factory):
    @cache
    def make(name):
        folder, settings = tmp_path_factory.mktemp(name), {f"model.{key}": value for key, value in MODELS[name].items()}
        on_ranks(2, train, load_job(job_file, settings | {"embeddings.sharding": "row_wise"}), folder / "run")
        export(folder / "run", folder / "model")
        return folder / "run", folder / "model"

    return make


@pytest.mark.parametrize("name", ["din-outer-prelu", "dpn-ablated"])
def test_the_export_matches_the_trainer(exported, name):
    """For settings that test_parts.py leaves at their defaults."""
    run, model = exported(name)
    table = rows(400, seed=8, items=70)  # with unseen ids and empty histories
    request = changed(table.take([3] * 300), item=np.arange(300) % 70)
    scorer = Scorer(model)
    for part in (
        table,
        table[:1],
        table.filter(pa.compute.equal(pa.compute.list_value_length(table["clicked"]), 0)),
        request,
    ):
        errors = np.abs(scorer.score(part) - predict(run, part))
        assert np.quantile(errors, 0.99 if "dpn" in name else 1) < 1e-5


def test_ranking_one_history_equals_scoring_rows(exported):
    scorer, (row,) = Scorer(exported("dpn-ablated")[1]), rows(1, seed=3).to_pylist()
    candidates = [{"item": item, "category": "c1", "tags": [1, "2", 2**70]} for item in (1, "1", 2, "never seen", None)]
    history = {name: row[name] for name in ("clicked", "clicked_category", "bought")}
    context = {name: row[name] for name in ("price", "city", "words")}
    table = changed(
        pa.Table.from_pylist([row] * 5), item=["1", "1", "2", "x", None], category=["c1"] * 5, tags=[[1, 2, -5]] * 5
    )
    np.testing.assert_allclose(scorer.rank(history, candidates, context), scorer.score(table.to_pandas()), atol=1e-6)
    # A candidate's own value goes before the context's.
    mixed = [candidates[0] | {"price": 9.0, "words": [4]}, *candidates[1:]]
    table = changed(table, price=[9.0] + [row["price"]] * 4, words=[[4]] + [row["words"]] * 4)
    np.testing.assert_allclose(scorer.rank(history, mixed, context), scorer.score(table), atol=1e-6)
    with pytest.raises(UserError, match=r"candidates.0.price: this is required"):
        scorer.rank(history, candidates)


def test_a_model_of_an_event_log_takes_a_user_or_a_history(tmp_path):
    events, more = clicks(), {"features": {"hour": {"kind": "number"}}, "train": {"epochs": 1, "bf16": False}}
    train(log_job(events, tmp_path, more, item_features=["category"], behaviour="kind", ages=True), tmp_path / "run")
    export(tmp_path / "run", tmp_path / "model", with_histories=True)
    scorer, context = Scorer(tmp_path / "model"), {"user": 2, "hour": 5, "time": events[-1]["time"] + 1}
    candidates = [{"item": item} for item in range(90, 110)]
    expected = predict(tmp_path / "run", pa.Table.from_pylist([context | candidate for candidate in candidates]))
    history = {name: [event[name] for event in events if event["user"] == 2] for name in ("item", "kind", "time")}
    np.testing.assert_allclose(scorer.rank(None, candidates, context), expected, atol=1e-5)
    np.testing.assert_allclose(scorer.rank(history, candidates, context | {"user": "anyone"}), expected, atol=1e-5)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 0), ("float16", 1e-3), ("int8", 1e-2)])
def test_tables_are_safetensors_of_the_best_checkpoint_read_in_pieces(
    tmp_path, monkeypatch, exported, precision, tolerance
):
    table = changed(rows(1000), label=np.array(rows(1000)["item"]) % 2)
    job_file = write_job(tmp_path, table, changed(table, label=1 - np.array(table["label"])))
    for module in (writing, exporting):
        monkeypatch.setattr(module, "PIECE_BYTES", 240)
    train(load_job(job_file, {"train.max_steps": 5, "train.validate_every": 5}), tmp_path / "run")
    best = last_checkpoint(tmp_path / "run")["tables.table0"].numpy()
    assert train(load_job(job_file, {"train.validate_every": 5}), tmp_path / "run")["train"]["best_step"] == 5
    sizes, read = [], reading.Checkpoint.rows
    monkeypatch.setattr(reading.Checkpoint, "rows", lambda *given: sizes.append(len(part := read(*given))) or part)
    monkeypatch.setattr(exporting, "write_onnx", lambda *_: None)
    export(tmp_path / "run", tmp_path / "model", precision)
    tensors = load_file(tmp_path / "model/tables/0.safetensors")
    assert tensors["weight"].dtype == precision
    np.testing.assert_allclose(tensors["weight"] * tensors.get("scale", 1), best, atol=tolerance * np.abs(best).max())
    assert max(sizes) <= 20 < len(best)


def test_int8_tables_score_nearly_the_same(exported, tmp_path):
    run, model = exported("base")
    export(run, tmp_path / "int8", "int8")
    np.testing.assert_allclose(Scorer(tmp_path / "int8").score(rows(50)), Scorer(model).score(rows(50)), atol=3e-3)


def test_an_export_holds_no_path_and_replaces_only_an_export(exported, job_file):
    run, model = exported("base")
    export(run, model)
    for place in (job_file.parent, torch.__path__[0], sys.modules["dinrec.models"].__path__[0]):
        assert not any(str(place).encode() in content for content in contents(model).values())
    with pytest.raises(UserError, match="holds other files"):
        export(run, run)


@pytest.mark.parametrize(("part", "kept"), [("tables/0.safetensors", -4), ("tower.onnx", -40), ("tower.onnx", 0)])
def test_a_newer_or_damaged_export_is_refused(exported, tmp_path, part, kept):
    model = shutil.copytree(exported("base")[1], tmp_path / "model")
    (model / part).write_bytes((model / part).read_bytes()[:kept])
    with pytest.raises(UserError, match="damaged"):
        Scorer(model)
    (model / "manifest.json").write_text(json.dumps({"format": FORMAT + 1}))
    with pytest.raises(UserError, match="needs a newer dinrec"):
        Scorer(model)


def test_predict_streams_a_file_and_carries_keys_along(exported, tmp_path):
    run, model = exported("base")
    table = rows(50).append_column("key", pa.array([f"{i:03}" for i in range(50)]))
    pq.write_table(table, tmp_path / "rows.parquet", row_group_size=7)
    command("dinrec", "predict", model, "rows.parquet", "--out", "a.parquet", "--keep", "key", cwd=tmp_path, check=True)
    predict(run, table, tmp_path / "b.parquet", keep=["key"])
    from_model, from_run = (pq.read_table(tmp_path / name) for name in ("a.parquet", "b.parquet"))
    assert from_model["key"] == from_run["key"] == table["key"]
    np.testing.assert_allclose(from_model["score"], from_run["score"], atol=1e-5)
