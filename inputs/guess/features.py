"""The `[features]` of a guessed job."""

from dinrec.inputs.guess.draft import Draft
from dinrec.inputs.guess.profile import Column

_ENOUGH_ROWS = 1000
_OUTCOMES = "dwell|watch|watched|rating|revenue|converted|conversion|clicked|click|clk|label|purchased|liked|buy"


def write_features(draft: Draft, columns: list[Column], needed: list[Column]) -> None:
    """`needed` ones stay whatever they look like."""
    draft.section("features")
    for column in columns:
        if column not in needed and (reason := _unfit(column)):
            draft.note(f"{column.name} is left out: {reason}.")
        elif column.lists is not None:
            draft.set(column.name, {"kind": "bag"})
        else:
            draft.set(column.name, {"kind": "number" if column.amount and column not in needed else "id"})


def _unfit(column: Column) -> str | None:
    rows = len(column.missing)
    if column.dated:
        return "a point in time tells nothing about later ones"
    if column.called(_OUTCOMES) and column.lists is None and not column.called("count|cnt|num|past|hist|avg|id"):
        return "it may be known only after the click"
    if column.lists is None and column.keys is None and column.numbers is None:
        return "it holds neither ids nor numbers"
    if (
        column.single
        and column.distinct == rows
        and (rows >= _ENOUGH_ROWS or column.called("row|index|request|impression"))
    ):
        return "it differs in every row"
    return None
