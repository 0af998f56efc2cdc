"""Learning an encoding from training data: which ids there are, how often, and the numbers' scales."""

import json
import shutil
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dinrec.inputs.config import Schema
from dinrec.inputs.fields.encoding import Encoding
from dinrec.inputs.fields.keys import scramble
from dinrec.inputs.fields.moments import Moments
from dinrec.inputs.fields.parsing import Parsed
from dinrec.inputs.fields.tally import Tally, append_tally, keys_in, merge_ranges
from dinrec.inputs.fields.vocabulary import UNSEEN, write_vocabulary
from dinrec.inputs.samples import Array, Lists, Samples, run_starts
from dinrec.inputs.system.workers import ALONE, Workers


class Earlier(NamedTuple):
    """A run's encoding to go on from. Its ids and number scales stay, and its counts are added to."""

    encoding: Encoding
    digest: str
    final: bool = False
    """Whether it was learnt from this very data, and so stays as it is."""


class Fitting:
    """It writes the encoding into `folder`. The tallies lie in `scratch`."""

    def __init__(self, schema: Schema, folder: Path, scratch: Path, earlier: Earlier | None) -> None:
        self.earlier = earlier.encoding if earlier else None
        self.final = bool(earlier and earlier.final)
        self.folder, self.scratch, self._schema = folder, scratch, schema
        self._features = {name: schema.all_features[name] for name in schema.named("id", "bag")}
        self.tallies: dict[str, list[Tally]] = defaultdict(list)
        """For each feature, the numbers of training samples that contain its keys, or its buckets."""
        self.unhashed: dict[str, list[Tally]] = defaultdict(list)
        """The hashed features' keys, without counts."""
        self.moments = Moments.of(np.empty((0, len(schema.named("number")))))

    def add(self, parsed: Parsed, counts: dict[str, Array]) -> None:
        """`counts` has, for each of the chunk's keys, the number of training samples that contain it."""
        if self.final:
            return
        for name, keys in parsed.keys.items():
            self.tallies[name].append(self._tally(name, keys, counts[name]))
        for name, keys in parsed.unhashed.items():
            used = counts[name][np.searchsorted(parsed.keys[name], keys % np.uint64(self._features[name].hash or 1))]
            self.unhashed[name].append(append_tally(self.scratch / "tallies", keys[used > 0], None, None)[0])
        self.moments = self.moments.plus(Moments.of(parsed.samples.numbers))

    def finish(self, workers: Workers = ALONE) -> Encoding:
        """All workers must have the same tallies and moments. Each writes some ranges of every vocabulary."""
        self.folder.mkdir(exist_ok=True)
        if self.final:
            workers.on_leader(self._copy_earlier)
            return Encoding(self.folder, self._schema)
        distinct = {}
        for number, (name, feature) in enumerate(self._features.items()):
            tallies = self.tallies[name] + workers.on_leader(partial(self._earlier_tallies, name))
            distinct[name] = write_vocabulary(self.scratch, tallies, self.folder / str(number), name, feature, workers)
            if feature.hash:
                distinct[name] = sum(workers.each(partial(self._count_unhashed, name, workers))) or distinct[name]
        scales = self.moments.scales()
        if self.earlier:
            scales = {"mean": self.earlier.mean.tolist(), "deviation": self.earlier.deviation.tolist()}
        facts = json.dumps({**scales, "distinct": distinct})
        workers.on_leader(lambda: (self.folder / "encoding.json").write_text(facts))
        return Encoding(self.folder, self._schema)

    def record_unseen(self, encoding: Encoding, holders: Mapping[str, float]) -> None:
        """Give the unseen rows their counts, from an epoch's `unseen_holders`."""
        for name in [] if self.final else encoding.open_features:
            before = self.earlier.vocabularies[name].counts[UNSEEN] if self.earlier else 0
            encoding.vocabularies[name].record_unseen(before + holders.get(name, 0))

    def _tally(self, name: str, keys: Array, counts: Array) -> Tally:
        used = counts > 0
        return append_tally(self.scratch / "tallies", keys[used], counts[used], self._features[name].hash)[0]

    def _earlier_tallies(self, name: str) -> list[Tally]:
        """An id that the earlier run knew stays, whatever `min_count` is now."""
        feature = self._features[name]
        least = 0 if feature.hash else feature.min_count
        entries = self.earlier.vocabularies[name].entries() if self.earlier else []
        return [self._tally(name, keys, np.maximum(counts, least)) for keys, counts in entries]

    def _count_unhashed(self, name: str, workers: Workers) -> int:
        """The distinct keys in this worker's ranges."""
        tallies = self.unhashed[name]
        mine = merge_ranges(tallies, None)[workers.rank :: workers.size]
        return sum(int(run_starts(np.sort(keys_in(self.scratch, tallies, ranges))).sum()) for ranges in mine)

    def _copy_earlier(self) -> None:
        assert self.earlier
        for pattern in ("*.keys", "*.counts", "encoding.json"):
            for path in self.earlier.folder.glob(pattern):
                shutil.copyfile(path, self.folder / path.name)


def unseen_holders(samples: Samples, first_row: int, encoding: Encoding) -> Counter[str]:
    """How many of these encoded rows have each feature's unseen row, once ids are hidden as an epoch would."""
    ids = {name: rows.copy() for name, rows in samples.ids.items()}
    bags = {name: Lists(bag.offsets, {name: bag.values[name].copy()}) for name, bag in samples.bags.items()}
    hidden = replace(samples, ids=ids, bags=bags)
    encoding.hide(hidden, scramble(np.arange(first_row, first_row + len(samples))))
    return Counter({name: int(np.count_nonzero(hidden.occurrences(name, UNSEEN))) for name in encoding.open_features})
