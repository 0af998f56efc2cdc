"""What dinrec stores is whole or is refused, holds only what it should, and replaces nothing of a user's."""

import os
import shutil
import socket
import sys
import tarfile
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import requests
import uvicorn
from rich.console import Console

from dinrec.inputs.errors import UserError
from dinrec.inputs.fields.fitting import Earlier
from dinrec.inputs.prepare import prepare
from dinrec.inputs.storage import checksums
from dinrec.inputs.storage.checksums import files_in
from dinrec.inputs.storage.drafts import scratch_in
from dinrec.inputs.summary import summarise
from dinrec.serving import Scorer, server
from dinrec.trainer import export, load_job, train
from dinrec.trainer.run import export as exporting
from dinrec.trainer.run.folder import FORMAT, Run
from dinrec.trainer.training.loop import Training
from jobs import START, changed, clicks, command, contents, log_job, rows

COUNTING = pa.proxy_memory_pool(pa.default_memory_pool())  # it must outlive its buffers


def unpack(folder, number=FORMAT):
    """Runs and exports of impression rows, and of an event log with ages."""
    with tarfile.open(Path(__file__).with_name("stored") / f"format-{number}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "rows", folder / "log"


@pytest.fixture
def same_tower(monkeypatch, tmp_path):
    """Tracing a tower takes seconds, so the stored one of the same run stands in."""
    monkeypatch.setattr(
        exporting, "write_onnx", lambda *given: shutil.copy(tmp_path / "log/model/tower.onnx", given[-1])
    )


@contextmanager
def damaged(path, cut):
    whole = path.read_bytes()
    path.write_bytes(whole[:-8] if cut else whole[:-1] + bytes([whole[-1] ^ 1]))
    yield
    path.write_bytes(whole)


@contextmanager
def serving(model):
    app = uvicorn.Server(uvicorn.Config(server.create_app(Scorer(model)), log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener, requests.Session() as client:
        client.trust_env = False
        (thread := threading.Thread(target=app.run, args=([listener],))).start()
        try:
            yield client, listener.getsockname()[1]
        finally:
            app.should_exit = True
            thread.join()


@pytest.mark.parametrize("name", ["scores.parquet", "scores.csv", "scores.TSV", "scores.csv.gz"])
def test_scores_are_in_the_format_that_is_named_and_replace_only_scores(tmp_path, name):
    scorer, out = Scorer(unpack(tmp_path)[0] / "model"), tmp_path / name
    separator, parquet = "\t" if name.endswith("TSV") else ",", name.endswith("parquet")
    table = rows(9).append_column("key", pa.array(['a,"b"\t\n'] * 9))
    scorer.predict(table[:2], out)
    scorer.predict(table, out, ["key"])
    frame = pd.read_parquet(out) if parquet else pd.read_csv(out, sep=separator)
    assert frame["key"].tolist() == table["key"].to_pylist()
    assert frame["score"].to_numpy() == pytest.approx(scorer.score(table))
    if parquet:
        pq.write_table(pq.read_table(out).append_column("mine", pa.array(range(9))), out)
    else:
        frame.to_csv(out, index=False)
    before = contents(tmp_path)
    with pytest.raises(UserError, match="remove it or choose another --out"):
        scorer.predict(table, out, ["key"])
    with pytest.raises(UserError, match=r"can't be written as \.xlsx"):
        scorer.predict(table, tmp_path / "scores.xlsx")
    assert contents(tmp_path) == before


def test_no_folder_is_taken_for_ours_by_a_name_alone(tmp_path, job_file):
    folder = unpack(tmp_path)[0]
    (folder / "model/tables/notes.txt").write_text("mine")
    (tmp_path / "other").mkdir()
    (tmp_path / "other/run.json").write_text('{"status": "COMPLETED"}')
    before = contents(tmp_path)
    with pytest.raises(UserError, match="holds other files"):
        export(folder / "run", folder / "model")
    with pytest.raises(UserError, match="not a run folder"):
        train(load_job(job_file), tmp_path / "other")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("cut", [True, False])
@pytest.mark.parametrize("number", [1, FORMAT])
def test_any_cut_or_changed_file_of_a_run_or_an_export_is_refused(tmp_path, number, cut):
    folder = unpack(tmp_path, number)[1]
    exported = files_in(folder / "model")
    if number == 1:  # which has digests of these alone
        exported = [path for path in exported if path.suffix == ".bin" or (cut and path.suffix in (".keys", ".counts"))]
    for open_it, paths in (
        (lambda: Scorer(folder / "model"), exported),
        (Run(folder / "run").encoding, files_in(folder / "run/encoding")),
    ):
        assert len(paths) > 10
        for path in [path for path in paths if path.stat().st_size]:
            with damaged(path, cut), pytest.raises(UserError, match=r"damaged|no readable"):
                open_it()
        open_it()


def test_a_runs_job_may_change_only_where_a_later_start_may(tmp_path):
    run = Run(unpack(tmp_path)[1] / "run")
    whole = (path := run.folder / "job.toml").read_text()
    path.write_text(whole.replace("test.parquet", "moved.parquet"))
    assert run.job().events.path[0].endswith("moved.parquet")
    path.write_text(whole[: whole.index("[model]")])
    with pytest.raises(UserError, match=r"damaged or was edited: model.dim was 4"):
        run.job()


def test_a_damaged_cache_is_made_again(tmp_path):
    job = log_job(clicks(8), tmp_path)
    folder = prepare(job).encoding.folder.parent
    whole = {path: content for path, content in contents(folder).items() if content}
    for path in list(whole)[::9]:
        path.write_bytes(b"?" + whole[path][1:])
        prepare(job)
        assert {path: path.read_bytes() for path in whole} == whole


def test_a_large_file_is_read_again_only_after_it_was_copied_or_written_to(tmp_path):
    def bytes_read(folder):
        def so_far():
            return int(Path("/proc/thread-self/io").read_text().split()[1])

        before = so_far()
        checksums.verify(folder, checksums.read_seal(folder))
        return so_far() - before

    (folder := tmp_path / "sealed").mkdir()
    (folder / "large").write_bytes(bytes(size := 2 * checksums.LARGE_BYTES))
    checksums.seal(folder)
    copy, then = shutil.copytree(folder, tmp_path / "copy"), (folder / "large").stat()
    assert [bytes_read(each) >= size for each in (folder, copy, copy)] == [False, True, False]
    for each in (folder, copy):
        with (each / "large").open("r+b") as file:
            file.seek(size // 3)
            file.write(b"1")
        os.utime(each / "large", ns=(then.st_atime_ns, then.st_mtime_ns))
        with pytest.raises(UserError, match="large is damaged"):
            bytes_read(each)


def test_a_cache_entry_outlives_others_while_in_use_and_shares_no_file_with_a_run(tmp_path):
    job = log_job(clicks(8), tmp_path)
    data = prepare(job)
    prepare(job, Earlier(data.encoding, "another warm start"))
    with Run(tmp_path / "run").claim(job, data):
        assert Run(tmp_path / "run").encoding().distinct == data.encoding.distinct
    assert {path.stat().st_nlink for path in files_in(tmp_path)} == {1}


@pytest.mark.parametrize("number", [1, FORMAT])
def test_an_export_holds_users_events_only_if_asked(tmp_path, same_tower, number):
    folder = unpack(tmp_path, number)[1]
    export(folder / "run", folder / "bare")
    assert {path.stat().st_nlink for path in files_in(folder / "bare")} == {1}
    mine = [event for event in clicks(20) if event["user"] == 2]
    times = np.array([event["time"] for event in mine[:2]], float).tobytes()
    holds = [any(times in data for data in contents(folder / name).values()) for name in ("model", "bare")]
    assert holds == [True, False]
    history = {name: [event[name] for event in mine] for name in ("item", "kind", "time")}
    request, bare = ([{"item": 6}], {"user": 2, "time": START + 500}), Scorer(folder / "bare")
    assert bare.rank(history, *request) == pytest.approx(Scorer(folder / "model").rank(None, *request))
    for needs_events in (lambda: bare.rank(None, *request), lambda: bare.score(folder / "test.parquet")):
        with pytest.raises(UserError, match="--with-histories"):
            needs_events()


def test_a_run_that_was_cut_short_is_exported_only_if_asked(tmp_path, same_tower, monkeypatch):
    folder = unpack(tmp_path)[1]
    export(folder / "run", folder / "again")  # it reached max_steps
    with monkeypatch.context() as patch:
        patch.setattr(Training, "_stop", lambda self, _: self.checkpoints.wait() or 1 / 0)
        patch.setattr(Training, "_told_to_stop", lambda self: self.progress.steps["train"] > 4)
        with pytest.raises(ZeroDivisionError):
            train(load_job(folder / "job.toml"), folder / "run")
    for _ in ("with the metrics of the earlier end", "with none"):
        with pytest.raises(UserError, match=r"has not finished training.*--unfinished"):
            export(folder / "run", folder / "again")
        (folder / "run/metrics.json").unlink(missing_ok=True)
    export(folder / "run", folder / "again", unfinished=True)
    assert Scorer(folder / "again").manifest.step >= 4


def test_a_killed_writers_draft_goes_with_the_next_export_and_a_live_ones_stays(tmp_path, same_tower):
    folder, out = unpack(tmp_path)[1], tmp_path / "out"
    script = "import os, pathlib, sys; from dinrec.inputs.storage.drafts import scratch_in\n"
    script += "with scratch_in(pathlib.Path(sys.argv[1])): os.kill(os.getpid(), 9)"
    with scratch_in(out) as live:
        command(sys.executable, "-c", script, out)
        assert len(list(out.iterdir())) == 2
        export(folder / "run", out / "model")
        assert set(out.iterdir()) == {live, out / "model"}


def test_the_server_takes_any_time_and_says_what_it_did_not_know(tmp_path, monkeypatch):
    monkeypatch.setitem(server.LIMITS, "body_seconds", 0.5)
    with serving(unpack(tmp_path)[1] / "model") as (client, port):

        def rank(**context):
            body = {"context": {"user": 2} | context, "candidates": [{"item": 6}, {"item": "new"}]}
            return client.post(f"http://127.0.0.1:{port}/rank", json=body).json()

        answer = rank(time=START + 100)
        assert answer == rank(time=1000 * (START + 100)) == rank(time="2023-11-14T22:15:00Z") != rank(time=START)
        assert (answer["unseen_candidates"]["item"], answer["unknown_user"]) == (1, False)
        assert rank(user="nobody")["unknown_user"]
        assert "times are seconds since 1970" in rank(time=5)["detail"]
        for bad in (10**30, -(10**19), 2**63 - 1, 1e300, "", "soon", "9" * 19, None, True):
            assert "time" in rank(time=bad)["detail"]
        assert client.get(f"http://127.0.0.1:{port}/schema").json()["times"]["earliest"] == START
        with socket.create_connection(("127.0.0.1", port), timeout=20) as stalled:
            stalled.sendall(b"POST /rank HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n{")
            assert stalled.makefile("rb").read().startswith(b"HTTP/1.1 408")  # which returns once it is closed


def test_a_bag_in_the_context_is_not_copied_for_each_candidate(tmp_path):
    scorer, (row,) = Scorer(unpack(tmp_path)[0] / "model"), rows(1, seed=3).to_pylist()
    history = {name: row[name] for name in ("clicked", "clicked_category", "bought")}
    context = {name: row[name] for name in ("price", "city", "category")} | {"tags": [1, 2], "words": ["w" * 999] * 999}
    candidates = [{"item": 1}, {"item": 2, "tags": [3]}, {"item": 3, "tags": None}]
    expected = scorer.score(pa.Table.from_pylist([row | context | candidate for candidate in candidates]))
    pool = pa.default_memory_pool()
    pa.set_memory_pool(COUNTING)
    try:
        assert scorer.rank(history, candidates * 50, context) == pytest.approx(np.tile(expected, 50), abs=1e-6)
    finally:
        pa.set_memory_pool(pool)
    assert COUNTING.max_memory() < 20e6


def test_the_summary_counts_cold_candidates_and_prints_names_as_text(tmp_path):
    name = "item\x1b[2J"
    tables = [table.rename_columns({"item": name}) for table in (rows(251), changed(rows(20), item=range(100, 120)))]
    for table, split in zip(tables, ("train", "test"), strict=True):
        pq.write_table(table, tmp_path / f"{split}.parquet")
    data = {"train": tmp_path / "train.parquet", "test": tmp_path / "test.parquet", "label": "label"}
    histories = {"clicks": {"columns": {"clicked": name}}}
    job = load_job({"data": data, "features": {name: {"kind": "id"}}, "histories": histories})
    with (console := Console(width=200)).capture() as shown:
        console.print(*summarise(prepare(job)))
    (line,) = [line for line in shown.get().splitlines() if "item\\x1b[2J" in line]
    assert "100.00%" in line
