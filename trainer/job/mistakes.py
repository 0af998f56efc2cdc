"""A mistake in a job, in words that say what to change."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from difflib import get_close_matches
from typing import Any, TypeGuard, get_args

from pydantic import BaseModel

from dinrec.models.config import ModelConfig
from dinrec.models.registry import REGISTRIES


def describe_mistake(problem: Mapping[str, Any], root: type[BaseModel]) -> str:
    """One of pydantic's errors about `root`. For an unknown key it names the nearest known one."""
    place = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        *parents, key = problem["loc"]
        known = list(_keys(_section_at(root, parents)))
        elsewhere = [dotted for dotted in _dotted_keys(root) if dotted.endswith(f".{key}")]
        nearest = get_close_matches(key, known, 1, 0.7) or elsewhere or get_close_matches(key, known, 1, 0)
        return f"{place}: unknown key" + (f"; did you mean {' or '.join(nearest)}?" if nearest else "")
    if problem["type"] == "missing":
        return f"{place}: this is required"
    if problem["type"] == "value_error":
        return f"{place}: {problem['ctx']['error']}".removeprefix(": ")
    return f"{place}: {problem['msg'][0].lower()}{problem['msg'][1:]}, found {problem['input']!r}"


def _keys(section: type[BaseModel]) -> dict[str, Any]:
    """Each key's type."""
    keys: dict[str, Any] = {name: field.annotation for name, field in section.model_fields.items()}
    for registry in REGISTRIES if section is ModelConfig else []:
        for name in registry.names():
            with suppress(ModuleNotFoundError):  # an install without torch
                keys[name] = registry[name]
    return keys


def _section_at(section: type[BaseModel], keys: Iterable[str]) -> type[BaseModel]:
    for key in (remaining := iter(keys)):
        annotation = _keys(section)[key]
        if str in get_args(annotation):
            next(remaining)  # a name that the user chose
        section = next(kind for kind in (annotation, *get_args(annotation)) if _is_section(kind))
    return section


def _dotted_keys(section: type[BaseModel]) -> Iterator[str]:
    for name, annotation in _keys(section).items():
        yield name
        if _is_section(annotation):
            yield from (f"{name}.{key}" for key in _dotted_keys(annotation))


def _is_section(kind: object) -> TypeGuard[type[BaseModel]]:
    return isinstance(kind, type) and issubclass(kind, BaseModel)
