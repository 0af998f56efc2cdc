"""`dinrec explain`, for a terminal."""

from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from dinrec.inputs.system.terminal import plain

_BAR = 12


def show_explanation(explanation: dict[str, Any]) -> None:
    console = Console()
    candidate = ", ".join(f"{name} {value}" for name, value in explanation["candidate"].items())
    console.print(plain(f"Row {explanation['row']}, with {candidate}, scores {explanation['score']:.4f}."))
    for name, events in explanation["histories"].items():
        if not events:
            console.print(plain(f"Its history {name} is empty."))
            continue
        table = Table(
            "position",
            *(Column(plain(field), overflow="fold") for field in events[0]["ids"]),
            Column("weight", no_wrap=True),
            Column(width=_BAR, no_wrap=True),
            title=plain(f"{name}, oldest first"),
        )
        largest = max(abs(event["weight"]) for event in events) or 1
        for event in events:
            bar = Text("█" * round(_BAR * abs(event["weight"]) / largest), "blue" if event["weight"] > 0 else "red")
            table.add_row(str(event["position"]), *map(plain, event["ids"].values()), f"{event['weight']:+.4f}", bar)
        console.print(table)
    if patterns := explanation.get("patterns"):
        table = Table("retrieved positions", "kept positions", "kept ids", "weight", title="patterns")
        for pattern in patterns:
            events = explanation["histories"][pattern["history"]]
            ids = [next(iter(events[position]["ids"].values())) for position in pattern["kept"]]
            cells = (" ".join(map(str, values)) for values in (pattern["retrieved"], pattern["kept"], ids))
            table.add_row(*map(plain, cells), f"{pattern['weight']:+.4f}")
        console.print(table)
