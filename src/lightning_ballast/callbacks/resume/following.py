"""`ExactResume` during one `fit`: it seeds each part of the run, and keeps the bookmark up to date."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from typing_extensions import override

from lightning_ballast import log
from lightning_ballast.callbacks.resume import placing
from lightning_ballast.callbacks.resume.bookmark import Bookmark, pack
from lightning_ballast.callbacks.resume.feed import Feed, Setting, length_of
from lightning_ballast.callbacks.resume.indexed import IndexedFeed, is_indexed
from lightning_ballast.callbacks.resume.randomness import RunRandomness
from lightning_ballast.callbacks.resume.streams import StreamFeed
from lightning_ballast.core import Batch, Event, Phases, Run
from lightning_ballast.errors import UnsupportedError
from lightning_ballast.loops.lightning import TrainerHost
from lightning_ballast.loops.lightning.fit_progress import Progress
from lightning_ballast.loops.lightning.packages import overrides
from lightning_ballast.strategy.module_state import with_extra_state


class Following(Phases):
    """A `Follower` of the Trainer's progress."""

    def __init__(
        self,
        run: Run,
        host: TrainerHost,
        seed: int | None,
        strict: bool,
        find_saved: Callable[[], dict[str, Any] | None],
        at_the_end: Callable[[], None],
    ) -> None:
        if "training_step" in host.batches.fetched_by_hand():
            raise UnsupportedError(
                "`training_step` fetches its own batches from `dataloader_iter`, so ExactResume cannot tell which of "
                "them a step has used. Take `batch` instead, or remove the callback."
            )
        self._run, self._host, self.group = run, host, host.group
        self._strict, self._find_saved, self._at_the_end = strict, find_saved, at_the_end
        self._randomness = RunRandomness(run, seed, self._sources)
        self._saved: dict[str, Any] | None = None
        self._is_accumulating = self._has_checked_loaders = self._has_warned_of_state = False
        run.cleanup.enter_context(host.loaders.replaced(self._make_feed))
        run.cleanup.enter_context(host.progress.followed_by(self, run.features[0]))
        run.subscribe(Event.CAST, self._before_transfer)
        run.cleanup.enter_context(host.logged_values.adopting_new_settings())

    @cached_property
    def _setting(self) -> Setting:
        host = self._host
        return Setting(*host.data_share, host.loaders.accumulation, show_progress=partial(host.activity.enter, "data"))

    @cached_property
    def _bookmark(self) -> Bookmark:
        has_a_freezer = any(feature.freezes for feature in self._run.features)
        return Bookmark(self._host, self._run.adapter, follows_flags=not has_a_freezer)

    @property
    def _feeds(self) -> list[Feed]:
        return self._host.loaders.stand_ins

    def export(self) -> dict[str, Any] | None:
        """This rank's state for a checkpoint, or None before the first epoch has begun."""
        if "_bookmark" not in vars(self):
            return None
        if not self._is_accumulating and (progress := self._host.progress.now()) is not None:
            self._bookmark.move_to(progress, self._feeds, before_resets=True)
            self._randomness.mark("save")
        if (own := self._bookmark.export()) is None:
            return None
        setting = self._setting
        return own | {
            "seed": setting.seed,
            "seed_class": setting.seed_class,
            "generators": self._randomness.export(),
            "step": self._host.step,
            "engine": self._host.engine,
        }

    def saved_progress(self) -> Progress | None:
        self._saved, setting = self._find_saved(), self._setting
        setting.seed, setting.seed_class = self._randomness.start(self._saved)
        if self._saved is None:
            is_fresh = self._host.resumed_from is None and self._host.step == 0
            return None if is_fresh else self._host.progress.guess()
        return Progress(**self._saved["ranks"][0]["progress"])

    def place_data(self, progress: Progress) -> Progress:
        with self.group.failing_together():
            return placing.place(self._host, self._feeds, progress, self._saved, strict=self._strict)

    def restore_running_state(self) -> None:
        if self._saved is not None:
            self._bookmark.restore(self._saved["ranks"], self._saved["world_size"])
            self._randomness.restore()

    def open_data(self, epoch: int, *, resumes: bool) -> None:
        self._setting.has_endless_loaders = any(length_of(feed) is None for feed in self._feeds)
        for feed in self._feeds:
            feed.begin_epoch(epoch, resumes=resumes)
        self._host.loaders.start_reading([feed.passes > 0 for feed in self._feeds])

    def reach(self, moment: str, progress: Progress) -> None:
        if moment == "epoch end":
            for feed in self._feeds:
                feed.is_open = False
            self._is_accumulating &= not progress.is_last_batch
        if not self._is_accumulating:
            self._bookmark.move_to(progress, self._feeds, before_resets=moment != "next batch")
            self._randomness.mark(moment)
        if moment == "validation":
            self._run.seeds.enter(moment, progress.epoch, progress.batches * self._setting.shares + self._setting.share)
        elif moment in ("epoch start", "epoch end"):
            self._run.seeds.enter(moment, progress.epoch)

    @override
    def before_forward(self, batch: Batch) -> None:
        ahead = self._host.loaders.has_prefetched
        batch.samples = partial(_samples, [feed.latest_indices(is_ahead=ahead) for feed in self._feeds])

    @override
    def record(self, batch: Batch) -> None:
        self._is_accumulating = batch.accumulates

    @override
    def end_batch(self, batch: Batch) -> None:
        if not self._has_checked_loaders:  # A state that cannot be saved is refused now, and not at the first save.
            self._has_checked_loaders = True
            with self.group.failing_together():
                pack([feed.position() for feed in self._feeds], "The state of a training loader")
        if not self._has_warned_of_state and (unsaved := self._run.foreign_optimizers.with_state_from_this_run()):
            self._has_warned_of_state = True
            self._warn_of_state(type(unsaved[0]).__name__)

    @override
    def end_training(self) -> None:
        self._at_the_end()

    def _warn_of_state(self, optimizer: str) -> None:
        way_out = (
            "Return it from `configure_optimizers`, or keep its `state_dict` in `on_save_checkpoint` and load that in "
            "`on_load_checkpoint`."
        )
        module = self._host.module
        if self._host.resumed_from is not None:
            log.warning(
                f"This resume is not exact: the {optimizer} that the module steps by itself has begun again with no "
                f"state. {way_out}"
            )
        elif not (overrides(module, "on_save_checkpoint") or with_extra_state(module)):
            log.warning(
                f"No checkpoint holds the state of the {optimizer} that the module steps by itself, so a resume will "
                f"not be exact. {way_out}"
            )

    def _before_transfer(self, cast: Callable[[Any], Any], batch: Any) -> Any:
        """The transfer hooks may augment the batch, so its seed comes before them."""
        if (place := self._host.progress.coming_batch()) is not None:
            epoch, number = place
            self._run.seeds.enter("batch", epoch, number * self._setting.shares + self._setting.share)
        return cast(batch)

    def _sources(self) -> tuple[list[Any], Any, Any]:
        trainer: Any = self._host.trainer
        return [feed.loader for feed in self._feeds], trainer.val_dataloaders, trainer.datamodule

    def _make_feed(self, loader: Any, shown: Any, number: int) -> Feed:
        setting = self._setting
        if not is_indexed(loader):
            return StreamFeed(shown, number, setting)
        feed = IndexedFeed(loader, shown, number, setting, may_share_out=self._host.loaders.may_share_out)
        if self._feeds:  # This is a reload.
            return feed
        if (
            feed.order.is_sequential
            and feed.order.is_shared_out
            and setting.shares > 1
            and not hasattr(loader.sampler, "shuffle")
        ):
            log.warning(
                "The training loader has `shuffle=False`, and ExactResume keeps that order on any number of ranks. "
                "Lightning by itself would shuffle it here. Pass `shuffle=True` if you rely on that."
            )
        return feed


def _samples(indices: list[Any]) -> list[Any] | None:
    """With several loaders there is a list for each, or None for a stream."""
    lists = [None if each is None else [_plain(index) for index in each[:]] for each in indices]
    return lists[0] if len(lists) == 1 else lists


def _plain(index: Any) -> Any:
    """A sampler may give numpy's numbers, tensors, lists of indices, or keys of any kind."""
    index = index.tolist() if hasattr(index, "tolist") else index
    if isinstance(index, list | tuple):
        return [_plain(each) for each in index]
    return index if isinstance(index, int) else str(index)
