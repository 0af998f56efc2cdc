"""Hand-written kernels against their PyTorch references. Without a GPU, Triton's run under its interpreter."""

import os
import sys
from pathlib import Path
from random import Random

import pytest
import torch
from torch.testing import assert_close

from dinrec.models import ActivationUnit
from dinrec.models.ops.dispatch import KernelChoice
from dinrec.models.ops.jagged import whole_requests
from dinrec.models.ops.segments import Packed
from dinrec.models.ops.trials import TRIALS, random_leaves, with_gradients
from jobs import command

GPU = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DEVICES = {"cpu": torch.device("cpu"), "gpu": GPU}
HALF = torch.bfloat16 if GPU.type == "cuda" else torch.float16  # the interpreter has no bfloat16
CASES = [
    ("concat", 64, 80),
    ("concat", 12, 5),
    ("outer", 20, 33),
    ("scale", 64, 12),
    ("pool", 24),
    ("top", 5),
    ("dice", 40, 80),
    ("dice", 1, 7),
]
every_trial = pytest.mark.parametrize("case", CASES, ids=str)


@every_trial
@pytest.mark.parametrize("kind", DEVICES)
def test_kernels_match_their_references(kind, case):
    operation, *widths = case
    expected, actual = (TRIALS[operation](KernelChoice(mode), DEVICES[kind], *widths) for mode in ("reference", kind))
    assert_close(actual, expected, atol=5e-4, rtol=1e-4)


@every_trial
@pytest.mark.parametrize("dtype", [torch.float32, HALF])
def test_triton_kernels_pass_their_first_use(case, dtype, caplog):
    assert KernelChoice("checked").trusts(case[0], GPU, dtype, *case[1:]), caplog.text


def test_a_wrong_kernel_and_a_wide_layer_go_to_the_reference(monkeypatch):
    assert not KernelChoice("checked").trusts("dice", GPU, torch.float32, 80, 200)
    monkeypatch.setattr("dinrec.models.ops.gpu.add_affine", lambda direct, *rest: direct)
    assert not KernelChoice("checked").trusts("dice", GPU, torch.float32, 4, 8)


def attend(unit, lengths, candidates, filler, device):
    """Request i has `lengths[i]` events and `candidates[i]` candidates."""
    owner = torch.repeat_interleave(torch.tensor(candidates)).to(device)
    count = sum(length * each for length, each in zip(lengths, candidates, strict=True))
    offsets = torch.tensor([0, *lengths], device=device).cumsum(0)
    layout = Packed(offsets, owner, torch.arange(count + filler, device=device) < count)
    events, candidate = random_leaves(device, (sum(lengths) + filler, 8), (len(owner), 8))
    pairs = layout.pairs(events, torch.ones_like(owner, dtype=torch.bool), unit.mlp.activations[0].kernels)
    pooled = torch.cat(pairs.pool_and_sum(events, unit(events, candidate, pairs)), 1)
    return with_gradients(pooled, [events, candidate, *unit.parameters()])


def new_unit(kind, mode, device):
    torch.manual_seed(0)
    unit, kernels = ActivationUnit(8, (6, 5), kind).to(device), KernelChoice(mode)
    for dice in unit.mlp.activations:
        dice.kernels = kernels
    return unit


@pytest.mark.parametrize("kind", DEVICES)
@pytest.mark.parametrize("unit", ["concat", "outer"])
@pytest.mark.parametrize("seed", range(8))
def test_attention_matches_its_reference_on_any_lengths(kind, unit, seed):
    """Seed 0 has no events and no filler."""
    random = Random(seed)
    lengths, filler = random.choices([0, 0, 5, 9, 70] if seed else [0], k=random.randint(1, 5)), seed % 4
    candidates, results = random.choices([1, 1, 2, 4], k=len(lengths)), []
    for mode in ("reference", kind):
        module = new_unit(unit, mode, DEVICES[kind])
        results.append([*attend(module, lengths, candidates, filler, DEVICES[kind]), *module.buffers()])
    assert_close(*results, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("unit", ["concat", "outer"])
def test_triton_kernels_trace_into_one_graph(unit):
    shape = [3, 0, 40], [2, 1, 3], 2, GPU
    expected, module = attend(new_unit(unit, "checked", GPU), *shape), new_unit(unit, "checked", GPU)
    module.compile(backend="inductor" if GPU.type == "cuda" else "aot_eager", fullgraph=True)
    assert_close(attend(module, *shape), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_no_two_workers_share_a_requests_events(seed):
    random = Random(seed)
    starts = torch.tensor(sorted(random.choices(range(0, 50, 5), k=40)))
    edges = whole_requests(starts, random.randint(1, 50)).tolist()
    assert (edges[0], edges[-1], edges) == (0, 40, sorted(edges))
    assert all(starts[edge - 1] != starts[edge] for edge in edges if 0 < edge < 40)


def test_triton_kernels_compile_for_hopper():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = command(sys.executable, Path(__file__).with_name("compile_kernels.py"), env=environment)
    assert done.returncode == 0, done.stderr
    assert len(done.stdout.splitlines()) >= 11
