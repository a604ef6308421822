"""One coordinator a Trainer: what happened in this step, and the order of the phases."""

from lightning_ballast.step.coordinator import Coordinator
from lightning_ballast.step.phases import Participant, Readings, Section, Step, Verdict

__all__ = ["Coordinator", "Participant", "Readings", "Section", "Step", "Verdict"]
