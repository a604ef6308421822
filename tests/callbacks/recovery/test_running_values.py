"""A NaN does not live on in a running mean that is no buffer."""

import numpy as np
import pytest
import torch

import lightning_ballast as lb
from tests.support.devices import on_devices
from tests.support.models import Ramp
from tests.support.running import fit

REWARDS = [1.0, 2.0, float("nan"), 4.0, 8.0]


class Scaler:
    pass


class Agent:
    def __init__(self):
        self.scaler = Scaler()


PLACES = {
    "module": vars,
    "dict": lambda module: module.statistics,
    "helper": lambda module: vars(module.agent),
    "helper's helper": lambda module: vars(module.agent.scaler),
}


class WithBaseline(Ramp):
    def __init__(self, place, kind, rewards=REWARDS):
        super().__init__(len(rewards))
        self.statistics, self.agent = {}, Agent()
        self.place, self.kind, self.rewards = PLACES[place], kind, rewards
        self.place(self).update(total=0, count=0)

    def training_step(self, batch, batch_idx):
        own = self.place(self)
        own["total"] += self.kind(self.rewards[batch_idx])  # From the second time on, an array changes in place.
        own["count"] += 1
        return torch.as_tensor(own["total"]).item() * super().training_step(batch, batch_idx)


@pytest.mark.parametrize(
    "kind", [float, torch.tensor, lambda value: np.array([value])], ids=["float", "torch", "numpy"]
)
@pytest.mark.parametrize("place", PLACES)
def test_only_the_spoiled_value_goes_back(place, kind):
    fit("single", model := WithBaseline(place, kind), [guard := lb.NonFiniteGuard()])
    assert (guard.num_skipped, model.place(model)["total"], model.place(model)["count"]) == (1, 15, 5)


def test_a_nan_in_the_first_step_leaves_the_initial_value():
    fit("single", model := WithBaseline("helper", torch.tensor, REWARDS[2:]), [guard := lb.NonFiniteGuard()])
    assert (guard.num_skipped, model.agent.total) == (1, 12)


@on_devices("cuda", "mps")
def test_on_a_device():
    model = WithBaseline("helper", lambda value: torch.tensor(value, device=model.device))
    fit("single", model, [guard := lb.NonFiniteGuard()])
    assert (guard.num_skipped, model.agent.total.item(), model.agent.total.is_cpu) == (1, 15, False)


def test_other_attributes_are_left_alone():
    model, mask = WithBaseline("module", float), torch.full((2, 2), -torch.inf)
    frozen = np.broadcast_to(np.float64("nan"), (3,))
    others = {"mask": mask, "frozen": frozen, "words": np.array(["a"]), "sparse": torch.eye(2).to_sparse()}
    torch.vmap(lambda row: others.setdefault("mapped", row))(torch.ones(2, 2))
    model.statistics |= others | {"meta": torch.empty(2, device="meta"), "itself": model.statistics}
    fit("single", model, [lb.NonFiniteGuard(), lb.BlackBox()])
    assert model.total == 15 and all(model.statistics[name] is each for name, each in others.items())
    assert mask.isneginf().all()
