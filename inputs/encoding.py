"""What training learnt about raw values: vocabularies and number scales. All scoring goes through it."""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from dinrec.inputs.config import Schema
from dinrec.inputs.keys import scramble
from dinrec.inputs.parsing import Parsed
from dinrec.inputs.prefetch import ahead
from dinrec.inputs.samples import Array, Samples
from dinrec.inputs.vocabulary import UNSEEN, Tally, Vocabulary

_CLIP = 10.0
_HIDDEN_PER_ID = 0.25
_HIDDEN_AT_LEAST = 0.002


class Encoding:
    def __init__(self, folder: Path, schema: Schema) -> None:
        self.folder = folder
        self.vocabularies = {
            name: Vocabulary(folder / str(i), schema.features[name]) for i, name in enumerate(schema.named("id", "bag"))
        }
        self.open_features = [name for name, vocabulary in self.vocabularies.items() if not vocabulary.hashed]
        """The features that can meet an unseen id."""
        scales = json.loads((folder / "numbers.json").read_text())
        self._mean, self._deviation = np.array(scales["mean"]), np.array(scales["deviation"])

    def encode(self, parsed: Parsed) -> Samples:
        """Turn ids into table rows, in place, and each number into a scaled value and a flag for "missing"."""
        samples = parsed.samples
        for name, vocabulary in self.vocabularies.items():
            rows = vocabulary.rows(parsed.keys[name])
            for ids, _ in samples.lookups(name):
                ids[:] = rows.take(ids)
        scaled = ((np.arcsinh(samples.numbers) - self._mean) / self._deviation).clip(-_CLIP, _CLIP)
        return replace(samples, numbers=np.hstack([np.nan_to_num(scaled), np.isnan(scaled)], dtype=np.float32))

    def hide(self, samples: Samples, dice: Array) -> None:
        """Read a few of the candidates' and bags' ids as unseen, in place, so that their row gets trained.

        Rare ids, which unseen ones resemble most, are hidden most often. `dice` holds a random
        64-bit integer for each sample.
        """
        for name in self.open_features:
            ids, bag = next(samples.lookups(name))
            chance = _HIDDEN_PER_ID / (_HIDDEN_PER_ID + self.vocabularies[name].counts[ids])
            thrown = scramble((dice if bag is None else np.repeat(dice, bag.lengths)) + ids.astype(np.uint64))
            ids[thrown < np.maximum(chance, _HIDDEN_AT_LEAST) * 2.0**64] = UNSEEN
            dice = scramble(dice)

    def unseen(self, samples: Samples) -> Array:
        """[2] how many of the samples' ids are unseen, and how many could have been."""
        arrays = [ids for name in self.open_features for ids, _ in samples.lookups(name)]
        return np.array([sum(np.count_nonzero(ids == UNSEEN) for ids in arrays), sum(map(len, arrays))])


def fit_encoding(chunks: Iterable[Parsed], schema: Schema, folder: Path) -> Encoding:
    """Count ids and measure numbers over the training chunks, of which there is at least one."""
    folder.mkdir()
    tallies = {
        name: Tally(folder / str(i), name, schema.features[name]) for i, name in enumerate(schema.named("id", "bag"))
    }
    count, mean, squares = np.zeros((3, len(schema.named("number"))))

    def counted(parsed: Parsed) -> tuple[Parsed, dict[str, Array]]:
        return parsed, {name: parsed.samples.containing(name, len(keys)) for name, keys in parsed.keys.items()}

    for (samples, keys), counts in ahead(counted, chunks):
        for name, tally in tallies.items():
            tally.add(keys[name], counts[name])
        # asinh tames prices and counts, and leaves small values alone. The update is Welford's.
        values = np.arcsinh(samples.numbers)
        count += np.count_nonzero(~np.isnan(values), axis=0)
        before = values - mean
        mean += np.nansum(before, axis=0) / np.maximum(count, 1)
        squares += np.nansum(before * (values - mean), axis=0)
    for tally in tallies.values():
        tally.finish()
    deviation = np.sqrt(squares.clip(0) / np.maximum(count, 1))
    deviation[deviation <= 1e-6 * np.abs(mean)] = 1
    # Rounding removes the trace of where the files were cut.
    scales = {"mean": mean.astype(np.float32).tolist(), "deviation": deviation.astype(np.float32).tolist()}
    (folder / "numbers.json").write_text(json.dumps(scales))
    return Encoding(folder, schema)
