"""Exports of formats 1 and 2, whose manifests have no statement of the inputs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dinrec.inputs.config import Schema
from dinrec.inputs.storage.checksums import Damaged
from dinrec.models.spec import InputSpec, TableSet
from dinrec.serving.table import MappedTable


def spec_before_format_3(folder: Path, schema: Schema, manifest: Mapping[str, Any]) -> InputSpec:
    """Only DPN had tables of its own, and the manifest said for which history. The widths are in the files."""
    spec = InputSpec.of(schema, _width(folder, "0.safetensors"))
    if not manifest["refined"]:
        return spec
    features = manifest["refiner_fields"]
    dim = _width(folder, f"refiner-{spec.tables.features.index(features[0])}.safetensors")
    refiner = TableSet(name="refiner", features=features, dim=dim)
    return spec.with_own_tables(lambda history: refiner if history.name == manifest["refined"] else None)


def _width(folder: Path, name: str) -> int:
    try:
        return MappedTable(folder / "tables" / name).dim
    except (OSError, ValueError, KeyError) as error:
        raise Damaged.at(folder / "tables" / name) from error
