"""Files that several workers fill together, each a part in every round."""

import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel

from dinrec.inputs.samples import Array
from dinrec.inputs.storage.arrays import write_at
from dinrec.inputs.system.workers import Workers


class Written(BaseModel):
    """How far the files have come."""

    sizes: dict[str, int] = {}
    """In bytes."""
    totals: dict[str, int] = {}
    """For files of running numbers, such as offsets, where the next part's numbers start from."""


class SharedWriter:
    """The parts of a round go in the order of the workers, so the files don't show how many there were."""

    def __init__(self, folder: Path, workers: Workers, written: Written | None = None) -> None:
        self._folder, self._workers, self.written = folder, workers, written or Written()

    def append(self, parts: Mapping[str, Array], advances: Mapping[str, int] | None = None) -> None:
        """One round, on all workers, also those with no `parts`.

        A part that is named in `advances` holds running numbers. It counts from 0, and ends so much further on.
        """
        advances = advances or {}
        everyones = self._workers.from_all(({name: part.nbytes for name, part in parts.items()}, advances))
        sizes, totals = Counter(self.written.sizes), Counter(self.written.totals)
        for rank, (their_sizes, their_advances) in enumerate(everyones):
            if rank == self._workers.rank:
                places = {name: (sizes[name], totals[name]) for name in parts}
            sizes.update(their_sizes)
            totals.update(their_advances)

        def write() -> None:
            for name, (start, total) in places.items():
                descriptor = os.open(self._folder / name, os.O_WRONLY | os.O_CREAT, 0o666)
                try:
                    write_at(descriptor, start, parts[name] + total if name in advances else parts[name])
                finally:
                    os.close(descriptor)

        self._workers.each(write)
        self.written = Written(sizes=sizes, totals=totals)
