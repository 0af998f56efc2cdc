"""A column's ids, between their spelling and their keys."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dinrec.inputs.fields.keys import keys_of
from dinrec.inputs.samples import Array


class CodedIds(NamedTuple):
    """Id i has the key `keys[codes[i]]`."""

    keys: Array
    codes: Array

    def each(self) -> Array:
        return self.keys.take(self.codes)

    def take(self, index: Array) -> "CodedIds":
        """Only the keys that are still used are kept."""
        codes = self.codes[index]
        used = np.zeros(len(self.keys), bool)
        used[codes] = True
        return CodedIds(self.keys[used], (np.cumsum(used, dtype=np.int32) - 1).take(codes))

    def coded(self) -> "CodedIds":
        return self


class IntegerIds(NamedTuple):
    """They have one spelling, so the distinct ones are sought only if someone needs them."""

    values: pa.Array

    def each(self) -> Array:
        return keys_of(self.values)

    def take(self, index: Array) -> "IntegerIds":
        return IntegerIds(self.values.take(index))

    def coded(self) -> CodedIds:
        encoded = pc.dictionary_encode(self.values, "encode")
        return CodedIds(keys_of(encoded.dictionary), encoded.indices.to_numpy())


Ids = CodedIds | IntegerIds
