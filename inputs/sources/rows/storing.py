"""From encoded pieces to a store, a block for each worker at a time. The training rows are shuffled on the way."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from dinrec.inputs.samples import Array, Samples, ranges
from dinrec.inputs.sources.rows.encoding import STARTS, EncodedSplit
from dinrec.inputs.sources.rows.pieces import read_piece
from dinrec.inputs.storage.arrays import Name, array_file, write_manifest
from dinrec.inputs.storage.checksums import seal
from dinrec.inputs.storage.drafts import Draft
from dinrec.inputs.storage.flat import OWNER, flatten, is_offsets
from dinrec.inputs.storage.shared import SharedWriter, Written
from dinrec.inputs.storage.sharing import MAX_CANDIDATES
from dinrec.inputs.storage.shuffle import Blocks
from dinrec.inputs.system.compiled import take_lists
from dinrec.inputs.system.progress import ProgressLog


class _Stored(BaseModel):
    """How far the store has come."""

    blocks: int = 0
    written: Written = Written()
    random: dict[str, Any] | None = None
    """The state of the shuffle's generator."""
    arrays: list[tuple[Name, str]] = []
    """Each one's name and type."""


class _Block(NamedTuple):
    samples: Samples
    """Its slices, each with a few rows more for the end of its last request."""
    firsts: Array
    """The first row of each of its requests."""
    sizes: Array


def store_split(split: str, encoded: EncodedSplit, draft: Draft) -> None:
    workers, folder, shuffled = draft.workers, draft.folder / split, split == "train"
    folder.mkdir(exist_ok=True)
    record = draft.record(f"{split}.stored", _Stored)
    stored = record.load() or _Stored()
    blocks = Blocks(encoded.offsets[-1], encoded.nbytes, shuffled=shuffled)
    if stored.random:
        blocks.random.bit_generator.state = stored.random
    writer, freed_by = SharedWriter(folder, workers, stored.written), _pieces_by_last_block(encoded, blocks)
    progress = ProgressLog(f"{'Shuffling' if shuffled else 'Storing'} data.{split}", workers.size, shown=workers.leads)
    first_block = stored.blocks
    for first in range(first_block, blocks.count, workers.size):
        number, end = first + workers.rank, min(first + workers.size, blocks.count)
        block = _read_block(encoded, *blocks.slices(number), draft.scratch) if number < end else None
        order = _order(blocks, len(block.firsts) if block else 0, draft, shuffled)
        samples = _arranged(block, order) if block else None
        arrays = _append(writer, samples, is_first=number == 0)
        stored = _Stored(
            blocks=end, written=writer.written, random=dict(blocks.random.bit_generator.state), arrays=arrays
        )
        record.save(stored)
        draft.remove([file for done in range(first, end) for file in freed_by[done]])
        progress.advance(len(samples or ()), (end - first_block) / (blocks.count - first_block))
    _finish(folder, stored, encoded.offsets[-1], draft)


def _pieces_by_last_block(encoded: EncodedSplit, blocks: Blocks) -> dict[int, list[str]]:
    pieces = defaultdict(list)
    for file, start, stop in zip(encoded.files, encoded.offsets, encoded.offsets[1:], strict=False):
        pieces[blocks.last_to_read(start - MAX_CANDIDATES, stop)].append(file)
    return pieces


def _read_block(encoded: EncodedSplit, starts: Array, ends: Array, scratch: Path) -> _Block:
    """A request belongs to the slice that it starts in."""
    extended_ends = np.minimum(ends + MAX_CANDIDATES - 1, encoded.offsets[-1])
    spans = zip(starts.tolist(), extended_ends.tolist(), strict=True)
    samples = Samples.concatenate([part for start, end in spans for part in _rows(encoded, start, end, scratch)])
    rows, lengths = ranges(starts, extended_ends - starts), extended_ends - starts
    is_first = samples.pointers[STARTS]
    begins_slice = rows == np.repeat(starts, lengths)
    edges = np.flatnonzero(is_first | begins_slice)
    sizes = np.diff(edges, append=len(rows))
    own = is_first[edges] & (rows < np.repeat(ends, lengths))[edges]
    return _Block(samples, edges[own], sizes[own])


def _rows(encoded: EncodedSplit, start: int, stop: int, scratch: Path) -> Iterator[Samples]:
    """From each piece that has some."""
    for number in range(bisect_right(encoded.offsets, start) - 1, bisect_left(encoded.offsets, stop)):
        first = encoded.offsets[number]
        yield read_piece(scratch / encoded.files[number]).between(max(start - first, 0), stop - first)


def _order(blocks: Blocks, requests: int, draft: Draft, shuffled: bool) -> Array:
    """Of this worker's requests. One generator serves block after block, so each worker draws the whole round's."""
    order = np.arange(requests)
    for rank, count in enumerate(draft.workers.from_all(requests) if shuffled else []):
        drawn = blocks.random.permutation(count)
        if rank == draft.workers.rank:
            order = drawn
    return order


def _arranged(block: _Block, order: Array) -> Samples:
    firsts, sizes = block.firsts[order], block.sizes[order]
    samples = replace(block.samples, histories={}, pointers={}).take(ranges(firsts, sizes))
    requests = block.samples.owner[firsts]
    histories = {name: take_lists(history, requests) for name, history in block.samples.histories.items()}
    return replace(samples, histories=histories, owner=np.repeat(np.arange(len(firsts)), sizes))


def _append(writer: SharedWriter, samples: Samples | None, is_first: bool) -> list[tuple[Name, str]]:
    """Returns the arrays' names and types."""
    arrays = {} if samples is None else flatten(samples)
    parts, advances = {}, {}
    for number, (name, array) in enumerate(arrays.items()):
        file = array_file(number)
        parts[file] = array[1:] if is_offsets(name) and not is_first else array
        if is_offsets(name):
            advances[file] = int(array[-1])
        elif name == OWNER:
            advances[file] = int(array.max(initial=-1)) + 1
    writer.append(parts, advances)
    return [(name, array.dtype.str) for name, array in arrays.items()]


def _finish(folder: Path, stored: _Stored, rows: int, draft: Draft) -> None:
    """Where no rows share, the owners stay out of the digest, which is then the one that older runs know."""
    arrays = draft.workers.on_leader(lambda: stored.arrays)
    checksums = seal(folder, draft.workers, [array_file(number) for number in range(len(arrays))])
    digests = {name: checksums[array_file(number)]["xxh3"] for number, (name, _) in enumerate(arrays)}
    if stored.written.totals[array_file(list(digests).index(OWNER))] == rows:
        del digests[OWNER]
    draft.workers.on_leader(lambda: write_manifest(folder, arrays, digests))
