"""Towers and their inputs in float64, with no tables behind them."""

import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

from dinrec.models import HistorySpec, ModelConfig, TableSet
from dinrec.models.inputs import HistoryInputs, Inputs
from dinrec.models.ops.segments import Packed
from dinrec.models.spec import InputSpec
from dinrec.models.tower import Tower

FIELDS = {"clicks": ["item", "category"], "purchases": ["item"]}
SPEC = InputSpec(
    tables=TableSet(name="", features=["item", "category"], dim=4),
    ids=["item", "category"],
    bags=[],
    numbers=["price"],
    histories=[
        HistorySpec(name=name, index=index, fields=fields, stored_fields=fields, width=4 * len(fields))
        for index, (name, fields) in enumerate(FIELDS.items())
    ],
)
OWNER = [0, 0, 1, 2, 2, 2, 3, 4, 4, 5, 5, 5, 6, 6]
LENGTHS = [[0, 1, 2, 4, 7, 40, 5], [2, 0, 0, 3, 1, 9, 0]]


def build(settings):
    torch.manual_seed(0)
    config = ModelConfig(**{"dim": 4, "attention_layers": [6, 5], "head_layers": [9, 4]} | settings)
    tower = Tower(config, SPEC.with_own_tables(config.encoder_config.own_tables)).double()
    for parameter in tower.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return config, tower


def random_inputs(tower, lengths=LENGTHS, owner=None):
    """`lengths` has each request's events in each history. Without `owner`, each candidate has its own request."""

    def vectors(rows, width):
        return torch.randn(rows, width, dtype=torch.float64, requires_grad=True)

    count, histories = len(lengths[0] if owner is None else owner), []
    for history, own_lengths in zip(tower.spec.histories, lengths, strict=True):
        layout = Packed(torch.tensor([0, *own_lengths]).cumsum(0))
        if owner is not None:
            is_pair = torch.ones(sum(own_lengths[request] for request in owner), dtype=torch.bool)
            layout = Packed(layout.offsets, torch.tensor(owner), is_pair)
        events, own = sum(own_lengths), history.own_tables
        own_events = vectors(events, own.width) if own else None
        histories.append(
            HistoryInputs(vectors(events, history.width), vectors(count, history.width), layout, own_events)
        )
    return Inputs(vectors(count, tower.spec.features_width), histories, torch.ones(count, dtype=torch.bool))


def gradients(logits, tower, inputs):
    leaves = [inputs.features, *(t for history in inputs.histories for t in (history.events, history.candidate))]
    loss = F.binary_cross_entropy_with_logits(logits, (torch.arange(len(logits)) % 2).double())
    return torch.autograd.grad(loss, [*leaves, *tower.parameters()], materialize_grads=True, retain_graph=True)


def unshared(inputs):
    """With a copy of its events for each candidate, made by plain indexing."""
    histories = []
    for events, candidate, (offsets, owner, _), own_events in inputs.histories:
        copied = [row for request in owner for row in range(offsets[request], offsets[request + 1])]
        layout = Packed(F.pad(offsets.diff()[owner].cumsum(0), (1, 0)))
        own = None if own_events is None else own_events[copied]
        histories.append(HistoryInputs(events[copied], candidate, layout, own))
    return inputs._replace(histories=histories)


def with_filler(inputs):
    """Two filler candidates, of which one has events, and then events and pairs that belong to none."""

    def junk(tensor, count):
        return None if tensor is None else torch.cat([tensor, 50 * torch.randn(count, tensor.shape[1])])

    histories = []
    for events, candidate, (offsets, owner, is_pair), own_events in inputs.histories:
        layout = Packed(torch.cat([offsets, offsets[-1:] + torch.tensor([3, 3])]))
        if owner is not None:
            more = owner[-1] + torch.tensor([1, 2])
            is_pair = F.pad(F.pad(is_pair, (0, 3), value=True), (0, 11))
            layout = Packed(layout.offsets, torch.cat([owner, more]), is_pair)
        histories.append(HistoryInputs(junk(events, 9), junk(candidate, 2), layout, junk(own_events, 9)))
    return Inputs(junk(inputs.features, 2), histories, F.pad(inputs.real, (0, 2)))


def assert_same_step(settings, owner, change):
    """Scores, auxiliary losses, gradients and Dice's statistics."""
    (_, plain), (_, other) = build(settings), build(settings)
    inputs = random_inputs(plain, owner=owner)
    expected = plain(inputs)
    actual = tree_map_only(torch.Tensor, lambda tensor: tensor[: len(inputs.real)], other(change(inputs)))
    assert_close(actual, expected)
    assert_close(gradients(actual.logits, other, inputs), gradients(expected.logits, plain, inputs))
    assert_close(other.state_dict(), plain.state_dict())
