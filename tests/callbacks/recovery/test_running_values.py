"""A NaN does not live on in a running mean that is no buffer."""

import weakref
from functools import partial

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


def fit_with_a_skip(change, **attributes):
    """`change` gets a helper with these attributes and the batch's index, in each step. The third is skipped."""

    class Changing(WithBaseline):
        def training_step(self, batch, batch_idx):
            change(self.agent, batch_idx)
            return super().training_step(batch, batch_idx)

    vars((model := Changing("module", float)).agent).update(attributes)
    fit("single", model, [guard := lb.NonFiniteGuard(), lb.ExactResume()])
    assert guard.num_skipped == 1
    return model.agent


def test_a_step_can_free_what_a_helper_holds():
    def change(agent, index):
        earlier = weakref.ref(agent.history), weakref.ref(agent.first.untyped_storage())
        agent.history, agent.first = np.zeros(2), torch.zeros(9)[0]
        assert not index or all(each() is None for each in earlier)

    fit_with_a_skip(change, history=np.zeros(2), first=torch.zeros(()))


def test_what_was_not_finite_before_the_step_stays_as_the_step_has_left_it():
    def change(agent, index):
        assert len(agent.mask) == index + 1
        agent.mask, agent.history[index] = torch.full((index + 2,), -torch.inf), index

    agent = fit_with_a_skip(change, mask=torch.full((1,), -torch.inf), history=np.full(6, np.nan))
    assert agent.history[:5].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("kind", [torch.tensor, np.array, partial(torch.tensor, requires_grad=True)])
def test_a_replaced_array_comes_back_as_what_it_was(kind):
    def change(agent, index):
        if index == 2:
            agent.lowest = kind([np.nan])

    lowest, expected = fit_with_a_skip(change, lowest=kind([np.inf])).lowest, kind([np.inf])
    assert repr(lowest) == repr(expected)


def test_a_proxy_that_is_not_ready_is_passed_over():
    class Unbound:
        @property
        def __dict__(self):
            raise RuntimeError("It is not bound yet.")

    assert type(fit_with_a_skip(lambda *_: None, proxy=Unbound()).proxy) is Unbound
