"""`dinrec explain` and `dinrec report`."""

import json
import re
from html.parser import HTMLParser

import pytest

from dinrec.inputs.errors import UserError
from dinrec.launch.explain import show_explanation
from dinrec.launch.report.page import write_report
from dinrec.trainer import explain, load_job, predict, train
from jobs import changed, clicks, command, log_job, rows, write_job

HOSTILE = "<script>alert(1)</script>[bold]$\\x{\x1b[2J"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, test = tmp_path_factory.mktemp("insight"), rows(400, seed=2)
    job_file = write_job(folder, test=changed(test, category=[HOSTILE] * 400))
    for name in ("base", "dpn"):
        train(load_job(job_file, {"model.name": name}), folder / f"<i>{name}")
    return folder / "<i>base", folder / "<i>dpn"


def test_explain_shows_raw_ids_weights_and_patterns(runs, capsys):
    clicked = [*range(20, 33), 999]
    table = changed(rows(2), clicked=[[], clicked], clicked_category=[[], [HOSTILE] * 14])
    result = explain(runs[1], table, 1)
    events = result["histories"]["clicks"]
    assert result["score"] == pytest.approx(predict(runs[1], table)[1], abs=1e-6)
    assert [event["ids"] for event in events] == [{"item": item, "category": HOSTILE} for item in clicked[-12:]]
    ends = [pattern["retrieved"][-1] for pattern in result["patterns"]]
    assert len(set(ends)) == 5
    for pattern, end in zip(result["patterns"], ends, strict=True):
        assert pattern["retrieved"] == list(range(max(0, end - 4), end + 1))
        assert len(set(pattern["kept"]) & set(pattern["retrieved"])) == min(3, end + 1)
    show_explanation(result)
    shown = capsys.readouterr().out
    assert ("999" in shown, "\x1b[2J" in shown) == (True, False)
    assert explain(runs[1], table, 0)["patterns"] == []
    with pytest.raises(UserError, match="there are 2 rows"):
        explain(runs[1], table, 2)


def test_explain_on_an_event_log(tmp_path):
    events = [event | {"item": f"sku-{event['item']}"} for event in clicks()]
    train(log_job(events, tmp_path, {"train": {"epochs": 1}}, item_features=["category"]), tmp_path / "run")
    (tmp_path / "ask.csv").write_text("user,item\n2,sku-6\n")
    result = json.loads(command("dinrec", "explain", "run", "ask.csv", "--json", cwd=tmp_path, check=True).stdout)
    expected = [{"item": event["item"], "category": event["category"]} for event in events if event["user"] == 2]
    assert [event["ids"] for event in result["histories"]["events"]] == expected
    write_report([tmp_path / "run"], tmp_path / "report.html")
    assert "sku-" in (tmp_path / "report.html").read_text()


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


def test_the_report_stands_alone_and_users_text_stays_text(runs, tmp_path):
    write_report(runs, tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    base, dpn = (json.loads((run / "metrics.json").read_text())["test"]["auc"] for run in runs)
    assert all(text in page.text for text in (HOSTILE, "<i>dpn", f"{dpn:.4f}", "table_wise"))
    assert base > 0.5
    assert f"{(dpn - 0.5) / (base - 0.5) - 1:+.1%}" in page.text
    assert (page.tags.count("svg"), {"script", "i"} & set(page.tags)) == (5, set())
    html = (tmp_path / "report.html").read_text().partition("<h2>Attention in")[2]
    assert (html.count('<div class="scroll">'), 'class="grid"' in html) == (3, False), "examples lie below one another"
    assert all(link.startswith("#") for link in page.links)
    with pytest.raises(UserError, match="is not a report"):
        write_report(runs, runs[0] / "metrics.json")


def test_relaimpr_needs_the_same_rows(runs, tmp_path):
    """These rows are as many, and have the same labels."""
    other = changed(rows(400, seed=2), item=rows(400, seed=3)["item"].to_pylist())
    train(load_job(write_job(tmp_path, test=other), {"model.name": "base"}), tmp_path / "run")
    write_report([runs[0], tmp_path / "run"], tmp_path / "report.html")
    text = Page(tmp_path / "report.html").text
    assert re.findall(r"[-+]\d+\.\d%", text) == ["+0.0%"]
    assert "run has no RelaImpr, since it was measured on other rows" in text
