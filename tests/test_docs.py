import re
import runpy
import sys
from pathlib import Path

import pandas as pd

from jobs import clicks, command

ROOT = Path(__file__).parent.parent


def test_the_readmes_commands_run_as_written(tmp_path):
    pd.DataFrame(clicks()).to_csv(tmp_path / "clicks.csv", index=False)
    blocks = dict(re.findall(r"```(sh|python)\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL))
    for program in (["bash", "-ec", blocks["sh"]], [sys.executable, "-c", blocks["python"] + "print(len(scores))"]):
        done = command(*program, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
    assert int(done.stdout) == len(pd.read_parquet(tmp_path / "scores.parquet")) == len(clicks())


def test_the_settings_page_is_up_to_date():
    assert runpy.run_path(ROOT / "docs/settings.py")["page"]() == (ROOT / "docs/settings.md").read_text()


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\(([^)]+)\)", page.read_text()):
            assert (page.parent / link).exists(), f"{page}: {link}"
