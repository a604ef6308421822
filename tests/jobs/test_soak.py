"""Memory stays flat in a long run with faults."""

from tests.support.releases import is_before
from tests.support.running import (
    on_engines,
)
from tests.support.soak import soak


@on_engines("ddp", "fsdp2")
def test_nothing_piles_up(engine, tmp_path):
    # Older DTensor caches an entry for each value of Adam's step size, so there AdamW piles up by itself.
    optimizer = "sgd" if engine == "fsdp2" and is_before("torch", "2.12") else "adamw"
    _, earlier, later = soak(engine, 90, 30, tmp_path, optimizer)
    assert later.tensors <= earlier.tensors, (earlier, later)
    assert later.objects < earlier.objects + 15, (earlier, later)  # fewer than one in every other step
