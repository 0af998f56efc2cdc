"""A mistake in a job, in words that say what to change."""

from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from typing import Any, TypeGuard, get_args

from pydantic import BaseModel


def describe_mistake(problem: Mapping[str, Any], root: type[BaseModel]) -> str:
    """One of pydantic's errors about `root`. For an unknown key it names the nearest known one."""
    place = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        *parents, key = problem["loc"]
        known = list(_section_at(root, parents).model_fields)
        elsewhere = [dotted for dotted in _dotted_keys(root) if dotted.endswith(f".{key}")]
        nearest = get_close_matches(key, known, 1, 0.7) or elsewhere or get_close_matches(key, known, 1, 0)
        return f"{place}: unknown key; did you mean {' or '.join(nearest)}?"
    if problem["type"] == "missing":
        return f"{place}: this is required"
    if problem["type"] == "value_error":
        return f"{place}: {problem['ctx']['error']}".removeprefix(": ")
    return f"{place}: {problem['msg'][0].lower()}{problem['msg'][1:]}, found {problem['input']!r}"


def _section_at(section: type[BaseModel], keys: Iterable[str]) -> type[BaseModel]:
    for key in (remaining := iter(keys)):
        annotation = section.model_fields[key].annotation
        if str in get_args(annotation):
            next(remaining)  # a name that the user chose
        section = next(kind for kind in (annotation, *get_args(annotation)) if _is_section(kind))
    return section


def _dotted_keys(section: type[BaseModel]) -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield name
        if _is_section(field.annotation):
            yield from (f"{name}.{key}" for key in _dotted_keys(field.annotation))


def _is_section(kind: object) -> TypeGuard[type[BaseModel]]:
    return isinstance(kind, type) and issubclass(kind, BaseModel)
