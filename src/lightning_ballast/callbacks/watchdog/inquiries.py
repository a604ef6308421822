"""How the ranks ask one another whether they are stuck.

Each rank reads one key at each tick. A rank that is overdue opens an inquiry by replacing that key. Every rank then
posts one report, and only the opener reads them. So the traffic grows with the ranks, and not with their square.
"""

import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from lightning_ballast.callbacks.watchdog.diagnosis import Note, Report
from lightning_ballast.strategy.noticeboard import Noticeboard

_ENDED = "ended"


class Inquiries:
    def __init__(self, board: Noticeboard, rank: int, size: int, make_report: Callable[[], Report]) -> None:
        self._board, self._rank, self._size, self._make_report = board, rank, size, make_report
        self._latest: Any = None
        self.answered_at = -float("inf")

    @property
    def has_ended(self) -> bool:
        """Whether some rank has reported a hang."""
        return self._latest == _ENDED

    def answer(self) -> None:
        """Posts this rank's report, if there is a new inquiry."""
        earlier, self._latest = self._latest, self._board.read("inquiry")
        if self._latest not in (earlier, _ENDED):
            self._board.post(f"report/{self._rank}", [self._latest, asdict(self._make_report())])
            self._board.count(f"answers/{self._latest}", 1)
            self.answered_at = time.monotonic()

    def open(self) -> bool:
        """Tells whether this rank was the first to open the next inquiry, and so is to collect the answers."""
        number = 0 if self._latest is None else self._latest[0] + 1
        is_first = self._board.replace("inquiry", self._latest, [number, self._rank])
        self.answer()
        return is_first

    def collect(self, seconds: float) -> tuple[dict[int, Report], dict[int, Note]]:
        """Returns the reports, and the last note of each rank that has not answered in that time."""
        deadline = time.monotonic() + seconds
        while self._board.count(f"answers/{self._latest}") < self._size and time.monotonic() < deadline:
            time.sleep(0.1)
        reports, silent = {}, {}
        for rank in range(self._size):
            inquiry, report = self._board.read(f"report/{rank}") or (None, {})
            if inquiry == self._latest:
                reports[rank] = Report(**report)
            else:
                silent[rank] = self._board.read(f"note/{rank}")
        return reports, silent

    def leave_note(self, note: Note) -> None:
        """It speaks for this rank when the rank cannot answer."""
        self._board.post(f"note/{self._rank}", note)

    def end(self) -> None:
        self._board.post("inquiry", _ENDED)
        self._latest = _ENDED
