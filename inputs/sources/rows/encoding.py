"""Turning the pieces' codes into table rows, once the vocabularies are known."""

from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from dinrec.inputs.fields.encoding import Encoding
from dinrec.inputs.fields.fitting import unseen_holders
from dinrec.inputs.samples import Array, Samples, offsets_of
from dinrec.inputs.sources.rows.journal import Read
from dinrec.inputs.sources.rows.pieces import read_piece, rows_carried, write_piece
from dinrec.inputs.storage.drafts import Draft
from dinrec.inputs.storage.flat import flatten
from dinrec.inputs.storage.sharing import request_starts
from dinrec.inputs.system.compiled import take
from dinrec.inputs.system.progress import ProgressLog

STARTS = "starts"
"""The pointer of an encoded piece that is true for the first row of each request."""


class EncodedSplit(BaseModel):
    files: list[str]
    offsets: list[int]
    """Each piece's first row in the split, and the end of the last."""
    nbytes: int
    """Of the store that they will become, without its owners."""
    unseen_holders: dict[str, int]


def encode_split(split: str, read: Read, encoding: Encoding, draft: Draft) -> EncodedSplit:
    """Each piece is replaced by its encoded one, so the disk holds only one of them."""
    record = draft.record(f"{split}.encoded", EncodedSplit)
    if done := record.load():
        return done
    offsets = offsets_of(np.array([piece.rows for piece in read.pieces]))
    parts = draft.workers.each(partial(_encode_share, split, read, offsets, encoding, draft))
    files = [_encoded_name(piece.file) for piece in read.pieces]
    first = read_piece(draft.scratch / files[0])
    first_offsets = 8 * (len(first.bags) + len(first.histories))
    encoded = EncodedSplit(
        files=files,
        offsets=offsets.tolist(),
        nbytes=first_offsets + sum(nbytes for nbytes, _ in parts),
        unseen_holders=sum((holders for _, holders in parts), Counter[str]()),
    )
    record.save(encoded)
    draft.remove([saved.file for saved in read.dictionaries.values()])
    return encoded


def _encode_share(split: str, read: Read, offsets: Array, encoding: Encoding, draft: Draft) -> tuple[int, Counter[str]]:
    """A worker's pieces are neighbours in the order of the dictionaries, so it loads few of those."""
    workers, carried = draft.workers, rows_carried(read.pieces)
    by_dictionary = sorted(range(len(read.pieces)), key=lambda number: read.pieces[number].dictionary)
    mine = np.array_split(by_dictionary, workers.size)[workers.rank].tolist()
    progress = ProgressLog(f"Encoding data.{split}", workers.size, shown=workers.leads)
    nbytes, holders, done = 0, Counter[str](), 0
    for dictionary, numbers in groupby(mine, key=lambda number: read.pieces[number].dictionary):
        rows = read.dictionaries[dictionary].table_rows(encoding, draft.scratch)
        encoding.release()
        for number in numbers:
            samples = _encode_piece(draft.scratch / read.pieces[number].file, rows, carried[number], encoding, draft)
            nbytes += _stored_bytes(samples)
            if split == "train":
                holders += unseen_holders(samples, offsets[number], encoding)
            done += 1
            progress.advance(len(samples), done / len(mine))
    return nbytes, holders


def _encode_piece(path: Path, rows: dict[str, Array], carried: int, encoding: Encoding, draft: Draft) -> Samples:
    target = path.with_name(_encoded_name(path.name))
    if not path.exists():  # an earlier start came this far
        return read_piece(target)
    samples = read_piece(path).with_ids(lambda feature, codes: take(rows[feature], codes))
    samples = replace(encoding.with_scaled_numbers(samples), pointers={STARTS: request_starts(samples.owner, carried)})
    write_piece(samples, target)
    draft.settle(target)
    path.unlink()
    return samples


def _stored_bytes(samples: Samples) -> int:
    """What a piece adds to the store, in which each request has its histories once."""
    per_row = flatten(replace(samples, histories={}, pointers={}))
    nbytes = sum(array.nbytes for array in per_row.values()) - 8 * len(samples.bags)
    requests = samples.owner[samples.pointers[STARTS]]
    for history in samples.histories.values():
        event_bytes = sum(ids.itemsize for ids in history.values.values())
        nbytes += 8 * len(requests) + event_bytes * int(history.lengths[requests].sum())
    return nbytes


def _encoded_name(file: str) -> str:
    return f"{file}.encoded"
