"""A generated log with planted patterns, on which DPN must beat DIN if its mechanism works.

Each history holds a few runs: three items of one theme in an order of the user's own, with noise between them.
It ends with the first two items of one run, and the candidate is that run's third. The label says whether those
two came in the run's order. No single event, and no set of events, gives that away.
"""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

THEMES, PER_THEME, NOISE_ITEMS, RUNS = 8, 5, 200, 5
THEMED = THEMES * PER_THEME
"""Items from this one on are noise."""


def planted_rows(count: int, seed: int) -> pa.Table:
    """The column `run` has the positions of the run that decides the label."""
    random, rows = np.random.default_rng(seed), []
    for _ in range(count):
        history, runs = [], []
        for theme in random.permutation(THEMES)[:RUNS]:
            runs.append([])
            for item in theme * PER_THEME + random.permutation(PER_THEME)[:3]:
                history += (THEMED + random.integers(NOISE_ITEMS, size=random.integers(2))).tolist()
                runs[-1].append(len(history))
                history.append(int(item))
        run, label = runs[random.integers(RUNS)], int(random.integers(2))
        first, second, third = (history[position] for position in run)
        history += [first, second] if label else [second, first]
        rows.append({"item": third, "items": history, "label": label, "run": run})
    return pa.Table.from_pylist(rows)


def write_job(folder: Path, count: int) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for seed, (split, rows) in enumerate({"train": count, "valid": 4000, "test": 4000}.items()):
        pq.write_table(planted_rows(rows, seed), folder / f"{split}.parquet")
    splits = "".join(f'{split} = "{split}.parquet"\n' for split in ("train", "valid", "test"))
    job = f'[data]\n{splits}label = "label"\n[features]\nitem.kind = "id"\n[histories.events]\ncolumns.items = "item"\n'
    (folder / "job.toml").write_text(job)
    return folder / "job.toml"
