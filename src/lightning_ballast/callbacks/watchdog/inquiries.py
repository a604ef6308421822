"""How the ranks ask one another whether they are stuck.

Each rank reads one key at each tick. A rank that is overdue opens an inquiry by replacing that key. Every rank then
posts one report, and only the opener reads them. So the traffic grows with the ranks, and not with their square.
"""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from lightning_ballast.callbacks.watchdog.diagnosis import Note, Report
from lightning_ballast.strategy.noticeboard import Noticeboard

_ENDED = "ended"
_MOST_SUSPENSIONS = 1000


class Inquiries:
    def __init__(
        self,
        board: Noticeboard,
        rank: int,
        size: int,
        make_report: Callable[[], Report],
        now: Callable[[], float] = time.monotonic,
    ) -> None:
        self._board, self._rank, self._size, self._make_report = board, rank, size, make_report
        self._now = now
        self._lag = time.time() - self._now()
        self._suspensions: deque[tuple[float, float]] = deque(maxlen=_MOST_SUSPENSIONS)
        """The middle of each, as `time.time` gives it, and its seconds."""
        self._latest: Any = None
        self.answered_at = -float("inf")

    @property
    def has_ended(self) -> bool:
        """Whether some rank has reported a hang."""
        return self._latest == _ENDED

    def answer(self) -> None:
        """Posts this rank's report, if there is a new inquiry."""
        self._notice_a_suspension()
        earlier, self._latest = self._latest, self._board.read("inquiry")
        if self._latest not in (earlier, _ENDED):
            self._board.post(f"report/{self._rank}", [self._latest, asdict(self._make_report())])
            self._board.count(f"answers/{self._latest}", 1)
            self.answered_at = self._now()

    def open(self) -> bool:
        """Tells whether this rank was the first to open the next inquiry, and so is to collect the answers."""
        number = 0 if self._latest is None else self._latest[0] + 1
        is_first = self._board.replace("inquiry", self._latest, [number, self._rank])
        self.answer()
        return is_first

    def collect(self, seconds: float) -> tuple[dict[int, Report], dict[int, Note]]:
        """Returns the reports, and the last note of each rank that has not answered in that time."""
        deadline = self._now() + seconds
        while self._board.count(f"answers/{self._latest}") < self._size and self._now() < deadline:
            time.sleep(0.1)
        reports, silent = {}, {}
        for rank in range(self._size):
            inquiry, report = self._board.read(f"report/{rank}") or (None, {})
            if inquiry == self._latest:
                reports[rank] = Report(**report)
            else:
                silent[rank] = self._note_of(rank)
        return reports, silent

    def leave_note(self, note: Note) -> None:
        """It speaks for this rank when the rank cannot answer."""
        self._board.post(f"note/{self._rank}", [time.time(), note])

    def end(self) -> None:
        self._board.post("inquiry", _ENDED)
        self._latest = _ENDED

    def _note_of(self, rank: int) -> Note:
        """A rank that holds the GIL cannot put its deadline off after a suspension, so the reader does that."""
        written_at, note = self._board.read(f"note/{rank}") or (0.0, None)
        self._notice_a_suspension()
        if isinstance(note, float):
            return note + sum(seconds for middle, seconds in self._suspensions if middle > written_at)
        return note

    def _notice_a_suspension(self) -> None:
        if (seconds := time.time() - self._now() - self._lag) > 1:
            self._suspensions.append((time.time() - seconds / 2, seconds))
            self._lag += seconds
