"""Failures that the engines have with no callback attached, and that no hook comes early enough to refuse."""

from lightning.pytorch import Trainer


def explain_failure(trainer: Trainer, exception: BaseException) -> None:
    """Adds the cause and the way out to an exception that names neither."""
    engine = trainer.strategy.model
    loading_for_evaluation = trainer.ckpt_path is not None and trainer.state.fn != "fit"
    cannot_load = getattr(engine, "checkpoint_engine", True) is None
    is_zero3 = getattr(trainer.strategy, "zero_stage_3", False)
    fails_to_load = (isinstance(exception, AttributeError) and cannot_load) or "size mismatch" in str(exception)
    if loading_for_evaluation and is_zero3 and fails_to_load:
        exception.add_note(
            "Ballast: outside `fit`, DeepSpeed's ZeRO-3 cannot load a checkpoint folder, with or without callbacks. "
            "Make one file of its average with `ballast export`, and pass that with "
            "`DeepSpeedStrategy(load_full_weights=True)` or to any other strategy."
        )
