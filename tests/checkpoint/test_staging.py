"""The pieces of a save in the background: the copies, the archive, and FSDP1's ranges as boxes."""

import io
import math
import mmap
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_ballast.checkpoint.staged_archive import LaterTensor, StagedArchive
from lightning_ballast.checkpoint.staged_shards import flat_range_as_boxes
from lightning_ballast.shardwise.staging import Staging
from tests.support.devices import on_devices
from tests.support.releases import DEVICE


def loaded(archive, staging):
    staging.wait()
    archive.write(file := io.BytesIO())
    staging.release()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@on_devices("cpu", "cuda", "mps")
def test_an_archive_holds_a_value_as_it_was():
    flat, steps, staging = torch.arange(6.0, device=DEVICE), [1], Staging()
    kinds = [torch.ones(2, dtype=dtype, device=DEVICE) for dtype in (torch.bfloat16, torch.bool, torch.uint16)]
    value = {"flat": flat, "view": flat.view(2, 3).t(), "steps": steps, "kinds": kinds, "empty": flat.new_empty(0, 2)}
    archive = StagedArchive(value | {"later": LaterTensor((2,), torch.int64, lambda: torch.tensor(steps))}, staging)
    flat.add_(10)
    steps.append(2)
    saved = loaded(archive, staging)
    assert (saved["view"].tolist(), saved["steps"], saved["later"].tolist()) == ([[0, 3], [1, 4], [2, 5]], [1], [1, 2])
    assert saved["view"].data_ptr() == saved["flat"].data_ptr()
    assert [(each.dtype, each.tolist()) for each in saved["kinds"]] == [(each.dtype, [1, 1]) for each in kinds]
    assert saved["empty"].shape == (0, 2)


def test_an_archive_holds_sparse_tensors_and_parameters():
    value, staging = [torch.eye(3).to_sparse(), torch.nn.Parameter(torch.ones(2))], Staging()
    sparse, parameter = loaded(StagedArchive(value, staging), staging)
    assert sparse.to_dense().equal(torch.eye(3)) and type(parameter) is torch.nn.Parameter


@pytest.mark.parametrize(("size", "is_reused"), [(100_000, True), (100_100, True), (200_000, False)])
def test_the_next_save_uses_the_same_memory_if_it_fits(size, is_reused):
    staging = Staging()
    (first,) = staging.copies([torch.zeros(100_000)])
    staging.begin()
    second, tied = staging.copies([torch.ones(size)] * 2)
    assert (second.data_ptr() == first.data_ptr()) == is_reused
    assert tied is second and second.all()


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4).map(tuple), st.data())
def test_the_boxes_of_a_flat_range_have_its_elements_in_order(shape, data):
    whole = torch.arange(math.prod(shape)).view(shape)
    start = data.draw(st.integers(0, whole.numel() - 1))
    stop = data.draw(st.integers(start + 1, whole.numel()))
    boxes = list(flat_range_as_boxes(shape, start, stop))
    pieces = [whole[tuple(slice(at, at + size) for at, size in zip(*box, strict=True))] for box in boxes]
    assert torch.cat([piece.flatten() for piece in pieces]).tolist() == list(range(start, stop))
    assert len(boxes) < 2 * len(shape)


def test_a_tensor_that_is_read_later_takes_no_memory_in_a_deterministic_run():
    class Gauge:
        def __reduce__(self):
            pages.append(int(Path("/proc/self/statm").read_text().split()[1]))
            return int, ()

    pages = []
    torch.use_deterministic_algorithms(True)
    try:
        StagedArchive([Gauge(), LaterTensor((1 << 26,), torch.float32, None), Gauge()], Staging())
    finally:
        torch.use_deterministic_algorithms(False)
    assert (pages[1] - pages[0]) * mmap.PAGESIZE < 1 << 26
