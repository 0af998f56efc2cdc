"""Preparing impression rows on any number of workers: read once, learn the vocabularies, encode, shuffle and check."""

from pydantic import BaseModel

from dinrec.inputs.checks.findings import Finding
from dinrec.inputs.checks.suites import check_impressions
from dinrec.inputs.config import Schema
from dinrec.inputs.fields.encoding import Encoding
from dinrec.inputs.fields.fitting import Fitting
from dinrec.inputs.reading.files import File
from dinrec.inputs.sources.rows.encoding import encode_split
from dinrec.inputs.sources.rows.journal import Read
from dinrec.inputs.sources.rows.reading import read_split
from dinrec.inputs.sources.rows.storing import store_split
from dinrec.inputs.storage.drafts import Draft
from dinrec.inputs.storage.store import Store


class _Fitted(BaseModel):
    """That this is on record says that the vocabularies are whole."""


def build_rows(schema: Schema, files: dict[str, list[File]], fitting: Fitting, draft: Draft) -> list[Finding]:
    """Each step goes on from what the draft holds of an earlier start."""
    reads = {"train": read_split(schema, "train", files["train"], draft, None)}
    encoding = _fit(schema, reads["train"], fitting, draft)
    reads |= {name: read_split(schema, name, files[name], draft, encoding) for name in files if name != "train"}
    encoded = {name: encode_split(name, read, encoding, draft) for name, read in reads.items()}
    draft.workers.on_leader(lambda: fitting.record_unseen(encoding, encoded["train"].unseen_holders))
    for name, pieces in encoded.items():
        store_split(name, pieces, draft)
    stores = {name: Store(draft.folder / name) for name in files}
    findings: dict[str, Finding] = {}
    for read in reads.values():
        for _, finding in read.findings:
            findings.setdefault(finding.name, finding)
    return [*check_impressions(stores, schema, encoding, draft.workers), *findings.values()]


def _fit(schema: Schema, train: Read, fitting: Fitting, draft: Draft) -> Encoding:
    record = draft.record("fitted", _Fitted)
    if record.load():
        return Encoding(fitting.folder, schema)
    for saved in train.dictionaries.values():
        for name, tally in saved.tallies.items():
            fitting.tallies[name].append(tally)
        for name, tally in saved.unhashed.items():
            fitting.unhashed[name].append(tally)
    for piece in train.pieces:
        fitting.moments = fitting.moments.plus(piece.moments)
    encoding = fitting.finish(draft.workers)
    record.save(_Fitted())
    return encoding
