"""A damaged file gives the right values or a clear error, quickly and in little memory. ci/endurance tries far more."""

import io
import shutil
import struct
from contextlib import suppress
from dataclasses import asdict
from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lightning_ballast as lb
from lightning_ballast.callbacks.checkpoints.starting import History
from lightning_ballast.checkpoint.lineage import Lineage
from lightning_ballast.checkpoint.readers.pickles import load_file
from lightning_ballast.checkpoint.state import NOTES_KEY, seal
from lightning_ballast.checkpoint.tiling import tile
from tests.support import ROOT, fuzzing
from tests.support.plugin import on_ranks

FIXTURES = ROOT / "tests" / "fixtures"


def check(sample, scratch, rounds):
    outcomes = fuzzing.fuzz(sample, scratch, rounds)
    assert min(outcomes["right"], outcomes["refused"]) > 0


@pytest.mark.parametrize("name", ["format-1.ckpt", "format-2/loop.ckpt", "format-3/sharded.ckpt"])
def test_a_stored_checkpoint_after_any_damage(name, tmp_path):
    check(FIXTURES / name, tmp_path, 120)


@pytest.mark.parametrize("kind", [pytest.param("zero2", marks=pytest.mark.exhaustive), "zero3"])
def test_a_folder_of_deepspeed_after_any_damage(kind, tmp_path):
    on_ranks(2, fuzzing.write_sample, kind, tmp_path / "sample.ckpt")
    check(tmp_path / "sample.ckpt", tmp_path, 80)


def saved(contents):
    torch.save(contents, file := io.BytesIO())
    return file.getvalue()


def test_a_cut_file_is_not_taken_for_an_archive_that_it_holds():
    inner = torch.frombuffer(bytearray(saved({"inner": 1})), dtype=torch.uint8)
    with pytest.raises(lb.CheckpointError, match="cut short"):
        load_file(io.BytesIO(saved({"outer": inner, "last": torch.ones(500)})[:-1500]))


def test_a_record_that_points_to_another_is_refused(tmp_path):
    data = bytearray(saved([torch.zeros(4), torch.ones(4)]))
    first, second = (data.rindex(name) - 4 for name in (b"archive/data/0", b"archive/data/1"))
    data[first : first + 4] = data[second : second + 4]  # The offset stands just before the name.
    (tmp_path / "a.pt").write_bytes(data)
    with pytest.raises(lb.CheckpointError, match="it is damaged"):
        load_file(tmp_path / "a.pt")


@pytest.fixture
def sharded(tmp_path):
    return shutil.copytree(FIXTURES / "format-3" / "sharded.ckpt", tmp_path / "sharded.ckpt")


def test_an_index_that_asks_for_gigabytes_gets_none(sharded):
    (sharded / ".metadata").write_bytes(b"\x80\x02Nr" + struct.pack("<I", 1 << 26) + b".")
    with fuzzing.bounded("The index"), pytest.raises(lb.CheckpointError, match="it is damaged"):
        lb.load_averaged(sharded)


def test_one_ranks_file_in_place_of_anothers_is_refused(sharded):
    shutil.copy(*sorted((sharded / "ballast.EMA").iterdir()))
    with pytest.raises(lb.CheckpointError, match="only a part"):
        lb.load_averaged(sharded)


_SPANS = st.lists(st.integers(0, 2), min_size=2, max_size=2).map(sorted).map(tuple)


@given(st.lists(st.tuples(_SPANS, _SPANS), max_size=4), st.booleans())
def test_boxes_tile_a_tensor_if_they_hold_each_element_once(boxes, fills_the_gaps):
    def times_held(row, column):
        return sum(rows[0] <= row < rows[1] and columns[0] <= column < columns[1] for rows, columns in boxes)

    elements = list(product(range(2), repeat=2))
    if fills_the_gaps:
        boxes += [((row, row + 1), (column, column + 1)) for row, column in elements if not times_held(row, column)]
    assert tile(boxes, (2, 2)) == all(times_held(*each) == 1 for each in elements)


_ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3) | st.integers(), inner, max_size=2),
    max_leaves=4,
)


@given(st.data())
def test_a_lineage_or_a_history_with_any_value_in_a_field_is_read_or_refused(data):
    def changed(record):
        return record | {data.draw(st.sampled_from(sorted(record))): data.draw(_ANYTHING)}

    lineage, history = changed(asdict(Lineage())), changed(seal(History().state()))
    with suppress(lb.CheckpointError):
        read = Lineage.of({NOTES_KEY: {"lineage": lineage}})
        assert asdict(read) == lineage
        assert Lineage.after(read, 5).continues(read, 5)
    with suppress(lb.CheckpointError):
        assert History.of(history).state().items() <= history.items()
