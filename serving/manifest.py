"""What an exported model says of itself."""

import json
from pathlib import Path

from pydantic import BaseModel

from dinrec.inputs.config import Schema
from dinrec.inputs.errors import UserError
from dinrec.inputs.storage.arrays import verify_arrays
from dinrec.inputs.storage.checksums import read_seal, verify
from dinrec.models.spec import InputSpec
from dinrec.serving.migration import spec_before_format_3
from dinrec.serving.table import Precision

FORMAT = 3
NAME = "manifest.json"


class Manifest(BaseModel):
    format: int = FORMAT
    model: str
    step: int
    precision: Precision
    inputs: Schema
    """The columns."""
    spec: InputSpec
    """How their vectors reach the tower."""
    shortest: int = 1
    """Histories are padded to at least this length."""

    @staticmethod
    def of(folder: Path) -> "Manifest":
        try:
            content = json.loads((folder / NAME).read_text("utf-8"))
            if content["format"] > FORMAT:
                raise UserError(f"{folder} has format {content['format']}, which needs a newer dinrec")
            inputs = Schema.model_validate(content["inputs"]).as_stored()
            spec = content["spec"] if content["format"] >= 3 else spec_before_format_3(folder, inputs, content)
            return Manifest.model_validate(content | {"inputs": inputs, "spec": spec})
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{folder} is not an exported model: it has no readable {NAME}") from error

    def verify(self, folder: Path) -> None:
        """Refuse files that are not as they were exported. Format 1 has digests only of an event log's."""
        if self.format > 1:
            verify(folder, read_seal(folder))
            return
        for name in ("log", "catalogue"):
            if (folder / "encoding" / name).exists():
                verify_arrays(folder / "encoding" / name)
