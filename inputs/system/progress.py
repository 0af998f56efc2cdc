"""A line in the log now and then, with the rate and the time left."""

import logging
import time
from datetime import timedelta

log = logging.getLogger("dinrec")

_SECONDS_BEFORE_FIRST_LINE, _SECONDS_BETWEEN_LINES = 2, 5


class ProgressLog:
    """Workers have equal shares, so one of them speaks for all from how its own goes."""

    def __init__(self, activity: str, workers: int = 1, *, shown: bool = True) -> None:
        self._activity, self._workers, self._shown = activity, workers, shown
        self._began, self._rows = time.monotonic(), 0
        self._next_line = self._began + _SECONDS_BEFORE_FIRST_LINE

    def advance(self, rows: int, share_done: float) -> None:
        """After so many more rows."""
        self._rows += rows
        now = time.monotonic()
        if not self._shown or now < self._next_line:
            return
        self._next_line, seconds = now + _SECONDS_BETWEEN_LINES, now - self._began
        line = f"{self._activity}: {self._rows * self._workers / seconds:,.0f} rows/s"
        if 0 < share_done <= 1:
            line += f", {share_done:.0%} done, {timedelta(seconds=round(seconds / share_done - seconds))} left"
        log.info("%s", line)
