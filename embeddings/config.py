"""The job's `[embeddings]` section."""

from typing import Literal, Self

from pydantic import Field, model_validator

from dinrec.inputs.config import Section

_MBA_PER_SAMPLE = 102.4


class EmbeddingsConfig(Section):
    optimizer: Literal["sgd", "adagrad", "rowwise_adagrad", "adam"] = "rowwise_adagrad"
    """The fused optimizer. Adam needs a GPU."""
    lr: float = Field(0.1, gt=0)
    """Its learning rate."""
    mba: float | None = Field(None, ge=0)
    """Lambda of the mini-batch aware L2; 0 turns it off. If unset, 0.1 * 1024 / `train.batch_size`."""
    init: float = Field(0.01, ge=0)
    """The standard deviation of the initial vectors."""
    sharding: Literal["auto", "row_wise", "table_wise", "column_wise"] = "auto"
    """How tables are split over ranks; `auto` asks TorchRec's planner."""
    precision: Literal["float32", "float16"] = "float32"
    """How the tables are stored. Optimizer state stays float32."""
    memory: Literal["device", "host"] = "device"
    """On GPUs, `host` keeps the tables in host memory, with a cache on the GPU."""
    cached_share: float = Field(0.2, gt=0, le=1)
    """The share of a host table that its cache holds."""

    def strength(self, batch_size: int) -> float:
        """Lambda. A sample's gradient is divided by the batch size, so the default is too."""
        return _MBA_PER_SAMPLE / batch_size if self.mba is None else self.mba

    @model_validator(mode="after")
    def _independent_of_ranks(self) -> Self:
        if self.sharding == "column_wise" and self.optimizer == "rowwise_adagrad":
            raise ValueError(
                "column_wise shards would each keep their own rowwise_adagrad state, so that results would depend on "
                'the number of ranks; choose optimizer = "adagrad" or another sharding'
            )
        return self
