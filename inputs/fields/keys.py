"""Raw ids of any type as 64-bit keys.

An id is its text: 7, 7.0 and "7" are one id, and "007" is another. Integers of up to 18 digits are
scrambled one to one, and any other text is hashed. Either way keys are uniform, so that a table in
key order spreads the popular ids over its shards.
"""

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
    """A one-to-one mix of 64-bit integers (the SplitMix64 finaliser)."""
    keys = numbers.astype(np.uint64)
    for start in range(0, len(keys), _IN_CACHE):
        x = keys[start : start + _IN_CACHE]
        x += np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            x ^= x >> np.uint64(shift)
            x *= np.uint64(factor)
        x ^= x >> np.uint64(31)
    return keys


NULL_KEY = scramble(np.array([_NULL]))[0]


def keys_of(ids: pa.Array) -> Array:
    """The key of each id. Text is hashed one id at a time, so pass distinct ones."""
    if pa.types.is_integer(ids.type):
        numbers = ids.fill_null(0).to_numpy()
        if not ids.null_count and numbers.min(initial=0) > -_SMALL and numbers.max(initial=0) < _SMALL:
            return scramble(numbers)
        small = pa.array((numbers < _SMALL) & (numbers > -_SMALL))
    else:
        binary = ids.type in (pa.binary(), pa.large_binary()) or pa.types.is_fixed_size_binary(ids.type)
        ids = (ids if binary else ids.cast(pa.large_string())).cast(pa.large_binary())
        small = pc.match_substring_regex(ids, _SMALL_AS_TEXT).fill_null(True)
    keys = scramble(pc.if_else(small, ids, None).cast(pa.int64()).fill_null(_NULL).to_numpy())
    others = pc.invert(small)
    text = ids.filter(others)
    words = (text.cast(pa.string()) if pa.types.is_integer(text.type) else text).cast(pa.large_binary())
    hashes = map(xxhash.xxh3_64_intdigest, words.to_numpy(zero_copy_only=False))
    keys[others.to_numpy(zero_copy_only=False)] = np.fromiter(hashes, np.uint64)
    return keys


def locate(known: Array, keys: Array) -> tuple[Array, Array]:
    """Each key's index among the sorted `known` ones, and whether it is there at all."""
    if not len(known):
        return np.zeros(len(keys), np.int64), np.zeros(len(keys), bool)
    index = np.searchsorted(known, keys).clip(max=len(known) - 1)
    return index, known[index] == keys
