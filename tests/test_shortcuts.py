"""What happens when a fast way fails: all ranks leave it together, the run says so, and a strict job ends."""

import logging

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from dinrec.inputs.errors import UserError
from dinrec.models import Dice, share_statistics
from dinrec.models.heads.mlp import MLPHead
from dinrec.models.ops.dispatch import KernelChoice
from dinrec.models.ops.trials import random_leaves
from dinrec.trainer import load_job, train
from dinrec.trainer.training import speed
from jobs import last_checkpoint
from ranks import GPU, on_nodes, on_ranks

SHORT = {"train.max_steps": 2, "train.batch_size": 8, "data.valid": None, "data.test": None}
CLOSE = {"atol": 2e-4, "rtol": 1e-3}


def plan_on_a_cpu(**changes):
    """In a rank's own process: try these shortcuts, as a GPU would."""
    plan_step = speed.plan_step
    speed.plan_step = lambda *given: plan_step(*given)._replace(**changes)


def break_a_kernel():
    def fails(*arguments):
        raise OSError("stale file handle")

    if dist.get_rank() == 1:
        pytest.MonkeyPatch().setattr("dinrec.models.ops.gpu.add_affine", fails)
    plan_on_a_cpu(kernels="checked", why_not_kernels=None)


def break_the_compiler():
    def backend(graph, inputs):
        if dist.get_rank() == 1:
            raise OSError("stale file handle")
        return graph.forward

    plan_on_a_cpu(why_not_compiled=None, buffered=True, backend=backend)


def wait_for_the_host():
    """A part may be right and still be impossible to trace whole or to capture."""
    forward = MLPHead.forward
    MLPHead.forward = lambda self, x, real: forward(self, x, real) * (1 if real.any() else 0)


def break_tracing():
    wait_for_the_host()
    plan_on_a_cpu(why_not_compiled=None, buffered=True)


def train_broken(breaking, job_file, folder):
    """The strict job's error, and the other's path."""
    breaking()
    with pytest.raises(UserError, match=r"train\.strict") as refusal:
        train(load_job(job_file, SHORT), folder / "strict")
    path = train(load_job(job_file, SHORT | {"train.strict": False}), folder / "lenient")["path"]
    assert not GPU or torch.cuda.current_stream() == torch.cuda.default_stream()
    return str(refusal.value), path


@pytest.mark.parametrize(
    ("breaking", "ranks", "shortcut", "cause"),
    [
        (break_a_kernel, 2, "kernels", "failed on rank 1 (OSError: stale file handle)"),
        (break_the_compiler, 2, "compiled", "failed on rank 1 (OSError: stale file handle)"),
        (break_tracing, 1, "compiled", "Compiling the tower failed"),
        pytest.param(wait_for_the_host, 1, "captured", "Capturing", marks=pytest.mark.skipif(not GPU, reason="no GPU")),
    ],
)
def test_a_failed_shortcut_is_named_and_changes_no_result(job_file, tmp_path, breaking, ranks, shortcut, cause):
    for refusal, path in on_nodes(ranks, train_broken, breaking, job_file, tmp_path):
        assert cause in refusal
        assert cause in path[shortcut]["why_not"]
        assert path[shortcut]["used"] == (shortcut == "kernels"), "the other kernels still run"
    train(load_job(job_file, SHORT), tmp_path / "sound")
    assert_close(last_checkpoint(tmp_path / "lenient"), last_checkpoint(tmp_path / "sound"), **CLOSE)


def test_the_log_and_the_metrics_say_which_path_ran(job_file, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("dinrec"), "propagate", True)
    with caplog.at_level(logging.INFO, "dinrec"):
        path = train(load_job(job_file, SHORT | {"model.head_layers": [200, 6]}), tmp_path)["path"]
    assert {name: part["used"] for name, part in path.items()} == {
        "kernels": GPU,
        "compiled": False,
        "captured": GPU,
    }
    reason = "dice 6x200 is too wide for its kernel" if GPU else "the job is too short to repay compiling"
    assert path["kernels"]["why_not"] == reason
    (line,) = [message for message in caplog.messages if message.startswith("train path: ")]
    assert reason in line


def dice_gradients(kinds):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    dice, layer = Dice(6), torch.nn.Linear(6, 3)
    share_statistics(dice, dist.group.WORLD)
    (s,) = random_leaves(torch.device("cpu"), (20, 6))
    dice.kernels = KernelChoice(kinds[rank])
    dice.then(layer, s[rank::ranks], torch.ones(20 // ranks, dtype=torch.bool)).square().sum().backward()
    return s.grad


def test_dices_reference_and_its_kernel_send_the_same_messages():
    """In a model of the user's own, nothing makes the ranks agree on a kernel."""
    (expected,) = on_ranks(1, dice_gradients, ["reference"])
    assert_close(sum(on_ranks(2, dice_gradients, ["reference", "cpu"])), expected)
