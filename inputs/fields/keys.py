"""Raw ids of any type as 64-bit keys.

An id is its text: 7, 7.0 and "7" are one id, and "007" is another. Integers of up to 18 digits are
scrambled one to one, and any other text is hashed. Either way keys are uniform, so that a table in
key order spreads the popular ids over its shards.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from dinrec.inputs.samples import Array

_SMALL = 10**18
_SMALL_AS_TEXT = r"^(0|-?[1-9][0-9]{0,17})$"
_IN_CACHE = 1 << 14
_NULL = np.iinfo(np.int64).min


def scramble(numbers: Array) -> Array:
    """A one-to-one mix of 64-bit integers."""
    keys = numbers.astype(np.uint64)
    for start in range(0, len(keys), _IN_CACHE):
        mix(keys[start : start + _IN_CACHE])
    return keys


def mix(x: Any) -> Any:
    """The SplitMix64 finaliser, of one uint64 or, in place, of an array."""
    x += np.uint64(0x9E3779B97F4A7C15)
    x ^= x >> np.uint64(30)
    x *= np.uint64(0xBF58476D1CE4E5B9)
    x ^= x >> np.uint64(27)
    x *= np.uint64(0x94D049BB133111EB)
    x ^= x >> np.uint64(31)
    return x


NULL_KEY = scramble(np.array([_NULL]))[0]


def are_plain_integers(ids: pa.Array) -> bool:
    """Whether each id's key is its `mix`."""
    if not pa.types.is_integer(ids.type) or ids.null_count:
        return False
    numbers = ids.to_numpy()
    return bool(numbers.min(initial=0) > -_SMALL and numbers.max(initial=0) < _SMALL)


def keys_of(ids: pa.Array) -> Array:
    """The key of each id. Text is hashed one id at a time, so pass distinct ones."""
    if are_plain_integers(ids):
        return scramble(ids.to_numpy())
    if pa.types.is_integer(ids.type):
        numbers = ids.fill_null(0).to_numpy()
        small = pa.array((numbers < _SMALL) & (numbers > -_SMALL))
    else:
        binary = ids.type in (pa.binary(), pa.large_binary()) or pa.types.is_fixed_size_binary(ids.type)
        ids = (ids if binary else ids.cast(pa.large_string())).cast(pa.large_binary())
        if not _may_be_numbers(ids):
            return _hashed(ids)
        small = pc.match_substring_regex(ids, _SMALL_AS_TEXT).fill_null(True)
    keys = scramble(pc.if_else(small, ids, None).cast(pa.int64()).fill_null(_NULL).to_numpy())
    others = pc.invert(small)
    text = ids.filter(others)
    words = (text.cast(pa.string()) if pa.types.is_integer(text.type) else text).cast(pa.large_binary())
    keys[others.to_numpy(zero_copy_only=False)] = _hashed(words)
    return keys


def _may_be_numbers(words: pa.Array) -> bool:
    """False if every word begins with a letter, or with any other byte after the digits."""
    least = pc.min(words).as_py()
    return bool(words.null_count or not least or least[0] <= ord("9"))


def _hashed(words: pa.Array) -> Array:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, words.to_numpy(zero_copy_only=False)), np.uint64, len(words))


def locate(known: Array, keys: Array) -> tuple[Array, Array]:
    """Each key's index among the sorted `known` ones, and whether it is there at all."""
    if not len(known):
        return np.zeros(len(keys), np.int64), np.zeros(len(keys), bool)
    index = np.searchsorted(known, keys).clip(max=len(known) - 1)
    return index, known[index] == keys
