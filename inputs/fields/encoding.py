"""What training learnt about raw values: vocabularies and number scales. All scoring goes through it."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from dinrec.inputs.config import Schema
from dinrec.inputs.fields.keys import scramble
from dinrec.inputs.fields.parsing import Parsed
from dinrec.inputs.fields.vocabulary import UNSEEN, Vocabulary
from dinrec.inputs.samples import Array, Samples
from dinrec.inputs.storage.checksums import files_in

LOG_FACTS, LOG_RESTS = "log.json", "log-rests"
HISTORY_FOLDERS = ("log", LOG_RESTS)
"""Where an encoding may hold its users' events."""

_CLIP = 10.0
_HIDDEN_PER_ID = 0.25
_HIDDEN_AT_LEAST = 0.002


class Encoding:
    def __init__(self, folder: Path, schema: Schema) -> None:
        self.folder = folder
        self.vocabularies = {
            name: Vocabulary(folder / str(i), schema.all_features[name])
            for i, name in enumerate(schema.named("id", "bag"))
        }
        self.open_features = [name for name, vocabulary in self.vocabularies.items() if not vocabulary.hashed]
        """The features that can meet an unseen id."""
        facts = json.loads((folder / "encoding.json").read_text())
        self.mean, self.deviation = np.array(facts["mean"]), np.array(facts["deviation"])
        self.distinct: dict[str, int] = facts["distinct"]
        """How many different ids training had, before any hashing or `min_count`."""

    def rows(self, feature: str, keys: Array) -> Array:
        vocabulary = self.vocabularies[feature]
        return vocabulary.rows(keys % np.uint64(vocabulary.buckets) if vocabulary.buckets else keys)

    def knows(self, feature: str, keys: Array) -> Array:
        """Which of a parsed chunk's keys, which for a hashed feature are buckets, training saw."""
        vocabulary = self.vocabularies[feature]
        return vocabulary.counts[keys] > 0 if vocabulary.hashed else vocabulary.rows(keys) != UNSEEN

    def encode(self, parsed: Parsed) -> Samples:
        """Turn ids into table rows, and scale the numbers."""
        rows = {name: self.vocabularies[name].rows(keys) for name, keys in parsed.keys.items()}
        return self.with_scaled_numbers(parsed.samples.with_ids(lambda feature, codes: rows[feature].take(codes)))

    def with_scaled_numbers(self, samples: Samples) -> Samples:
        """Each number becomes a scaled value and a flag for "missing"."""
        scaled = ((np.arcsinh(samples.numbers) - self.mean) / self.deviation).clip(-_CLIP, _CLIP)
        return replace(samples, numbers=np.hstack([np.nan_to_num(scaled), np.isnan(scaled)], dtype=np.float32))

    def release(self) -> None:
        """Let go of the vocabularies' mapped pages."""
        for vocabulary in self.vocabularies.values():
            vocabulary.release()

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

    def unseen(self, samples: Samples) -> dict[str, tuple[int, int]]:
        """For each feature with a vocabulary, how many of the samples' ids are unseen, of how many.

        A shared history counts for each of its candidates.
        """
        counts = {}
        for name in self.open_features:
            own_ids, _ = next(samples.lookups(name))
            histories = [history for history, lists in samples.histories.items() if name in lists.values]
            total = len(own_ids) + sum(int(samples.history_lengths(history).sum()) for history in histories)
            counts[name] = int(samples.occurrences(name, UNSEEN).sum()), total
        return counts

    def unseen_once(self, samples: Samples) -> dict[str, int]:
        """Likewise how many are unseen, where a shared history counts once."""
        return {
            name: sum(int(np.count_nonzero(ids == UNSEEN)) for ids, _ in samples.lookups(name))
            for name in self.open_features
        }

    def unseen_candidates(self, samples: Samples) -> dict[str, int]:
        """For each id feature with a vocabulary, how many samples have an unseen id of their own, histories aside."""
        return {name: int((samples.ids[name] == UNSEEN).sum()) for name in self.open_features if name in samples.ids}


def learnt_files(folder: Path) -> list[Path]:
    """The files whose digest tells one encoding from another. They are the same in every format."""
    tops = {path: path.relative_to(folder).parts[0] for path in files_in(folder)}
    return [path for path, top in tops.items() if top not in (LOG_FACTS, LOG_RESTS) and not path.name.startswith(".")]
