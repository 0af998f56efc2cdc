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
_NULL = np.iinfo(np.int64).min


def scramble(numbers: Array) -> Array:
    """A one-to-one mix of 64-bit integers (the SplitMix64 finaliser)."""
    x = numbers.astype(np.uint64)
    x += np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x ^= x >> np.uint64(shift)
        x *= np.uint64(factor)
    return x ^ (x >> np.uint64(31))


def factorize(ids: pa.Array) -> tuple[Array, Array]:
    """Integer or text ids as (keys, codes), where id i has the key `keys[codes[i]]`."""
    encoded = pc.dictionary_encode(ids, null_encoding="encode")
    return _keys(encoded.dictionary), encoded.indices.to_numpy()


def _keys(ids: pa.Array) -> Array:
    if pa.types.is_integer(ids.type):
        numbers = ids.fill_null(0).to_numpy()
        small = pa.array((numbers < _SMALL) & (numbers > -_SMALL))
    else:
        small = pc.match_substring_regex(ids, _SMALL_AS_TEXT).fill_null(True)
    keys = scramble(pc.if_else(small, ids, None).cast(pa.int64()).fill_null(_NULL).to_numpy())
    others = pc.invert(small)
    text = ids.filter(others)
    if pa.types.is_integer(text.type):
        text = text.cast(pa.string())
    words = text.cast(pa.large_binary()).to_numpy(zero_copy_only=False)
    keys[others.to_numpy(zero_copy_only=False)] = np.fromiter(map(xxhash.xxh3_64_intdigest, words), np.uint64)
    return keys
