"""The server as a real process, installed from a wheel into an environment that has no torch."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import requests

from dinrec.serving.server import LIMITS
from dinrec.trainer import export, load_job, predict, train
from jobs import command, rows

ROW = rows(1, seed=3).to_pylist()[0]
BODY = {
    "history": {name: ROW[name] for name in ("clicked", "clicked_category", "bought")},
    "context": {name: ROW[name] for name in ("price", "city", "words", "tags")},
    "candidates": [{"item": item, "category": "c1"} for item in (1, 2, 999)],
}


@pytest.fixture(scope="module")
def served(job_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    train(load_job(job_file), folder / "run")
    export(folder / "run", folder / "model")
    shutil.copytree(
        Path(__file__).parent.parent, folder / "source", ignore=shutil.ignore_patterns(".*", "*.egg-info", "runs")
    )
    command(sys.executable, "-m", "venv", "--without-pip", folder / "env", check=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "env"]
    command(*pip, "install", "--no-compile", f"{folder}/source[serve]", check=True)
    assert "No module named 'torch'" in command(folder / "env/bin/python", "-c", "import torch").stderr
    words = [folder / "env/bin/dinrec", "serve", folder / "model", "--port", "0"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as server, requests.Session() as client:
        try:
            client.trust_env, url = False, server.stdout.readline().split()[2].rstrip(";")
            assert url.startswith("http://127.0.0.1:")
            yield client, url, folder
        finally:
            server.terminate()


def test_a_whole_number_is_an_id(served):
    bodies = [BODY | {"candidates": [{"item": item, "category": "c1"}]} for item in (7, 7.0, "7.0")]
    first, *others = (served[0].post(f"{served[1]}/rank", json=body).json()["scores"] for body in bodies)
    assert others == [first, first]


def test_it_ranks_like_the_trainer_and_counts(served):
    client, url, folder = served
    answer = client.post(f"{url}/rank", json=BODY).json()
    expected = predict(folder / "run", pa.Table.from_pylist([ROW | candidate for candidate in BODY["candidates"]]))
    np.testing.assert_allclose(answer["scores"], expected, atol=1e-5)
    assert answer["order"] == np.argsort(-expected).tolist()
    assert answer["unseen"] == {"item": 1, "category": 0, "tags": 0}
    assert 'dinrec_unseen_ids_total{feature="item"} 1.0' in client.get(f"{url}/metrics").text
    assert client.get(f"{url}/health").json() == {"status": "ok"}
    assert client.get(f"{url}/schema").json()["required"]["price"] == "number"


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"candidates": []}, "candidates"),
        ({"candidates": [{"item": 1}]}, "candidates.0.category"),
        ({"candidates": [{"item": 1.5, "category": "a"}]}, "candidates.0.item"),
        ({"candidates": [{"item": "\ud800", "category": "a"}]}, "candidates.0.item"),
        ({"candidates": BODY["candidates"] * LIMITS["candidates"]}, "candidates"),
        ({"context": BODY["context"] | {"price": "cheap"}}, "context.price"),
        ({"context": BODY["context"] | {"prize": 1}}, "context.prize"),
        ({"history": BODY["history"] | {"clicked": [1] * 99}}, "clicked"),
        ({"history": BODY["history"] | {"bought": [1] * (LIMITS["history_length"] + 1)}}, "history.bought"),
        ({"history": None}, "history"),
    ],
)
def test_a_bad_request_names_its_field(served, change, field):
    answer = served[0].post(f"{served[1]}/rank", json=BODY | change)
    assert answer.status_code == 422
    assert field in answer.json()["detail"]


@pytest.mark.parametrize(
    ("body", "statuses"),
    [
        (b"{", {422}),
        (b"[" * 100_000, {400, 422}),
        (b"\xff", {400, 422}),
        (b" " * (5 << 20), {413}),
        ([b" " * (1 << 20)] * 5, {413}),
    ],
    ids=["cut", "deep", "not text", "large", "large in chunks"],
)
def test_a_bad_body_is_refused(served, body, statuses):
    data, headers = iter(body) if isinstance(body, list) else body, {"content-type": "application/json"}
    assert served[0].post(f"{served[1]}/rank", data=data, headers=headers).status_code in statuses


def test_it_keeps_to_its_own_openapi_schema(served):
    # No schema can say that a history's lists are equally long, so some requests that it allows are refused.
    options = ["--checks", "all", "--exclude-checks", "positive_data_acceptance", "--max-examples", "30", "--seed", "0"]
    done = command("schemathesis", "run", f"{served[1]}/openapi.json", *options, cwd=served[2])
    assert done.returncode == 0, done.stdout[-3000:]


def test_training_without_torch_says_what_to_install(served, job_file):
    done = command(served[2] / "env/bin/dinrec", "train", job_file, "--out", served[2] / "other")
    assert (done.returncode, 'pip install ".[cpu]"' in done.stderr) == (2, True)
