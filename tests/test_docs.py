"""The manual's `sh`, `toml` and `python` blocks run as written."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pytest

from dinrec.trainer import load_job, train
from jobs import clicks, command, free_port, rows

ROOT = Path(__file__).parent.parent
NAMES = {"user": "user_id", "item": "item_id", "clicked": "hist_item_id", "clicked_category": "hist_category"}


def blocks(page):
    return re.findall(r"^```(sh|toml|python)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def write_files(folder):
    """Those that the manual speaks of. The job is its first one."""
    (folder / "tuesday").mkdir()
    for seed, name in enumerate(["train", "valid", "tuesday/part"]):
        frame = rows(120, seed).to_pandas().rename(columns=NAMES)
        frame.to_parquet(folder / f"{name}.parquet")
        lists = {column: frame[column].map(lambda ids: "^".join(map(str, ids))) for column in frame.filter(like="hist")}
        frame.assign(**lists).to_csv(folder / f"{name}.csv", index=False)
    log = pd.DataFrame(clicks()).rename(columns={"user": "userId", "item": "movieId", "time": "timestamp"})
    log[["userId", "movieId", "timestamp"]].to_csv(folder / "ratings.csv", index=False)
    log.groupby("movieId")["category"].first().rename("genres").to_csv(folder / "movies.csv")
    (folder / "job.toml").write_text(blocks(ROOT / "docs/data.md")[0][1])


@contextmanager
def serving(folder, port):
    words = ["dinrec", "serve", "model", "--port", str(port)]
    with subprocess.Popen(words, cwd=folder, stderr=subprocess.DEVNULL) as server:
        try:
            while command("curl", f"http://127.0.0.1:{port}/health").returncode:
                assert server.poll() is None
                time.sleep(0.1)
            yield
        finally:
            server.terminate()


@pytest.mark.parametrize(
    "page", [page for page in sorted(ROOT.glob("docs/*.md")) if blocks(page)], ids=os.path.basename
)
def test_a_pages_blocks_run(tmp_path, page):
    write_files(tmp_path)
    if page.name == "serving.md":
        train(load_job(tmp_path / "job.toml"), tmp_path / "run")
    for number, (kind, text) in enumerate(blocks(page)):
        if kind == "toml":
            (tmp_path / "block.toml").write_text(text)
            assert train(load_job(tmp_path / "block.toml"), tmp_path / str(number))["valid"]["rows"]
            continue
        text = re.sub(r"torchx run (?=-s (slurm|kubernetes))", "torchx run --dryrun ", text)
        program = [sys.executable, "-c"] if kind == "python" else ["bash", "-ec"]
        if not text.startswith("curl"):
            done = command(*program, text, cwd=tmp_path)
        elif not shutil.which("curl"):
            continue
        else:
            with serving(tmp_path, port := free_port()):
                done = command(*program, text.replace(":8000", f":{port}"))
        assert done.returncode == 0, done.stdout + done.stderr


def test_the_readmes_commands_run_as_written(tmp_path):
    pd.DataFrame(clicks()).to_csv(tmp_path / "clicks.csv", index=False)
    texts = dict(blocks(ROOT / "README.md"))
    for program in (["bash", "-ec", texts["sh"]], [sys.executable, "-c", texts["python"] + "print(len(scores))"]):
        done = command(*program, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
    assert int(done.stdout) == len(pd.read_parquet(tmp_path / "scores.parquet")) == len(clicks())


def test_the_settings_page_is_up_to_date():
    assert runpy.run_path(ROOT / "docs/settings.py")["page"]() == (ROOT / "docs/settings.md").read_text()


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page}: {link}"
