"""One flipped bit is found, and healed by a majority or a rollback."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import lightning_ballast as lb
from lightning_ballast.callbacks import replicas
from lightning_ballast.strategy.fingerprints import checksum
from tests.support import plain, plain_recovery
from tests.support.faulty import NAN, FaultyNet
from tests.support.models import Net
from tests.support.releases import DEVICE
from tests.support.running import (
    assert_close,
    at,
    fit,
    from_all_ranks,
    full_weights,
    incidents,
    local_moments,
    logged_messages,
    on_engines,
    rank,
    saved_average,
)

NAME = "net.blocks.1.down.bias"
DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.complex64, torch.float8_e4m3fn, torch.int8]


@given(st.sampled_from(DTYPES), st.integers(1, 5000), st.integers(0))
def test_any_flipped_bit_changes_the_checksum(dtype, size, place):
    octets = torch.randint(256, (size * dtype.itemsize,), generator=torch.Generator().manual_seed(size)).byte()
    before = checksum(octets.view(dtype))
    assert checksum(octets.clone().view(dtype)) == before
    octets[place // 8 % len(octets)] ^= 1 << place % 8
    assert checksum(octets.view(dtype)) != before


@pytest.mark.parametrize("distance", [1, 2 * 511, 1024])
def test_two_values_that_change_places_change_the_checksum(distance):
    values = torch.arange(5000.0)
    before = checksum(values)
    values[[0, distance]] = values[[distance, 0]]
    assert checksum(values) != before


def flip(tensor):
    getattr(tensor, "_local_tensor", tensor).data.view(-1).view(torch.uint8)[0] ^= 1


def flipping(victim, *steps, name=lambda step: NAME):
    def act(trainer, module):
        if rank() == victim and trainer.global_step in steps:
            flip(module.get_parameter(name(trainer.global_step)))

    return at("on_train_batch_start", act)


@pytest.mark.parametrize("victim", [0, 2])
@on_engines("ddp", "fsdp1-no-shard", "tp", "zero0", ranks=3)
def test_a_majority_repairs_the_weights_and_the_optimizers_state(engine, victim, tmp_path):
    def spoil(trainer, module):
        if rank() == victim and trainer.global_step == 1:
            outer = trainer.optimizers[0]
            (parameter,) = (each for key, each in module.named_parameters() if key.endswith("gain") and ".1." in key)
            getattr(outer, "optimizer", outer).state[parameter]["exp_avg"].add_(1)

    callbacks = [lb.ReplicaCheck(2), ema := lb.EMA(0.5), at("on_train_batch_start", spoil)]
    trainer, expected = fit(engine, Net(6), callbacks, default_root_dir=tmp_path), plain.train(6)
    assert_close((full_weights(trainer), saved_average(ema)), (expected.weights, expected.average))
    (incident,) = incidents(tmp_path)
    assert [incident[key] for key in ("kind", "step", "ranks", "parameters", "remedy")] == [
        *("replica_mismatch", 2, [victim], ["net.blocks.1.gain"], "repair")
    ]


@on_engines("zero0", ranks=3)
def test_in_16_bit_it_repairs_the_master(engine, tmp_path):
    def spoil(trainer, _):
        if rank() == 1 and trainer.global_step == 1:
            inner = trainer.strategy.model.optimizer.optimizer
            next(iter(inner.state.values()))["exp_avg"].add_(1)

    whole = fit(engine, Net(4), [lb.ReplicaCheck(2)], precision="bf16-mixed")
    callbacks = [lb.ReplicaCheck(2), at("on_train_batch_start", spoil)]
    healed = fit(engine, Net(4), callbacks, precision="bf16-mixed", default_root_dir=tmp_path)
    assert_close((full_weights(healed), local_moments(healed)), (full_weights(whole), local_moments(whole)), 0)
    assert [incident["ranks"] for incident in incidents(tmp_path)] == [[1]]


class Hybrid(Net):
    def configure_model(self):
        mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("replicate", "shard"))
        for unit in (*self.net.blocks, self):
            fully_shard(unit, mesh=mesh)


@on_engines("fsdp2", ranks=4)
def test_with_hybrid_sharding_only_the_holders_of_that_shard_are_named(engine):
    with pytest.raises(lb.ReplicaMismatchError, match=f"Step 2: {NAME} .* on rank 1, 3"):
        fit(engine, Hybrid(4), [lb.ReplicaCheck(1), flipping(3, 1)])


@pytest.mark.parametrize("order", [1, -1])
@on_engines("ddp", "zero0")
def test_with_no_majority_it_rolls_back_and_no_snapshot_has_the_fault(engine, order, tmp_path):
    callbacks = [lb.ReplicaCheck(), lb.SpikeRollback(snapshot_every=2, confirm_steps=0), ema := lb.EMA(0.5)][::order]
    trainer = fit(engine, Net(7), [*callbacks, flipping(1, 3)], default_root_dir=tmp_path)
    expected = plain_recovery.train(7, rolled_back=[3], confirm_steps=0)
    assert_close((full_weights(trainer), saved_average(ema)), (expected.weights, expected.average))
    assert [(each["step"], each["ranks"], each["remedy"]) for each in incidents(tmp_path)] == [(4, [0, 1], "rollback")]
    assert incidents(tmp_path)[0]["restore_point"] == 2


@on_engines("ddp")
def test_with_no_majority_and_no_snapshot_all_ranks_raise(engine):
    with pytest.raises(lb.ReplicaMismatchError, match=f"Step 4: {NAME} .*Resume from a checkpoint"):
        fit(engine, Net(6), [lb.ReplicaCheck(2), flipping(0, 3)])
    assert fit(engine, Net(6), [lb.ReplicaCheck(2, exclude="*.down"), flipping(0, 3)]).global_step == 6


@on_engines("ddp")
def test_rollbacks_do_not_go_on_for_ever(engine):
    callbacks = [lb.ReplicaCheck(1), lb.SpikeRollback(), flipping(0, *range(1, 6))]
    with pytest.raises(lb.ReplicaMismatchError, match=r"Step 4: .* code that writes to it on each rank"):
        fit(engine, Net(6), callbacks)


@on_engines("ddp")
def test_a_skipped_step_does_not_double_the_checks(engine):
    steps, find = [], replicas._find_mismatches
    model = FaultyNet(12, faults={1: NAN})
    with mock.patch.object(replicas, "_find_mismatches", lambda *args: steps.append(model.global_step) or find(*args)):
        fit(engine, model, [lb.ReplicaCheck(3), lb.SpikeRollback(snapshot_every=3)])
    assert steps == [3, 4, 7, 10]


@on_engines("ddp", ranks=3)
def test_one_rank_that_goes_wrong_in_several_places_is_named(engine, tmp_path):
    flips = flipping(1, 1, 3, name={1: NAME, 3: "net.blocks.0.up.weight"}.get)
    fit(engine, Net(4), [lb.ReplicaCheck(1), flips], default_root_dir=tmp_path)
    assert ["Rank 1 has differed before" in each["message"] for each in incidents(tmp_path)] == [False, True]


@on_engines()
def test_a_healthy_run_is_left_alone(engine, tmp_path):
    with logged_messages() as messages:
        trainer = fit(engine, Net(4), [lb.ReplicaCheck(1)], default_root_dir=tmp_path)
    assert_close(full_weights(trainer), plain.train(4).weights)
    has_replicas = engine in ("ddp", "tp", "zero0", "zero1", "zero2")  # ZeRO does not share out a frozen weight.
    assert ["nothing to compare" in message for message in messages] == [True] * (rank() == 0 and not has_replicas)
    assert not incidents(tmp_path)


@on_engines("ddp", ranks=3)
def test_in_a_plain_loop(engine, tmp_path):
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).to(DEVICE))
    optimizer = torch.optim.Adam(model.parameters())
    with lb.Loop(model, optimizer, [lb.ReplicaCheck(2)], log_folder=tmp_path) as loop:
        for step in range(2):
            if (step, rank()) == (1, 1):
                flip(model.module.weight)
            with loop.step():
                loop.backward(model(torch.ones(2, device=DEVICE)).sum())
    assert len({str(weights) for weights in from_all_ranks(model.module.weight.tolist())}) == 1
    assert [each["parameters"] for each in incidents(tmp_path)] == [["weight"]]
