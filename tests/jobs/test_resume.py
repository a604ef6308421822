"""Stopped and resumed equals never stopped. A new callback joins these tests with an entry in `CALLBACKS`."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO

import lightning_ballast as lb
from tests.support.faulty import NAN, SPIKE, FaultyNet
from tests.support.plugin import on_ranks
from tests.support.releases import needs
from tests.support.running import ENGINES, ZERO, assert_same, fit, from_all_ranks, full_weights, on_engines

CALLBACKS = {
    "ema-and-adaptive-clip": lambda: [lb.EMA(lb.rules.WarmupDecay(0.9)), lb.GradientClip()],
    "strided-ema-and-zscore-clip": lambda: [
        lb.GradientClip(lb.rules.ZScoreNorm(warmup_steps=4)),
        lb.EMA(0.8, every_n_steps=2, placement="rank0", device="cpu"),
    ],
    "late-ema-and-percentile-clip": lambda: [
        lb.EMA(0.5, start_step=4),
        lb.GradientClip(lb.rules.PercentileNorm(50, window=4)),
    ],
    "everything": lambda: [
        lb.EMA(0.5),
        lb.GradientClip(),
        # At the stop, one has never trained, one is inside a window, one is past it, and one has it ahead.
        lb.LayerFreezer({"*.0.up": 5, "*.0.down": [1, 4], "*.1.up": 2, "*.1.down": [4, 5], "*.1.gain": -1}),
        lb.UnusedParameters(action="raise"),
        lb.NonFiniteGuard(),
        lb.SpikeRollback(1000, snapshot_every=1, confirm_steps=0),
    ],
}
SPECIAL_CASES = {"frozen-group": lambda: [lb.EMA(0.5), lb.LayerFreezer("*.bias")], "exact": lambda: [lb.ExactResume()]}
FAULTS = {"everything": {1: NAN, 3: SPIKE, 5: NAN}}
FORMATS = [(engine, False) for engine in ENGINES] + [(engine, True) for engine in ("fsdp1", "fsdp2", "tp")]
STEPS, STOP = 7, 3


def run(engine, case, folder, *, resume=False, batches=STEPS, strict_loading=True, optimizer="adamw", **options):
    """What a run of 7 steps ends with. One that does not resume leaves a checkpoint of step 3 behind."""
    model = FaultyNet(batches, optimizer=optimizer, faults=FAULTS.get(case))
    callbacks = (CALLBACKS | SPECIAL_CASES)[case]()
    model.strict_loading = strict_loading
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=STOP, save_top_k=0 if resume else -1)
    options = {"max_steps": STEPS, "max_epochs": -1, "num_sanity_val_steps": 1, "val_check_interval": 1, **options}
    ckpt_path = folder / f"step={STOP}.ckpt" if resume else None
    trainer = fit(engine, model, [*callbacks, saver], enable_checkpointing=True, ckpt_path=ckpt_path, **options)
    assert trainer.global_step == STEPS
    return {
        "weights": full_weights(trainer),
        "validation": model.seen["validate"][STOP - STEPS :],
        "state": from_all_ranks([callback.state_dict() for callback in callbacks])[0],
    }


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("engine", "sharded", "case"),
    [(*kind, "everything") for kind in FORMATS]
    + [(engine, False, case) for case in list(CALLBACKS)[:-1] for engine in ("single", "ddp", "fsdp2", "zero3")],
)
@pytest.mark.every_engine
def test_resume_is_exact_to_the_bit(engine, sharded, case, tmp_path):
    uninterrupted = run(engine, case, tmp_path, sharded_checkpoint=sharded)
    assert_same(run(engine, case, tmp_path, resume=True, sharded_checkpoint=sharded), uninterrupted, 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("engine", "options"),
    [
        ("single", {"batches": STOP}),
        ("fsdp2", {"batches": STOP}),
        ("ddp", {"loss_scale": 256}),
        ("ddp", {"precision": "bf16-true"}),
        ("fsdp1", {"precision": "bf16-mixed"}),
        ("zero0", {"precision": "bf16-mixed"}),
        ("zero2", {"loss_scale": 256}),
        ("zero3", {"precision": "bf16-mixed"}),
        ("zero2-offload", {}),
        ("zero3-offload-all", {}),
        ("ddp", {"accumulate_grad_batches": 2, "batches": 2 * STEPS, "val_check_interval": 2}),
        ("zero2", {"accumulate_grad_batches": 2, "batches": 2 * STEPS, "val_check_interval": 2}),
    ],
    ids=str,
)
def test_resume_at_an_epochs_end_in_16_bit_and_with_accumulation(engine, options, tmp_path):
    case = "everything"
    uninterrupted = run(engine, case, tmp_path, **options)
    assert_same(run(engine, case, tmp_path, resume=True, **options), uninterrupted, 0)


class LateWriter(AsyncCheckpointIO):
    """Its thread writes nothing until training is over."""

    def __init__(self):
        super().__init__(TorchCheckpointIO())
        self.over = threading.Event()
        self._executor = ThreadPoolExecutor(1)
        self._executor.submit(self.over.wait, 60)

    def teardown(self):
        self.over.set()
        super().teardown()


@on_engines("single", "ddp")
def test_a_checkpoint_that_is_written_in_the_background_holds_its_own_step(engine, tmp_path):
    uninterrupted = run(engine, "everything", tmp_path, plugins=[LateWriter()])
    assert_same(run(engine, "everything", tmp_path, resume=True), uninterrupted, 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("engine", "sharded"), [kind for kind in FORMATS if kind[0] in ("fsdp1", "fsdp2", "tp")])
def test_resume_with_an_optimizer_that_has_no_state(engine, sharded, tmp_path):
    options = {"optimizer": "stateless", "sharded_checkpoint": sharded}
    uninterrupted = run(engine, "exact", tmp_path, **options)
    resumed = run(engine, "exact", tmp_path, resume=True, **options)
    assert_same(resumed["weights"], uninterrupted["weights"], 0)


@on_engines(*ZERO)
def test_resume_with_a_whole_parameter_group_frozen_for_good(engine, tmp_path):
    uninterrupted = run(engine, "frozen-group", tmp_path)
    assert_same(run(engine, "frozen-group", tmp_path, resume=True), uninterrupted, 0)


@needs("lightning", "2.5.5", "DeepSpeedStrategy's `exclude_frozen_parameters`")
@on_engines(*ZERO)
def test_a_checkpoint_without_frozen_weights_keeps_those_that_are_frozen_for_a_while(engine, tmp_path):
    options = {"strategy_options": {"exclude_frozen_parameters": True}, "strict_loading": False}
    uninterrupted = run(engine, "everything", tmp_path, **options)
    assert_same(run(engine, "everything", tmp_path, resume=True, **options), uninterrupted, 0)
    exported = lb.load_averaged(tmp_path / f"step={2 * STOP}.ckpt")
    assert FaultyNet().state_dict().keys() - exported.keys() == {"net.tokens.shift", "net.blocks.1.gain"}


@pytest.mark.parametrize("case", ["everything"])
@pytest.mark.parametrize(
    ("engine", "sharded"), [("ddp", False), ("fsdp1", False), ("fsdp1", True), ("fsdp2", False), ("fsdp2", True)]
)
def test_state_from_two_ranks_resumes_on_one_and_on_three(engine, sharded, case, tmp_path):
    uninterrupted = on_ranks(2, run, engine, case, tmp_path, sharded_checkpoint=sharded)[0]
    for ranks in (1, 3):
        for resumed in on_ranks(ranks, run, engine, case, tmp_path, resume=True, sharded_checkpoint=sharded):
            assert_same(resumed, uninterrupted, 1e-5)
