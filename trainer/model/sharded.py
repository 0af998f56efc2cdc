"""A model whose tables are sharded over the ranks, and whose tower is replicated."""

import math
from collections.abc import Mapping

import torch
import torch.distributed as dist

from dinrec.embeddings.plan import Table
from dinrec.embeddings.tables import Tables
from dinrec.inputs.fields.encoding import Encoding
from dinrec.inputs.samples import Array
from dinrec.inputs.storage.split import Split
from dinrec.models.layers.dice import share_statistics
from dinrec.models.spec import InputSpec, TableSet
from dinrec.trainer.job.config import Job
from dinrec.trainer.model.model import Model
from dinrec.trainer.model.tower import new_tower


class ShardedModel(Model):
    """It starts the same on any number of ranks."""

    tables: dict[str, Tables]

    def __init__(self, job: Job, encoding: Encoding, device: torch.device) -> None:
        tower, tables = new_tower(job), dict[str, Tables]()
        counts = {name: vocabulary.counts for name, vocabulary in encoding.vocabularies.items()}
        lengths = {name: history.max_length / 2 for name, history in job.all_histories.items()}
        mba = job.embeddings.strength(job.train.batch_size)
        with torch.random.fork_rng(devices=[]):  # TorchRec draws weights, which are replaced later
            for each in tower.spec.table_sets:
                described = describe_tables(tower.spec, each, counts, lengths)
                earlier = [other.plan for other in tables.values()]
                tables[each.key] = Tables(described, each.dim, job.embeddings, device, earlier, mba)
        super().__init__(job, tower, tables, device)
        self.main_tables = tables[self.spec.tables.key]
        assert dist.group.WORLD is not None
        share_statistics(self.tower, dist.group.WORLD)

    def initialise_tables(self) -> None:
        for number, tables in enumerate(self.tables.values()):
            tables.initialise([self.job.train.seed, number])

    def start_at_odds(self, train: Split) -> None:
        """Set the head's bias to the label's log odds. For a rare label, Adam would need thousands of steps."""
        log_odds = train.log_odds() + math.log(self.job.kept_negatives)
        torch.nn.init.constant_(self.tower.head.output_layer.bias, log_odds)


def describe_tables(
    spec: InputSpec, tables: TableSet, counts: Mapping[str, Array], lengths: Mapping[str, float]
) -> dict[str, Table]:
    """One of the spec's sets of tables, for the planner. `lengths` are the histories' means."""

    def lookups(feature: str) -> float:
        if tables == spec.tables:
            return 1 + sum(lengths[history.name] for history in spec.histories if feature in history.fields)
        return sum(lengths[history.name] for history in spec.histories if history.own_tables == tables)

    return {name: Table(counts[name], name in spec.bags, lookups(name)) for name in tables.features}
