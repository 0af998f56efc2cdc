"""Learning an encoding from training data: which ids there are, how often, and the numbers' scales."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dinrec.inputs.config import Schema
from dinrec.inputs.fields.encoding import Encoding
from dinrec.inputs.fields.keys import scramble
from dinrec.inputs.fields.parsing import Parsed
from dinrec.inputs.fields.tally import Tally
from dinrec.inputs.fields.vocabulary import UNSEEN, write_vocabulary
from dinrec.inputs.samples import Array, Samples


class Earlier(NamedTuple):
    """A run's encoding to go on from. Its ids and number scales stay, and its counts are added to."""

    encoding: Encoding
    digest: str
    final: bool = False
    """Whether it was learnt from this very data, and so stays as it is."""


class Fitting:
    def __init__(self, schema: Schema, folder: Path, earlier: Earlier | None) -> None:
        folder.mkdir()
        self.earlier = earlier.encoding if earlier else None
        self.final = bool(earlier and earlier.final)
        self._schema, self._folder = schema, folder
        self._features = {name: schema.all_features[name] for name in schema.named("id", "bag")}
        self._counts = {name: Tally(folder, feature.hash) for name, feature in self._features.items()}
        self._unhashed = {name: Tally(folder) for name, feature in self._features.items() if feature.hash}
        self._seen, self._mean, self._squares = np.zeros((3, len(schema.named("number"))))

    def add(self, parsed: Parsed, counts: dict[str, Array]) -> None:
        """`counts` has, for each of the chunk's keys, the number of training samples that contain it."""
        if self.final:
            return
        for name, keys in parsed.keys.items():
            self._counts[name].add(keys, counts[name])
        for name, keys in parsed.unhashed.items():
            used = counts[name][np.searchsorted(parsed.keys[name], keys % np.uint64(self._features[name].hash or 1))]
            self._unhashed[name].add(keys, used)
        # asinh tames prices and counts, and leaves small values alone. The update is Welford's.
        values = np.arcsinh(parsed.samples.numbers)
        self._seen += np.count_nonzero(~np.isnan(values), axis=0)
        before = values - self._mean
        self._mean += np.nansum(before, axis=0) / np.maximum(self._seen, 1)
        self._squares += np.nansum(before * (values - self._mean), axis=0)

    def finish(self) -> Encoding:
        if self.earlier and self.final:
            for pattern in ("*.keys", "*.counts", "encoding.json"):
                for path in self.earlier.folder.glob(pattern):
                    shutil.copyfile(path, self._folder / path.name)
            return Encoding(self._folder, self._schema)
        distinct = {}
        for i, (name, feature) in enumerate(self._features.items()):
            for keys, counts in self.earlier.vocabularies[name].entries() if self.earlier else []:
                self._counts[name].add(keys, np.maximum(counts, feature.min_count * (not feature.hash)))
            distinct[name] = write_vocabulary(self._counts[name], self._folder / str(i), name, feature)
            if feature.hash:
                distinct[name] = sum(len(keys) for keys, *_ in self._unhashed[name].totals()) or distinct[name]
        deviation = np.sqrt(self._squares.clip(0) / np.maximum(self._seen, 1))
        deviation[deviation <= 1e-6 * np.abs(self._mean)] = 1
        # Rounding removes the trace of where the files were cut.
        scales = {"mean": self._mean.astype("f4").tolist(), "deviation": deviation.astype("f4").tolist()}
        if self.earlier:
            scales = {"mean": self.earlier.mean.tolist(), "deviation": self.earlier.deviation.tolist()}
        (self._folder / "encoding.json").write_text(json.dumps({**scales, "distinct": distinct}))
        return Encoding(self._folder, self._schema)

    def count_unseen(self, chunks: Iterable[Samples], encoding: Encoding, scale: float = 1) -> None:
        """Give the unseen rows their counts, by hiding ids as an epoch would. The chunks are 1 / `scale` of one."""
        if self.final:
            return
        totals, start = dict.fromkeys(encoding.open_features, 0), 0
        for samples in chunks:
            encoding.hide(samples, scramble(np.arange(start, start + len(samples))))
            start += len(samples)
            for name in totals:
                totals[name] += int(np.count_nonzero(samples.occurrences(name, UNSEEN)))
        for name, total in totals.items():
            before = self.earlier.vocabularies[name].counts[UNSEEN] if self.earlier else 0
            encoding.vocabularies[name].record_unseen(before + total * scale)


def sample_counts(parsed: Parsed) -> dict[str, Array]:
    return {name: parsed.samples.containing(name, len(keys)) for name, keys in parsed.keys.items()}
