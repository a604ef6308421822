"""The module keeps the average after `fit`, and with it nothing that fills the device."""

import gc
import weakref

import pytest
import torch

import lightning_ballast as lb
from tests.devices.test_large_buffers import ROWS, Banking, protection
from tests.support import small
from tests.support.devices import on_devices
from tests.support.releases import DEVICE
from tests.support.running import assert_close, at, on_engines


@on_devices("cuda", "mps")
def test_a_save_and_a_second_fit_have_the_live_weights_after_a_move(tmp_path):
    small.fit(plain := small.Small())
    trainer = small.fit(model := small.Small(), [lb.EMA(0.5, device="cpu")])
    average = small.state_of(model.to(DEVICE))
    trainer.save_checkpoint(path := tmp_path / "end.ckpt")
    assert_close(torch.load(path, "cpu")["state_dict"], small.state_of(plain), 0)
    assert_close(lb.load_averaged(path), average, 0)
    assert_close(small.state_of(model), average, 0)
    small.fit(plain)
    small.fit(model, [lb.NonFiniteGuard()])
    assert_close(small.state_of(model), small.state_of(plain), 0)


@on_devices("cuda")
def test_no_copy_of_a_large_buffer_stays_on_the_device():
    gc.collect()
    before = torch.cuda.memory_allocated()
    small.fit(model := Banking(0), [lb.EMA(), *protection()])
    gc.collect()
    assert (torch.cuda.memory_allocated() - before) / (4 * ROWS) == pytest.approx(0, abs=0.1)
    assert model.marks() == list(range(12))


@on_engines("ddp", ranks=1)
def test_no_ddp_wrapper_outlives_its_use(engine):
    """Each one has buckets on the device that are as large as the gradients. A thaw makes a new one."""
    wrappers, most_alive = [], []

    def count_alive():
        gc.collect()
        return len({each() for each in wrappers} - {None})

    note = at("on_train_batch_end", lambda trainer, _: wrappers.append(weakref.ref(trainer.strategy.model)))
    count = at("on_train_epoch_end", lambda *_: most_alive.append(count_alive()))
    callbacks = [note, count, lb.EMA(), lb.LayerFreezer({"net.0": [2, 4]})]
    trainer = small.fit(small.Small(), callbacks, engine=engine, limit_train_batches=6)
    assert (trainer.global_step, most_alive, count_alive()) == (6, [1], 0)
