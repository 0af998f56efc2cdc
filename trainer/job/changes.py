"""What may differ between a job and the run that it goes on from."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import ValidationError

from dinrec.inputs.config import ACCEPT_ALL
from dinrec.trainer.job.config import Job

log = logging.getLogger("dinrec")

_FILE_KEYS = {"cache", "quoting", "plain_ids", "accept"}
_OF_ONE_START = {
    "data": {"train", "valid", "test", *_FILE_KEYS},
    "events": {"path", "items", *_FILE_KEYS},
    "embeddings": {"sharding", "memory", "cached_share"},
    "train": {"max_steps", "checkpoint_every", "checkpoint_seconds", "compile", "cuda_graph", "strict", "timeout"},
}
"""These say where the data is, and how and how far one start runs. The data's content is compared instead."""
_MAY_CHANGE = _OF_ONE_START | {"train": _OF_ONE_START["train"] | {"epochs", "patience", "warm_start"}}


def with_stored_values(job: Job, stored: Job) -> Job:
    """The job for a later start of a run. The keys that it leaves unset keep the run's values, not today's defaults."""
    kept = stored.model_dump(exclude=_OF_ONE_START, exclude_none=True)
    kept["features"] = {name: keys for name, keys in kept["features"].items() if name in job.features}
    kept["histories"] = {
        name: {key: value for key, value in keys.items() if key != "columns"}
        for name, keys in kept["histories"].items()
        if name in job.histories
    }
    try:
        merged = Job.model_validate(_filled(job.model_dump(exclude_unset=True), kept)).completed()
    except ValidationError:
        return job  # It is another job, and comparing the two will say how.
    before, now = (dict(_dotted(each.model_dump())) for each in (job.completed(), merged))
    if inherited := [f"{key} = {value!r}" for key, value in now.items() if before.get(key, value) != value]:
        log.info("The run keeps these values, which the job leaves unset: %s", ", ".join(inherited))
    return merged.with_source(accept=[ACCEPT_ALL]) if ACCEPT_ALL in stored.source.accept else merged


def changes_for_resume(before: Job, now: Job) -> list[str]:
    """Those that a run can't take."""
    return _differences(*(job.completed().model_dump(exclude=_MAY_CHANGE) for job in (before, now)))


def changes_for_warm_start(before: Job, now: Job) -> list[str]:
    """Those that would give the weights or the optimizer's state another shape or meaning."""

    def shape(job: Job) -> dict[str, Any]:
        model = job.model.completed()
        settings = model.model_dump(exclude=set(model.parts))
        settings |= {name: part.model_dump(exclude=set(part.TRAINING_ONLY)) for name, part in model.parts.items()}
        return {
            "features": {name: keys.model_dump(exclude={"min_count"}) for name, keys in job.all_features.items()},
            "histories": {name: job.fields(name) for name in job.all_histories},
            "model": settings,
            "embeddings": {"optimizer": job.embeddings.optimizer},
        }

    return _differences(shape(before), shape(now))


def _filled(given: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, in its own order, and at every depth the `stored` keys that it lacks."""
    filled = dict(given)
    for key, value in stored.items():
        if key not in given:
            filled[key] = value
        elif isinstance(value, dict) and isinstance(given[key], dict):
            filled[key] = _filled(given[key], value)
    return filled


def _differences(*settings: Mapping[str, Any]) -> list[str]:
    before, now = (dict(_dotted(each)) for each in settings)
    changed = [key for key in before | now if before.get(key) != now.get(key)]
    if not changed and list(before) != list(now):
        return ["the order of its features or histories changed"]
    return [f"{key} was {before.get(key)!r} and is now {now.get(key)!r}" for key in changed]


def _dotted(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
