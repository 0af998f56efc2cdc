"""The ranks as workers that prepare data."""

from collections.abc import Hashable
from typing import Any, TypeVar

import torch.distributed as dist

from dinrec.inputs.system.workers import Workers
from dinrec.trainer.distributed.ranks import HOST_PATIENCE

T = TypeVar("T")


class RankWorkers(Workers):
    def __init__(self, group: dist.ProcessGroup) -> None:
        """`group` talks over gloo."""
        self._group, self.rank, self.size = group, group.rank(), group.size()

    def from_all(self, mine: T) -> list[T]:
        everyones: list[Any] = [mine] * self.size
        if self.size > 1:
            dist.all_gather_object(everyones, mine, self._group)
        return everyones

    def team(self, key: Hashable) -> Workers:
        """For a group of all ranks."""
        keys = self.from_all(key)
        if len(set(keys)) == 1:
            return self
        teams = [[rank for rank, theirs in enumerate(keys) if theirs == each] for each in dict.fromkeys(keys)]
        group, _ = dist.new_subgroups_by_enumeration(teams, HOST_PATIENCE, "gloo")
        return RankWorkers(group)
