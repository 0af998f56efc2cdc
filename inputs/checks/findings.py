"""What a check finds, and the refusal that follows unless the job accepts it."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from dinrec.inputs.config import ACCEPT_ALL, Check, Schema
from dinrec.inputs.errors import UserError

_FILE = "findings.json"


class Finding(NamedTuple):
    check: Check
    subject: str
    """A column or a split."""
    message: str
    """The evidence, and what to do about it."""

    @property
    def name(self) -> str:
        """As it stands in `accept`."""
        return f"{self.check}:{self.subject}"


def refuse(findings: Iterable[Finding], schema: Schema, where: str = "in the job") -> None:
    """Name every finding that the job doesn't accept, each once."""
    accepted = schema.source.accept
    messages: dict[str, str] = {}
    for finding in findings:
        if finding.name not in accepted:
            messages.setdefault(finding.name, finding.message)
    if not messages or ACCEPT_ALL in accepted:
        return
    key = f"{schema.source.SECTION}.accept"
    value = json.dumps([*accepted, *messages], ensure_ascii=False)
    raise UserError("\n".join([*messages.values(), f"If the data is right as it is, set {key} = {value} {where}."]))


def save_findings(findings: Iterable[Finding], folder: Path) -> None:
    (folder / _FILE).write_text(json.dumps(list(findings)))


def load_findings(folder: Path) -> list[Finding]:
    return [Finding(*fields) for fields in json.loads((folder / _FILE).read_text())]
