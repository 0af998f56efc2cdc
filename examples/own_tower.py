"""A new tower in one file, which is also a `dinrec` command that knows it.

python examples/own_tower.py train job.toml --out run --set model.name=dot --nproc 2
"""

import torch
from torch import Tensor, nn

from dinrec.launch.cli import main
from dinrec.models import MLP, Inputs, ModelConfig, Tower, Widths, pool, register_tower


@register_tower("dot")
class DotAttention(Tower):
    """Softmax attention by dot products, with a query made from the candidate."""

    def __init__(self, config: ModelConfig, widths: Widths) -> None:
        super().__init__(config, widths)
        self.queries = nn.ModuleList(nn.Linear(width, width) for width in widths.histories.values())
        self.head = MLP(widths.features + 2 * sum(widths.histories.values()), config.head_layers, config.activation)

    def forward(self, inputs: Inputs) -> Tensor:
        parts = [inputs.features]
        for history, query in zip(inputs.histories.values(), self.queries, strict=True):
            layout = history.layout(inputs.real)
            weights = layout.softmax(layout.dot(history.events, query(history.candidate)))
            interest, _ = pool(history.events, weights, layout)
            parts += [interest, interest * history.candidate]
        return self.head(torch.cat(parts, 1), inputs.real)


if __name__ == "__main__":
    main()
