"""The stand-in keeps the rules that the other tests count on it for."""

import pytest
import torch
import torch.distributed as dist

from tests.support import standin
from tests.support.devices import on_devices
from tests.support.models import Ramp, filled
from tests.support.releases import DEVICE
from tests.support.running import assert_close, fit, full_weights, rank


@on_devices("cuda", "mps", "standin")
def test_a_model_trains_and_devices_do_not_mix():
    trainer = fit("single", Ramp(2))
    assert trainer.strategy.root_device.type == DEVICE != "cpu"
    assert_close(full_weights(trainer), {"body.w": filled(2)})
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=DEVICE) + torch.ones(2)


@on_devices("cuda")
def test_a_copy_on_a_side_stream_is_overtaken_by_a_write():
    source, target, stream = torch.ones(2, device=DEVICE), torch.zeros(2).pin_memory(), torch.cuda.Stream()
    with standin.host_waits() as waits:
        with torch.cuda.stream(stream):
            target.copy_(source, non_blocking=True)
        source.add_(1)
        assert target.isnan().all()
        stream.synchronize()
    assert target.tolist() == [2, 2]
    assert waits.total() == 1


@on_devices("cuda")
@pytest.mark.ranks(2)
def test_each_rank_has_a_card_and_nccl_refuses_host_tensors():
    dist.all_reduce(total := torch.ones(1, device=DEVICE))
    assert (total.item(), standin.contexts()) == (2, [rank()])
    with pytest.raises(RuntimeError, match="cpu"):
        dist.all_reduce(torch.ones(1))
