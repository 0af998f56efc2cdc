"""Data at a URL, on an S3 server that the test starts on loopback."""

import logging
import os
import threading
from uuid import uuid4

import fsspec
import pytest
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug import Request, Response
from werkzeug.serving import make_server

from dinrec.inputs.errors import UserError
from dinrec.inputs.prepare import prepare
from dinrec.trainer import evaluate, load_job, train
from dinrec.trainer.run import storage
from ranks import on_ranks


class Gate:
    """In front of the S3 server: counts the bytes that it sends, and can apply a policy scoped to a prefix."""

    def __init__(self):
        self.app, self.sent, self.prefix = DomainDispatcherApplication(create_backend_app), 0, None

    def __call__(self, environment, respond):
        if self.prefix and not self.allows(Request(environment)):
            return Response("<Error><Code>AccessDenied</Code></Error>", 403)(environment, respond)
        body = b"".join(self.app(environment, respond))
        self.sent += len(body)
        return [body]

    def allows(self, request):
        """Objects under the prefix and listings of them, and nothing on the bucket itself."""
        key = request.path.strip("/").partition("/")[2]
        return "delete" in request.args or (key or request.args.get("prefix", "")).startswith(self.prefix)


@pytest.fixture(scope="module")
def gate():
    return Gate()


@pytest.fixture(scope="module")
def s3(gate):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, gate, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.port}")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.setenv(name, "dummy")
        yield fsspec.filesystem("s3")
    server.shutdown()


def test_files_on_s3_read_like_local_ones_and_changes_are_noticed(s3, job_file):
    s3.mkdir(bucket := uuid4().hex)
    s3.put(str(job_file.parent / "train.parquet"), f"{bucket}/train/part-0.parquet")
    s3.put(str(job_file.parent / "valid.parquet"), f"{bucket}/valid.parquet")
    job = load_job(job_file, {"data.train": f"s3://{bucket}/train", "data.valid": f"s3://{bucket}/v*.parquet"})
    assert prepare(job).digests() == prepare(load_job(job_file)).digests()
    s3.put(str(job_file.parent / "test.parquet"), f"{bucket}/train/part-0.parquet")
    with pytest.raises(UserError, match="80 of 80 rows looked at are also in"):
        prepare(job)
    with pytest.raises(UserError, match="no such file"):
        prepare(load_job(job_file, {"data.train": f"s3://{bucket}/nothing"}))


def test_a_run_at_a_url_resumes_on_other_ranks_and_is_held_by_one_job(s3, job_file, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "LEASE_SECONDS", 0.3)
    s3.mkdir(bucket := uuid4().hex)
    run, job = f"s3://{bucket}/runs/a", load_job(job_file, {"train.checkpoint_every": 2})
    on_ranks(2, train, load_job(job_file, {"train.max_steps": 5}), run)
    with storage.exclusive(storage.location(run) / "lock"), pytest.raises(UserError, match="in use"):
        train(job, run)
    s3.pipe(f"{run}/lock", b"left by a job that was killed")
    result = train(job, run)
    assert result["train"]["resumed_from"] == 5
    assert result["test"] == pytest.approx(train(job, tmp_path / "run")["test"], abs=1e-3)
    assert evaluate(run) == pytest.approx(result["test"])
    assert len(s3.ls(f"{run}/checkpoints", refresh=True)) <= 3
    assert s3.ls(f"{run}/tensorboard", refresh=True)


def test_resuming_downloads_a_checkpoint_once_to_check_it_and_once_to_load_it(s3, gate, job_file, monkeypatch):
    monkeypatch.setattr(storage, "LEASE_SECONDS", 0.3)
    s3.mkdir(bucket := uuid4().hex)
    run, settings = f"s3://{bucket}/run", {"features.city.hash": 100_000, "data.valid": None}
    train(load_job(job_file, settings | {"train.max_steps": 1}), run)
    stored, before = s3.du(f"{run}/checkpoints"), gate.sent
    assert train(load_job(job_file, settings | {"train.max_steps": 2}), run)["train"]["resumed_from"] == 1
    assert stored < gate.sent - before < 2.1 * stored


def test_a_run_needs_no_right_beyond_its_own_prefix(s3, gate, job_file, monkeypatch):
    monkeypatch.setattr(storage, "LEASE_SECONDS", 0.3)
    s3.mkdir(bucket := uuid4().hex)
    monkeypatch.setattr(gate, "prefix", "runs/a/")
    with pytest.raises(PermissionError):
        s3.makedirs(f"{bucket}/runs/a/folder", exist_ok=True)
    run = f"s3://{bucket}/runs/a"
    for steps in (3, 4):
        result = train(load_job(job_file, {"train.checkpoint_every": 1, "train.max_steps": steps}), run)
    assert result["train"]["resumed_from"] == 3
    assert evaluate(run) == pytest.approx(result["test"])
