"""A tower as an ONNX graph, which takes any number of requests, candidates and events."""

import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from dinrec.models.inputs import HistoryInputs, Inputs
from dinrec.models.ops.dispatch import REFERENCE
from dinrec.models.ops.grid import Padded
from dinrec.models.probe import padded_inputs
from dinrec.models.spec import FEATURES, InputSpec
from dinrec.models.tower import Tower


class _WithNamedInputs(nn.Module):
    def __init__(self, tower: Tower) -> None:
        super().__init__()
        self.tower = tower

    def forward(self, given: dict[str, Tensor]) -> Tensor:
        histories = []
        for history in self.tower.spec.histories:
            names = history.input_names
            events = given[names.events].flatten(0, 1)
            own_events = given[names.own_events].flatten(0, 1) if names.own_events else None
            histories.append(HistoryInputs(events, given[names.candidate], Padded(given[names.present]), own_events))
        real = torch.ones(given[FEATURES].shape[0], dtype=torch.bool)
        return self.tower(Inputs(given[FEATURES], histories, real)).logits


def write_onnx(tower: Tower, path: Path) -> None:
    example, free_axes = _example(tower.spec)
    tower.use_kernels(REFERENCE)
    for noisy in ("torch.onnx", "onnxscript"):
        logging.getLogger(noisy).setLevel(logging.ERROR)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            _WithNamedInputs(tower).eval(),
            kwargs={"given": example},
            input_names=list(example),
            output_names=["logit"],
            dynamic_shapes={"given": {n: dict.fromkeys(range(free_axes[n]), torch.export.Dim.AUTO) for n in example}},
            dynamo=True,
            verbose=False,
        )
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.save(path, external_data=False)


def _example(spec: InputSpec) -> tuple[dict[str, Tensor], dict[str, int]]:
    """Inputs to trace, and for each how many of its first axes may have any size."""
    inputs = padded_inputs(spec)
    by_candidate, by_slot = {FEATURES: inputs.features}, {}
    for history, (events, candidate, layout, own_events) in zip(spec.histories, inputs.histories, strict=True):
        assert isinstance(layout, Padded)
        names = history.input_names
        by_candidate[names.candidate] = candidate
        by_slot[names.present] = layout.present
        by_slot[names.events] = events.unflatten(0, layout.present.shape)
        if names.own_events and own_events is not None:
            by_slot[names.own_events] = own_events.unflatten(0, layout.present.shape)
    return by_candidate | by_slot, dict.fromkeys(by_candidate, 1) | dict.fromkeys(by_slot, 2)
