"""The examples, on small generated files in the public data sets' layouts."""

import gzip
import json
import sys
from pathlib import Path

import pytest

from dinrec.trainer import load_job, train
from jobs import clicks, command

EXAMPLES = Path(__file__).parent.parent / "examples"


def lines(form, header=None):
    rows = [form.format(**event, day=1000 + event["time"] % 1000, stars=1 + event["time"] % 5) for event in clicks()]
    return "\n".join([header, *rows] if header else rows) + "\n"


REVIEWS = [
    {"reviewerID": f"A{e['user']}", "asin": f"{e['item']:010}", "overall": 5.0, "unixReviewTime": e["time"]}
    for e in clicks()
]
PRODUCTS = [{"asin": f"{item:010}", "categories": [["Electronics", f"Kid's {item % 4}"]]} for item in range(120)]
DOWNLOADS = {
    "amazon": {
        "reviews_Electronics_5.json.gz": "\n".join(map(json.dumps, REVIEWS)),
        "meta_Electronics.json.gz": "\n".join(map(repr, PRODUCTS)),
    },
    "movielens": {
        "ratings.csv": lines("{user},{item},{stars}.0,{time}", "userId,movieId,rating,timestamp"),
        "movies.csv": "movieId,title,genres\n" + "".join(f'{i},"Film, The ({i})",G{i % 4}|Drama\n' for i in range(100)),
    },
    "taobao": {"UserBehavior.csv": lines("{user},{item},{category},pv,{time}")},
    "tmall": {
        "user_log_format1.csv": lines(
            "{user},{item},{category},1,,{day},0", "user_id,item_id,cat_id,seller_id,brand_id,time_stamp,action_type"
        )
    },
    "alipay": {
        "ijcai2016_taobao.csv": lines(
            "{user},1,{item},{category},0,2015{day}", "use_ID,sel_ID,ite_ID,cat_ID,act_ID,time"
        )
    },
}


@pytest.mark.parametrize("recipe", DOWNLOADS)
def test_a_papers_recipe_trains(tmp_path, recipe):
    for name, text in DOWNLOADS[recipe].items():
        (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    done = command(sys.executable, EXAMPLES / "papers/convert.py", recipe, tmp_path, tmp_path / "out")
    assert done.returncode == 0, done.stderr
    result = train(load_job(tmp_path / "out/job.toml", {"train.epochs": 1}), tmp_path / "run")
    if recipe == "movielens":
        assert result["train"]["samples"] + result["test"]["rows"] == 720
    else:
        assert (result["train"]["samples"], result["test"]["rows"]) == (2 * (720 - 3 * 60), 2 * 60)


def test_the_layers_learn_inside_someone_elses_model():
    done = command("torchrun", "--standalone", "--nproc-per-node=2", EXAMPLES / "own_model.py")
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.split()[-1]) < 0.1


def test_an_encoder_of_ones_own_is_a_command_with_its_setting(job_file, tmp_path):
    settings, run = ["--set", "model.name=dot", "model.dot.temperature=2.0", "train.max_steps=1"], tmp_path / "run"
    done = command(
        sys.executable, EXAMPLES / "own_encoder.py", "train", job_file, "--out", run, *settings, "--nproc", 2
    )
    assert done.returncode == 0, done.stderr
    assert "[model.dot]\ntemperature = 2.0" in (run / "job.toml").read_text()
    assert "needs the script that registers it" in command("dinrec", "evaluate", run).stderr
