"""Work that is still queued on one stream is never overtaken by the host, or by another stream.

Each test stalls the device at the worst moment, and reads nothing from it until the race would be over.
"""

from unittest.mock import patch

import pytest
import torch
from torch.distributed.fsdp import CPUOffloadPolicy

import lightning_ballast as lb
from lightning_ballast.hosts.lightning import adapter_for
from lightning_ballast.shardwise.offload import Offload
from tests.support import plain, plain_recovery
from tests.support.faulty import SPIKE, FaultyNet
from tests.support.models import VOCABULARY, Block, Net
from tests.support.releases import DEVICE
from tests.support.running import assert_close, at, fit, full_weights, on_engines, rank, saved_average
from tests_gpu.support.device import needs_cuda, stall


class OffloadedNet(Net):
    def to(self, *args, **kwargs):
        """ModelParallelStrategy moves the whole model to the GPU, and FSDP2 then refuses to offload it."""
        if self._trainer is None or self.device_mesh is None:
            return super().to(*args, **kwargs)
        for part in self.modules():
            for name, buffer in list(part.named_buffers(recurse=False)):
                setattr(part, name, buffer.to(*args, **kwargs))
        return self

    def fsdp2_options(self):
        return {"offload_policy": CPUOffloadPolicy()}


# The rate limiter would make the host wait, and so hide the race.
FSDP1_OFFLOAD = {"strategy_options": {"cpu_offload": True, "limit_all_gathers": False}}
OFFLOADED = [
    pytest.param("fsdp1", FSDP1_OFFLOAD, id="fsdp1"),
    pytest.param("fsdp2", {}, id="fsdp2"),
    pytest.param("zero3-offload-all", {}, id="zero3"),
]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("engine", "options"), OFFLOADED)
def test_with_weights_in_host_memory_all_callbacks_equal_the_plain_loop(engine, options):
    model, ema = OffloadedNet(), lb.EMA(0.5)
    trainer = fit(engine, model, [ema, lb.GradientClip(), lb.NonFiniteGuard(), lb.SpikeRollback()], **options)
    expected = plain_recovery.train(6, clip=True)
    assert_close(saved_average(ema), expected.average)
    assert_close(model.seen["validate"][-1], expected.output(averaged=True))
    assert_close(full_weights(trainer), expected.weights)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("engine", "options"), OFFLOADED)
def test_leaving_the_average_waits_for_the_uploads_of_offloaded_weights(engine, options):
    ema, outputs = lb.EMA(0.5, buffers="copy"), []  # Putting a buffer back would make the host wait.

    def sample(trainer, module):
        tokens = torch.arange(VOCABULARY, device=trainer.strategy.root_device)
        module.eval()
        with ema.averaged(), torch.no_grad():
            stall()
            outputs.append(trainer.strategy.model(tokens))

    fit(engine, OffloadedNet(), [ema, at("on_train_end", sample)], **options)
    expected = plain.train(6)
    expected.average["net.tokens.level"] = expected.model.net.tokens.level
    assert_close(outputs, [expected.output(averaged=True)])


@on_engines("fsdp1", "fsdp2", "zero3")
def test_a_gather_waits_for_an_edit_that_is_still_queued(engine):
    edited, outputs = Block(), []
    for parameter in edited.parameters():
        parameter.data.uniform_(-1, 1, generator=torch.Generator().manual_seed(parameter.numel()))

    def edit_and_call_a_block(trainer, module):
        adapter, x = adapter_for(trainer), torch.ones(5, device=trainer.strategy.root_device)
        shards = [(adapter.weights[f"net.blocks.0.{name}"], full) for name, full in edited.state_dict().items()]
        writes = [(shard, shard.layout.cut(full).to(shard.read().device)) for shard, full in shards]
        if engine == "fsdp2":
            module.set_post_optim_event(torch.cuda.current_stream().record_event())
        with adapter.edit_weights():
            stall()
            for shard, values in writes:
                shard.read().data.copy_(values)
        with torch.no_grad():  # As `generate` does, this bypasses the root's forward.
            outputs.append(module.net.blocks[0](x))

    fit(engine, Net(2), [at("on_train_end", edit_and_call_a_block)])
    assert_close(outputs, [edited(torch.ones(5)).detach()])


@on_engines("ddp")
def test_rebuilding_ddp_broadcasts_the_weights_after_the_work_that_is_queued(engine):
    seen = []

    def rebuild(trainer, module):
        adapter, gain = adapter_for(trainer), module.net.blocks[0].gain
        adapter.reduced()
        if rank() == 0:
            stall()
            gain.data.fill_(42)
        adapter.set_trainable({"net.blocks.1.gain": False})
        seen.append(gain.detach().clone())

    fit(engine, Net(2), [at("on_train_end", rebuild)])
    assert seen[0].item() == 42


@on_engines("ddp", "fsdp1", "fsdp2", "zero2-offload", "zero3-offload")
def test_a_device_that_lags_behind_the_host_changes_nothing(engine):
    callbacks = [lb.EMA(0.5), lb.GradientClip(), lb.LayerFreezer({"net.blocks.0": [1, 2]})]
    stalls = [at(hook, lambda *_: stall()) for hook in ("on_before_backward", "on_before_optimizer_step")]
    model = Net(4)
    trainer = fit(engine, model, [*callbacks, *stalls], val_check_interval=2)
    expected = plain_recovery.train(4, frozen=lambda step: ["net.blocks.0"] * (step in (1, 2)), clip=True)
    assert_close(full_weights(trainer), expected.weights)
    assert_close(model.seen["validate"][-1], expected.output(averaged=True))


@pytest.mark.parametrize("pin_memory", [True, False])
@on_engines("single", "ddp", "fsdp2", "zero2")
def test_an_average_in_host_memory(engine, pin_memory):
    model, ema, kinds = Net(), lb.EMA(0.5, device="cpu", pin_memory=pin_memory), set()

    def look(trainer, module):
        parts = [part.values for part in ema._state.average.parts.values() if part.values.numel()]
        kinds.update((values.device.type, values.is_pinned()) for values in parts)

    fit(engine, model, [ema, at("on_train_end", look)], val_check_interval=3)
    assert kinds == {("cpu", pin_memory and DEVICE == "cuda")}
    assert_close(model.seen["validate"][-1], plain.train(6).output(averaged=True))


@needs_cuda
@on_engines("single", "ddp", "fsdp2")
def test_no_step_overtakes_a_slow_copy_to_the_host(engine):
    copy_beside = Offload._copy_beside

    def late_copy(offload, targets, clones, device):
        with torch.cuda.stream(offload._streams.setdefault(device, torch.cuda.Stream())):
            stall()
        copy_beside(offload, targets, clones, device)

    ema, rollback = lb.EMA(0.5, device="cpu"), lb.SpikeRollback(500, snapshot_every=2, confirm_steps=1)
    for callback, rolled_back in ((ema, []), (rollback, [5])):  # apart, or one's wait would cover for the other
        with patch.object(Offload, "_copy_beside", late_copy):
            trainer = fit(engine, FaultyNet(7, faults=dict.fromkeys(rolled_back, SPIKE)), [callback])
        assert_close(full_weights(trainer), plain_recovery.train(7, rolled_back=rolled_back).weights)
    assert_close(saved_average(ema), plain_recovery.train(7).average)
