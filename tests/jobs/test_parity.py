"""EMA and clipping together give the plain loop's numbers on every engine."""

import itertools

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import lightning_ballast as lb
from tests.support import plain
from tests.support.models import Net
from tests.support.running import (
    ALL_SETUPS,
    DEVICE,
    HALF_VARIANTS,
    TORCH_ENGINES,
    Metrics,
    assert_close,
    fit,
    full_weights,
    on_engines,
    saved_average,
)

pytestmark = pytest.mark.every_engine


class ReplicatedShards(Net):
    def configure_model(self):
        mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("replicate", "shard"))
        for unit in (*self.net.blocks, self):
            fully_shard(unit, mesh=mesh)


def check_against_plain_loop(engine, *, net=Net, steps=6, optimizer="sgd", tolerance=1e-5, accumulate=1, **options):
    expected = plain.train(steps, optimizer=optimizer, threshold=plain.adaptive(), accumulate=accumulate)
    model, ema, metrics = net(steps * accumulate, optimizer), lb.EMA(0.5), Metrics()
    options = {"val_check_interval": 2 * accumulate, "num_sanity_val_steps": 1, **options}
    trainer = fit(
        engine, model, [ema, lb.GradientClip()], logger=metrics, accumulate_grad_batches=accumulate, **options
    )

    assert 0 < sum(expected.clipped) < steps
    assert_close(full_weights(trainer), expected.weights, tolerance)
    assert_close(saved_average(ema), expected.average, tolerance)
    assert_close(model.seen["validate"][-1], expected.output(averaged=True), tolerance * (1 if tolerance < 1e-4 else 4))
    assert metrics["grad_norm"] == pytest.approx(expected.norms, rel=tolerance)
    assert metrics["max_grad_norm"] == pytest.approx(expected.thresholds, rel=tolerance)
    fractions = [count / step for step, count in enumerate(itertools.accumulate(expected.clipped), 1)]
    assert metrics["grad_clip_fraction"] == pytest.approx(fractions, rel=max(tolerance, 1e-6))
    return ema


@on_engines(*ALL_SETUPS)
def test_fp32(engine):
    check_against_plain_loop(engine, optimizer="adamw")


@on_engines(*ALL_SETUPS)
def test_accumulation(engine):
    check_against_plain_loop(engine, steps=4, accumulate=3)


@on_engines("ddp", "fsdp1", "fsdp2", "tp", "zero2", "zero3", ranks=3)
def test_three_ranks(engine):
    check_against_plain_loop(engine)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("engine", "precision"),
    # DeepSpeed treats the two precisions alike.
    [(engine, "bf16-mixed") for engine in (*ALL_SETUPS, *HALF_VARIANTS)]
    + [(engine, "bf16-true") for engine in (*TORCH_ENGINES, "zero3")],
)
def test_bf16(engine, precision):
    # bf16 has 8 bits, and the weights reach 2.7: one rounding is up to 0.008, and six steps add up.
    ema = check_against_plain_loop(engine, precision=precision, tolerance=0.03)
    assert {tensor.dtype for tensor in saved_average(ema).values()} == {torch.float32}


on_two_dimensional_meshes = on_engines("fsdp1-hybrid", "fsdp2-replicated", "fsdp2-with-tp", ranks=4)


def net_and_options(engine):
    if engine == "fsdp1-hybrid":
        return Net, {"sharding_strategy": "HYBRID_SHARD", "device_mesh": init_device_mesh(DEVICE, (2, 2))}
    if engine == "fsdp2-with-tp":
        return Net, {"data_parallel_size": 2, "tensor_parallel_size": 2}
    return ReplicatedShards, {}


@on_two_dimensional_meshes
def test_two_dimensional_meshes_count_each_replica_once(engine):
    net, options = net_and_options(engine)
    check_against_plain_loop(engine, net=net, strategy_options=options)


@on_two_dimensional_meshes
def test_two_dimensional_meshes_go_on_from_a_save_in_the_background(engine, tmp_path):
    for epochs in (1, 2):
        net, options = net_and_options(engine)
        callbacks = [lb.Checkpoints(tmp_path, every_n_steps=1, keep=9)]
        trainer = fit(engine, net(2), callbacks, max_epochs=epochs, strategy_options=options)
    assert len(list(tmp_path.glob("*.ckpt"))) == 4  # A second run from step 0 would make it 6.
    assert_close(full_weights(trainer), plain.train(4).weights)


@pytest.mark.parametrize("given_as", ["device_mesh", "process_group"])
@on_engines("fsdp1", ranks=4)
def test_hybrid_sharding_resumes_from_a_sharded_checkpoint(engine, given_as, tmp_path):
    def run(epochs, **more):
        mesh = init_device_mesh(DEVICE, (2, 2))
        groups = mesh if given_as == "device_mesh" else (mesh.get_group(1), mesh.get_group(0))
        options = {"strategy_options": {"sharding_strategy": "HYBRID_SHARD", given_as: groups}}
        return fit(engine, Net(2), [lb.StepTimer()], sharded_checkpoint=True, max_epochs=epochs, **options, **more)

    run(1).save_checkpoint(tmp_path / "first")
    assert_close(full_weights(run(2, ckpt_path=tmp_path / "first")), plain.train(4).weights)


@on_engines(*ALL_SETUPS)
def test_fp16(engine):
    # torch's GradScaler cannot take this model's mix of plain tensors and DTensors under tensor parallelism.
    options = {"precision": "16-true"} if engine == "tp" else {"loss_scale": 256}
    check_against_plain_loop(engine, **options, tolerance=0.005)  # three more bits than bf16
