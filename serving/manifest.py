"""What an exported model says of itself."""

import json
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from dinrec.inputs.checksums import read_seal, verify
from dinrec.inputs.config import Schema
from dinrec.inputs.errors import UserError
from dinrec.inputs.mapped import verify_arrays

FORMAT = 2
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
            manifest = Manifest.model_validate(content)
            return manifest.model_copy(update={"inputs": manifest.inputs.as_stored()})
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{folder} is not an exported model: it has no readable {NAME}") from error

    def verify(self, folder: Path) -> None:
        """Refuse files that are not as they were exported. Format 1 has digests only of an event log's."""
        if self.format > 1:
            verify(folder, read_seal(folder))
        elif self.inputs.events:
            for name in ("log", "catalogue"):
                verify_arrays(folder / "encoding" / name)


def table_file(folder: Path, schema: Schema, feature: str, *, refiner: bool = False) -> Path:
    """Numbered, since a column's name may not be fit for a file."""
    return folder / "tables" / f"{'refiner-' * refiner}{schema.named('id', 'bag').index(feature)}.safetensors"
