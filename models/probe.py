"""Trying a tower on a few made-up requests, so that one which can't be exported is refused before it trains."""

import torch
from torch import Tensor

from dinrec.models.inputs import HistoryInputs, Inputs
from dinrec.models.ops.dispatch import REFERENCE
from dinrec.models.ops.grid import Padded
from dinrec.models.ops.segments import Packed
from dinrec.models.spec import InputSpec
from dinrec.models.tower import Tower

_LENGTHS = (11, 4, 0, 7, 1)
_CANDIDATES = 3
_RULE = "An encoder must reach from events to candidates through `history.pairs` alone."


def padded_inputs(spec: InputSpec) -> Inputs:
    """As an export takes them. No two sizes are equal, so that tracing takes none for another."""
    random = torch.Generator().manual_seed(0)
    count = len(_LENGTHS) * _CANDIDATES
    histories = []
    for history in spec.histories:
        slots = count + 1 + history.index
        present = torch.arange(slots, 0, -1) <= torch.tensor(_LENGTHS).unsqueeze(1)
        events = torch.randn(present.numel(), history.width, generator=random)
        candidate = torch.randn(count, history.width, generator=random)
        own = history.own_tables
        own_events = torch.randn(present.numel(), own.width, generator=random) if own else None
        histories.append(HistoryInputs(events, candidate, Padded(present), own_events))
    features = torch.randn(count, spec.features_width, generator=random)
    return Inputs(features, histories, torch.ones(count, dtype=torch.bool))


@torch.no_grad()
def check_layouts(tower: Tower) -> None:
    """Raise a ValueError unless the tower scores the same in the layouts of training and of an export."""
    padded = padded_inputs(tower.spec)
    packed = padded._replace(histories=[_packed(history) for history in padded.histories])
    kernels, training = tower.kernels, tower.training
    tower.use_kernels(REFERENCE)
    tower.eval()
    try:
        as_trained, as_exported = (tower(inputs).logits for inputs in (packed, padded))
    except (RuntimeError, IndexError) as error:
        raise ValueError(f"it fails where candidates share a history: {error}. {_RULE}") from error
    finally:
        tower.use_kernels(kernels)
        tower.train(training)
    # Rounding may flip a choice between two events, so a single candidate proves nothing.
    if as_trained.shape != padded.real.shape or (~torch.isclose(as_trained, as_exported, 1e-3, 1e-4)).sum() > 2:
        raise ValueError(f"its export would score otherwise than its training. {_RULE}")


def _packed(history: HistoryInputs) -> HistoryInputs:
    assert isinstance(history.layout, Padded)
    present = history.layout.present.flatten()
    offsets = torch.tensor([0, *_LENGTHS]).cumsum(0)
    owner = torch.arange(len(_LENGTHS)).repeat_interleave(_CANDIDATES)
    is_pair = torch.ones(sum(_LENGTHS) * _CANDIDATES, dtype=torch.bool)
    own_events: Tensor | None = None if history.own_events is None else history.own_events[present]
    return HistoryInputs(history.events[present], history.candidate, Packed(offsets, owner, is_pair), own_events)
