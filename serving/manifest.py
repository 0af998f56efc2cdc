"""What an exported model says of itself."""

import json
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from dinrec.inputs.config import Schema
from dinrec.inputs.errors import UserError

FORMAT = 1
NAME = "manifest.json"

Precision = Literal["float32", "float16", "int8"]


class Manifest(BaseModel):
    format: int = FORMAT
    model: str
    step: int
    precision: Precision
    inputs: Schema
    shortest: int
    """Histories are padded to at least this length."""
    refined: str | None
    """The history whose events the refinement network sees, in `refiner_fields`."""
    refiner_fields: list[str]

    @staticmethod
    def of(folder: Path) -> "Manifest":
        try:
            content = json.loads((folder / NAME).read_text("utf-8"))
            if content["format"] > FORMAT:
                raise UserError(f"{folder} has format {content['format']}, which needs a newer dinrec")
            return Manifest.model_validate(content)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{folder} is not an exported model: it has no readable {NAME}") from error


def table_file(folder: Path, schema: Schema, feature: str, *, refiner: bool = False) -> Path:
    """Numbered, since a column's name may not be fit for a file."""
    return folder / "tables" / f"{'refiner-' * refiner}{schema.named('id', 'bag').index(feature)}.safetensors"
