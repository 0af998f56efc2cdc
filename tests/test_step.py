"""The real step, with sharded tables, fused optimizers and MBA, against a dense float64 one."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing import assert_close

import reference
from dinrec.inputs.loader import Loader, Share
from dinrec.inputs.prepare import prepare
from dinrec.trainer import load_job
from dinrec.trainer.distributed.ranks import joined
from dinrec.trainer.model.sharded import ShardedModel
from dinrec.trainer.training.stages import ClickStage
from dinrec.trainer.training.step import Stepper
from jobs import rows, write_job
from ranks import on_ranks

STEPS = 4
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def whole(state):
    """The sharded tensors of all ranks, put together."""
    mine, parts = (
        {name: torch.zeros(sharded.metadata().size) for name, sharded in state.items()},
        [None] * dist.get_world_size(),
    )
    for name, sharded in state.items():
        for shard in sharded.local_shards():
            corner, size = shard.metadata.shard_offsets, shard.metadata.shard_sizes
            mine[name][tuple(slice(at, at + n) for at, n in zip(corner, size, strict=True))] = shard.tensor
    dist.all_gather_object(parts, mine)
    return {name: sum(other.get(name, 0) for other in parts) for part in parts for name in part}


def take_steps(job):
    def snapshot():
        state = {name: tensor.cpu().clone() for name, tensor in model.tower.state_dict().items()}
        for kind, tables in model.tables.items():
            names = job.named("id", "bag") if kind == "tables" else job.fields("clicks")
            state |= {(kind, name): whole(tables.weights())[f"table{i}"] for i, name in enumerate(names)}
        return state

    with joined() as ranks:
        data = prepare(job)
        model = ShardedModel(job, data.encoding, ranks.device)
        model.initialise_tables()
        model.start_at_odds(data.splits["train"])
        stepper = Stepper(ClickStage(model, Loader(data, job.train.batch_size, 0, ranks.share)))
        before = snapshot()
        losses = [float(loss) for loss in stepper.run(0, STEPS)]
        stepper.close()
        return before, snapshot(), losses, whole(model.main_tables.optimizer_state())


def reference_loss(p, job, samples):
    def lists(kind, jagged):
        vectors = torch.cat([p[kind, name][ids.astype(int)] for name, ids in jagged.values.items()], 1)
        return vectors.split(jagged.lengths.tolist())

    single = {name: p["tables", name][ids.astype(int)] for name, ids in samples.ids.items()}
    bags = [torch.stack([bag.sum(0) for bag in lists("tables", jagged)]) for jagged in samples.bags.values()]
    histories = [
        (
            lists("tables", jagged),
            torch.cat([single[field] for field in job.fields(name)], 1),
            lists("refiner_tables", jagged) if job.model.name == "dpn" and name == "clicks" else None,
        )
        for name, jagged in samples.histories.items()
    ]
    features = torch.cat([*single.values(), *bags, torch.tensor(samples.numbers)], 1)
    logits = reference.tower(p, job.model, features, histories)
    losses = F.binary_cross_entropy_with_logits(logits, torch.tensor(samples.label).double(), reduction="none")
    return losses @ torch.tensor(samples.weight).double() / samples.weight.sum()


def reference_steps(job, start):
    data, config = prepare(job), job.embeddings
    loader = Loader(data, job.train.batch_size, 0, Share())
    p = {name: tensor.double().requires_grad_() for name, tensor in start.items()}
    adam = torch.optim.Adam([tensor for name, tensor in p.items() if isinstance(name, str)])
    moments = {name: torch.zeros(2, *p["tables", name].shape).double() for name in job.named("id", "bag")}
    touched, losses = {name: set() for name in moments}, []
    averaged = {name: tensor.detach().clone() for name, tensor in p.items() if isinstance(name, str)}
    for step in range(STEPS):
        samples = loader.batch(step).samples
        for tensor in p.values():
            tensor.grad = None
        losses.append(reference_loss(p, job, samples))
        losses[-1].backward()
        factor = min(1, (step + 1) / job.train.warmup_steps) * (1 - step / (job.train.epochs * loader.steps_per_epoch))
        adam.param_groups[0]["lr"] = job.train.lr * factor
        adam.step()
        share = max(1 / job.train.averaging, 10 / (step + 10))
        averaged = {name: (1 - share) * mean + share * p[name].detach() for name, mean in averaged.items()}
        for name, (first, second) in moments.items():
            table = p["tables", name]
            j = np.unique(np.concatenate([ids for ids, _ in samples.lookups(name)])).tolist()
            touched[name].update(j)
            n = torch.tensor(data.encoding.vocabularies[name].counts[j]).clamp(min=1).unsqueeze(1)
            g = table.grad[j] + config.mba / n * table.data[j]
            if config.optimizer == "adam":
                first[j], second[j] = 0.9 * first[j] + 0.1 * g, 0.999 * second[j] + 0.001 * g**2
                g = first[j] / (1 - 0.9 ** (step + 1)) / ((second[j] / (1 - 0.999 ** (step + 1))).sqrt() + 1e-8)
            elif config.optimizer != "sgd":
                second[j] += g**2 if config.optimizer == "adagrad" else (g**2).mean(1, keepdim=True)
                g = g / (second[j].sqrt() + 1e-8)
            table.data[j] -= config.lr * factor * g
    return p | averaged, [loss.item() for loss in losses], touched


@pytest.fixture(scope="module")
def sparse_job_file(tmp_path_factory):
    return write_job(tmp_path_factory.mktemp("sparse"), train=rows(400, items=300))


@pytest.mark.parametrize(
    ("name", "optimizer", "sharding", "ranks"),
    [
        ("base", "sgd", "auto", 1),
        ("din", "adagrad", "column_wise", 1),
        ("din", "rowwise_adagrad", "row_wise", 1),
        ("din", "sgd", "row_wise", 2),
        ("din", "adagrad", "table_wise", 2),
        ("din", "rowwise_adagrad", "auto", 2),
        ("din", "adagrad", "column_wise", 3),
        ("dpn", "rowwise_adagrad", "row_wise", 3),
        pytest.param("din", "adam", "auto", 1, marks=needs_gpu),
        pytest.param("din", "adam", "row_wise", 2, marks=needs_gpu),
    ],
)
@pytest.mark.parametrize("compiled", [False, True])
def test_steps_match_the_reference(sparse_job_file, name, optimizer, sharding, ranks, compiled):
    embeddings = {"optimizer": optimizer, "sharding": sharding, "mba": 0.3, "init": 0.3}
    settings = {"model.name": name, "embeddings": embeddings, "train.batch_size": 11, "train.warmup_steps": 3}
    job = load_job(sparse_job_file, settings | {"train.compile": compiled, "train.averaging": 100})
    (before, after, losses, state), *others = on_ranks(ranks, take_steps, job)
    expected, expected_losses, touched = reference_steps(job, before)

    assert losses == pytest.approx(expected_losses, rel=1e-5)
    for key, tensor in after.items():
        if not str(key).endswith(("mean", "variance", "count")):
            assert_close(tensor, expected[key].float(), atol=3e-5, rtol=0, msg=lambda m, key=key: f"{key}: {m}")
    for other in others:
        assert_close(other[:2], (before, after), atol=0, rtol=0)
    for number, feature in enumerate(job.named("id", "bag")):
        untouched = sorted(set(range(len(after["tables", feature]))) - touched[feature])
        assert untouched or feature not in ("item", "tags")
        assert torch.equal(after["tables", feature][untouched], before["tables", feature][untouched])
        slots = [slot for key, slot in state.items() if key.startswith(f"table{number}.")]
        assert bool(slots) == (optimizer != "sgd")
        assert not any(slot[untouched].any() for slot in slots)
    assert len(before["tables", "item"].unique(dim=0)) == len(before["tables", "item"]), "shards start different"


def test_the_default_mba_follows_the_batch_size(sparse_job_file):
    default, explicit = (
        take_steps(load_job(sparse_job_file, {"train.batch_size": 64, "embeddings.mba": mba}))[1]
        for mba in (None, 0.1 * 1024 / 64)
    )
    assert_close(default, explicit)
