"""Hand-written kernels against their PyTorch bodies. Without a GPU, Triton's run under its interpreter."""

import os
import sys
from pathlib import Path
from random import Random

import pytest
import torch
from torch.testing import assert_close

from dinrec.models import ActivationUnit, Segments
from dinrec.models.ops import attention, dice, dispatch
from dinrec.models.ops.dispatch import using
from jobs import command

GPU = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DEVICES = {"cpu": torch.device("cpu"), "gpu": GPU}
HALF = torch.bfloat16 if GPU.type == "cuda" else torch.float16  # the interpreter has no bfloat16
TRIALS = [
    (attention.concat_trial, 64, 80),
    (attention.concat_trial, 12, 5),
    (attention.outer_trial, 20, 33),
    (attention.scale_trial, 64, 12),
    (attention.pool_trial, 24),
    (attention.top_trial, 5),
    (dice.dice_trial, 40, 80),
    (dice.dice_trial, 1, 7),
]
every_trial = pytest.mark.parametrize("case", TRIALS, ids=lambda case: f"{case[0].__name__}{case[1:]}")


@pytest.fixture(autouse=True)
def _no_verdicts(monkeypatch):
    monkeypatch.setattr(dispatch, "_trials", [dispatch.Trials()])


@every_trial
@pytest.mark.parametrize("kind", DEVICES)
def test_kernels_match_their_bodies(kind, case):
    trial, *widths = case
    with using("body"):
        expected = trial(DEVICES[kind], *widths)
    with using(kind):
        assert_close(trial(DEVICES[kind], *widths), expected, atol=5e-4, rtol=1e-4)


@every_trial
@pytest.mark.parametrize("dtype", [torch.float32, HALF])
def test_triton_kernels_pass_their_first_use(case, dtype, caplog):
    assert dispatch.trusted(case[0], GPU, dtype, *case[1:]), caplog.text


def test_a_wrong_kernel_and_a_wide_layer_go_to_the_body(monkeypatch):
    assert not dispatch.trusted(dice.dice_trial, GPU, torch.float32, 80, 200)
    monkeypatch.setattr("dinrec.models.ops.gpu.add_affine", lambda direct, *rest: direct)
    assert not dispatch.trusted(dice.dice_trial, GPU, torch.float32, 4, 8)


def attend(unit, lengths, filler, device):
    events, candidate = dispatch.random_leaves(device, (sum(lengths) + filler, 8), (len(lengths), 8))
    segments = Segments.of(torch.tensor([0, *lengths], device=device).cumsum(0), len(events))
    weights = unit(events, candidate, segments)
    pooled = torch.cat(attention.pool(events, weights, segments), 1)
    return dispatch.with_gradients(pooled, [events, candidate, *unit.parameters()])


def new_unit(kind, device):
    torch.manual_seed(0)
    return ActivationUnit(8, (6, 5), kind).to(device)


@pytest.mark.parametrize("kind", DEVICES)
@pytest.mark.parametrize("unit", ["concat", "outer"])
@pytest.mark.parametrize("seed", range(8))
def test_attention_matches_its_body_on_any_lengths(kind, unit, seed):
    """Seed 0 has no events and no filler."""
    random = Random(seed)
    lengths, filler = random.choices([0, 0, 5, 9, 70] if seed else [0], k=random.randint(1, 5)), seed % 4
    results = []
    for body in ("body", kind):
        with using(body):
            module = new_unit(unit, DEVICES[kind])
            results.append([*attend(module, lengths, filler, DEVICES[kind]), *module.buffers()])
    assert_close(*results, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("unit", ["concat", "outer"])
def test_triton_kernels_trace_into_one_graph(unit):
    with using("checked"):
        expected, module = attend(new_unit(unit, GPU), [3, 0, 40], 2, GPU), new_unit(unit, GPU)
        module.compile(backend="inductor" if GPU.type == "cuda" else "aot_eager", fullgraph=True)
        assert_close(attend(module, [3, 0, 40], 2, GPU), expected, atol=1e-4, rtol=1e-4)


def test_triton_kernels_compile_for_hopper():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = command(sys.executable, Path(__file__).with_name("compile_kernels.py"), env=environment)
    assert done.returncode == 0, done.stderr
    assert len(done.stdout.splitlines()) >= 11
