"""The id that all starts of a run share."""

import re
import uuid

from lightning_ballast.core import Restarting, Run
from lightning_ballast.core.incidents import keeping_records
from lightning_ballast.files import read_if_there, write_whole
from lightning_ballast.locations import Location

FILE = "ballast_run_id"


class RunId:
    """It lies in the run's folder, so it moves with that, and a new folder of the same name gets another."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self.promised: str | None = None
        """The one that has been given out while the folder had none. Only a run writes, since ranks would race."""

    def read(self) -> str:
        if (stored := self._stored()) is None:
            self.promised = self.promised or uuid.uuid4().hex
        return stored or str(self.promised)

    def keep(self, run: Run) -> str:
        """Stores rank 0's if the folder has none yet, and returns the folder's. Call it on all ranks, in `prepare`."""
        group, stored, own = run.host.group, None, self.promised or uuid.uuid4().hex
        with keeping_records(run.host, "A restart may get another id, and begin another log."):
            if group.rank == 0 and (stored := self._stored()) is None:
                write_whole(self.folder / FILE, f"{own}\n".encode())
        self.promised = None
        stored, own = group.gather_objects((stored, own))[0]
        if stored is not None:
            run.use(Restarting).note_a_restart()
        return stored or own

    def _stored(self) -> str | None:
        text = read_if_there(self.folder / FILE).decode("utf-8-sig", errors="replace").strip()
        return text if re.fullmatch(r"[\w-]{1,64}", text, re.ASCII) else None
