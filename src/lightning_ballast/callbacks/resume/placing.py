"""Puts the training loaders at a checkpoint's position, and translates that for another set-up."""

import math
from dataclasses import replace
from typing import Any

from lightning_ballast import log
from lightning_ballast.callbacks.resume.bookmark import unpack
from lightning_ballast.callbacks.resume.feed import Feed, length_of
from lightning_ballast.callbacks.resume.streams import StreamFeed
from lightning_ballast.errors import CheckpointError
from lightning_ballast.loops.lightning import TrainerHost
from lightning_ballast.loops.lightning.fit_progress import Progress


def place(
    host: TrainerHost, feeds: list[Feed], progress: Progress, saved: dict[str, Any] | None, *, strict: bool
) -> Progress:
    """Returns the progress in this run's batches. It needs no other rank."""
    if saved is None:
        for feed in feeds:
            if isinstance(feed, StreamFeed):
                feed.adopt_state(host.loaders.lightnings_states)
        return _guess(host, feeds, progress)
    if not progress.is_inside_epoch and host.loaders.are_due_for_a_reload(progress.epoch - progress.loaders_made_in):
        return progress
    share = host.data_share[0]
    own = next((rank for rank in saved["ranks"] if rank["share"] == share), None)
    if objection := _objection(feeds, own or saved["ranks"][0], is_own=own is not None):
        if strict:
            raise CheckpointError(
                f"The position in {host.resumed_from} does not fit this run: {objection}. Go back to that set-up, "
                "or go on regardless with `ExactResume(strict=False)`, which may repeat and lose samples of this epoch."
            )
        log.warning(f"The saved position does not fit this run: {objection}. Samples may be repeated and lost.")
        return _guess(host, feeds, progress)
    own = own or saved["ranks"][0]
    for feed, position, described in zip(feeds, unpack(own["positions"]), own["loaders"], strict=True):
        feed.restore(position)
        if described != feed.describe():
            feed.translate(described)
    if own["loaders"] == [feed.describe() for feed in feeds]:
        return progress
    longest = max(feeds, key=lambda feed: length_of(feed) or math.inf)
    total = progress.total_batches * host.loaders.accumulation // own["loaders"][0]["accumulation"]
    return _within_epoch(host, replace(progress, total_batches=total), longest.batches_done())


def _objection(feeds: list[Feed], saved: dict[str, Any], *, is_own: bool) -> str:
    if len(saved["loaders"]) != len(feeds):
        return f"it had {len(saved['loaders'])} training loaders, and now has {len(feeds)}"
    for number, (feed, described) in enumerate(zip(feeds, saved["loaders"], strict=True)):
        objection = feed.objection(described)
        if not objection and not is_own and described["kind"] == "a stream with a state":
            objection = "the checkpoint was saved by one rank alone, and lacks this rank's state"
        if objection:
            return f"for training loader {number}, {objection}"
    return ""


def _guess(host: TrainerHost, feeds: list[Feed], progress: Progress) -> Progress:
    progress = _within_epoch(host, progress, progress.batches - progress.batches % host.loaders.accumulation)
    for feed in feeds:
        feed.guess_position(progress.epoch, progress.batches)
    return progress


def _within_epoch(host: TrainerHost, progress: Progress, batches: int) -> Progress:
    if not progress.is_inside_epoch:
        return progress
    is_last = progress.is_last_batch or batches >= host.epoch_length
    return replace(
        progress,
        batches=int(host.epoch_length) if is_last and host.epoch_length < math.inf else batches,
        is_last_batch=is_last,
    )
