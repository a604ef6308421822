"""Lightning removes a checkpoint with fsspec's `rm`, which takes `gpus=[0,1]/a.ckpt` to mean `gpus=1/a.ckpt`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from glob import has_magic
from typing import Any

from lightning.pytorch import Trainer

from lightning_ballast.locations import Url, is_folder, locate, remove_folder
from lightning_ballast.loops.lightning import patches
from lightning_ballast.loops.lightning.loads import has_stock_plugin


def removing_by_name(trainer: Trainer) -> AbstractContextManager[None]:
    def remove(stock: Callable[..., None], filepath: Any) -> None:
        if not (isinstance(url := locate(filepath), Url) and has_magic(url.text) and has_stock_plugin(trainer)):
            stock(filepath)
        elif trainer.is_global_zero and is_folder(url):
            remove_folder(url)
        elif trainer.is_global_zero:
            url.unlink()

    return patches.subscribed(trainer, {patches.REMOVE: remove})
