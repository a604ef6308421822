"""Another number of ranks, micro-batch size, accumulation or engine gives the same run, up to rounding."""

import random
from functools import partial

import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader

import lightning_ballast as lb
from tests.callbacks.resume.running import run, saving
from tests.support import plain_recovery
from tests.support.models import Net
from tests.support.plugin import on_ranks
from tests.support.releases import as_cases
from tests.support.running import (
    ENGINES,
    assert_close,
    at,
    fit,
    from_all_ranks,
    full_weights,
    logged_messages,
    make_trainer,
    on_engines,
    rank,
    saved_average,
)
from tests.support.shuffled import LOADERS, ROWS, STREAMS, Job, Rows, shuffled


def samples_by_step(model):
    """Each row with its augmentation, over all ranks."""
    steps = {}
    for history in from_all_ranks(model.history):
        for batch in history:
            steps.setdefault(batch["step"], set()).update(zip(batch["rows"], map(tuple, batch["noise"]), strict=True))
    return steps


def two_even_loaders(size, *_):
    """Each length is a multiple of the global batch. Lightning splits a short last step by the ranks."""
    return {"long": shuffled(size), "short": shuffled(size, rows=12)}


def part(engine, loader, size, accumulate, dropout, folder, stop=None, start=None):
    """A run that saves at the step `stop`, or that goes on from the step `start`."""
    saver = at("on_train_batch_end", lambda t, _: t.global_step == stop and t.save_checkpoint(folder / f"{stop}.ckpt"))
    model = Job(
        (LOADERS | {"two-even-loaders": two_even_loaders})[loader], size, dropout, plateau=False, batch_norm=False
    )
    path = None if start is None else folder / f"{start}.ckpt"
    outcome = run(engine, model, [saver], path, accumulate_grad_batches=accumulate, max_epochs=3)
    return outcome.weights, samples_by_step(model), model.epochs


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.exhaustive] * (n >= 5)) for n in range(12)])
def test_any_stop_loader_and_split_of_the_global_batch(seed, tmp_path):
    choose = random.Random(seed).choice
    loader = choose(
        ["shuffled", "workers", "own-generator", "torchdata", "weighted", "custom-sampler", "two-even-loaders"]
    )
    splits = [
        (ranks, size, 6 // (ranks * size)) for ranks in (1, 2, 3) for size in (1, 2, 3) if 6 % (ranks * size) == 0
    ]
    (first, second), stop = (choose(splits), choose(splits)), choose(range(1, 11))
    dropout = 0.25 * (first[1] == second[1])

    def on(ranks, size, accumulate, **when):
        if ranks == 1:
            return part("single", loader, size, accumulate, dropout, tmp_path, **when)
        return on_ranks(
            ranks, partial(part, **when), choose(["ddp", "fsdp1", "zero2"]), loader, size, accumulate, dropout, tmp_path
        )[0]

    (weights, samples, epochs), (resumed, rest, later_epochs) = on(*first, stop=stop), on(*second, start=stop)
    assert rest == {step: seen for step, seen in samples.items() if step >= stop}
    assert_close(resumed, weights)
    for ours, theirs in zip(reversed(later_epochs), reversed(epochs), strict=False):
        assert ours["rows"] == theirs["rows"]
        assert (ours["error"], ours["loss_epoch"]) == pytest.approx((theirs["error"], theirs["loss_epoch"]), rel=1e-4)


@on_engines()
def test_the_run_equals_the_plain_loop_on_its_global_batches(engine):
    model = Job(dropout=0, plateau=False, batch_norm=False, size=4 if engine in ("single", "tp") else 2)
    with logged_messages() as messages:
        weights = run(engine, model, accumulate_grad_batches=2, max_epochs=2).weights
    plain = Job()
    optimizer = torch.optim.AdamW(plain.parameters(), 0.01, eps=1e-4)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5, 7], 0.5)
    steps = samples_by_step(model)
    for step in range(6):
        inputs = torch.stack(
            [torch.arange(5.0).add(row).sin() + torch.tensor([*noise, 0, 0]) for row, noise in steps[step]]
        )
        optimizer.zero_grad()
        F.mse_loss(plain.blocks(1.1 * inputs), inputs.flip(1)).backward()
        optimizer.step()
        scheduler.step()
    assert_close(weights, {name: value.detach() for name, value in plain.named_parameters()})
    assert [epoch["rows"] for epoch in model.epochs] == [sorted([*range(ROWS)] * (1 + (engine == "tp")))] * 2
    assert steps[0] != steps[3]
    assert not [message for message in messages if "divided" in message]
    drawn = from_all_ranks([batch["drawn"] for batch in model.history])
    assert len({number for own in drawn for three in own for number in three}) == 36 * (
        1 if engine == "tp" else len(drawn)
    )


@pytest.mark.parametrize(("size", "accumulate"), [(5, 1), (2, 2), (1, 1)])
@on_engines("single", "ddp", "zero2")
def test_with_another_global_batch_the_epoch_has_each_sample_once(engine, size, accumulate, tmp_path):
    first = run(engine, Job(size=3), [saving(tmp_path, "on_train_batch_end")], max_steps=2).model
    with logged_messages() as messages:
        path = tmp_path / "on_train_batch_end-02.ckpt"
        rest = run(engine, Job(size=size), [], path, accumulate_grad_batches=accumulate, max_epochs=1).model
    histories = from_all_ranks(first.history + rest.history)
    assert sorted(row for history in histories for batch in history for row in batch["rows"]) == [*range(ROWS)]
    assert sum("global batch has changed" in message for message in messages) == (rank() == 0)


@pytest.mark.parametrize(("loader", "rows", "dropped"), [("uneven", 22, 0), ("drop-last", 27, 1)])
def test_an_uneven_epoch_has_each_sample_once_on_other_ranks(loader, rows, dropped, tmp_path):
    _, first, _ = on_ranks(2, partial(part, stop=2), "ddp", loader, 3, 1, 0, tmp_path)[0]
    _, rest, _ = part("single", loader, 2, 3, 0, tmp_path, start=2)
    seen = [row for step in (first[0], first[1], *(rest[n] for n in range(2, -(-rows // 6)))) for row, _ in step]
    assert len(seen) == len(set(seen)) == rows - dropped
    assert rest[2] == first[2]


def test_of_what_it_skips_a_resume_loads_only_the_last_batch_to_check_it(tmp_path):
    first = run("single", Job(), [saving(tmp_path, "on_train_batch_end")], max_steps=9).model
    rows = Rows()
    model = Job(lambda size, *_: DataLoader(rows, size, shuffle=True))
    run("single", model, [], tmp_path / "on_train_batch_end-09.ckpt", max_epochs=1)
    assert rows.loaded == [row for batch in first.history[-1:] + model.history for row in batch["rows"]]
    assert len(rows.loaded) == 8


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ("shuffled", "uneven", "had 24 samples, and now has 22"),
        ("torchdata-stream", "torchdata-stream", "a stream that 1 ranks have read, and there are now 2"),
        ("shuffled", "two-loaders", "had 1 training loaders, and now has 2"),
    ],
    ids=["length", "stream", "count"],
)
def test_data_that_does_not_fit_is_an_error_with_a_way_on(before, after, cause, tmp_path):
    run("single", Job((LOADERS | STREAMS)[before]), [saving(tmp_path, "on_train_batch_end")], max_steps=3)
    on_ranks(2, go_on_with_other_data, "ddp", after, cause, tmp_path / "on_train_batch_end-03.ckpt")


def go_on_with_other_data(engine, loader, cause, path):
    after = (LOADERS | STREAMS)[loader]
    with pytest.raises(lb.CheckpointError, match=f"{cause}.*strict=False"):
        run(engine, Job(after), [], path)
    with logged_messages() as messages:
        model = run(engine, Job(after), [], path, resume=lb.ExactResume(strict=False), max_steps=5).model
    assert [batch["step"] for batch in model.history] == [3, 4]
    assert sum(cause in message for message in messages) == (rank() == 0)


FORMATS = {
    **{engine: (engine, {}) for engine in ENGINES},
    **{f"{engine}-folder": (engine, {"sharded_checkpoint": True}) for engine in ("fsdp1", "fsdp2", "tp")},
    **{engine: (engine, {}) for engine in ("zero2-round-robin", "zero2-aligned", "zero3-small-groups")},
}
SCHEDULE = {"net.blocks.0.up": 1, "net.blocks.1": [1, 1], "net.blocks.0.gain": 4}


def frozen(step):
    return ["net.blocks.0.up"] * (step < 1) + ["net.blocks.1"] * (step == 1) + ["net.blocks.0.gain"] * (step < 4)


def write(name, path, with_the_callback=True):
    engine, options = FORMATS[name]
    saver = at("on_train_batch_end", lambda trainer, _: trainer.global_step == 3 and trainer.save_checkpoint(path))
    callbacks = [lb.EMA(0.5), lb.GradientClip(), lb.LayerFreezer(SCHEDULE), saver]
    if engine != "single" or rank() == 0:
        fit(engine, Net(6), [lb.ExactResume()] * with_the_callback + callbacks, max_steps=3, **options)
    from_all_ranks(None)


def go_on(engine, path, **options):
    """Tied and frozen weights, uneven shards, two groups, and parameters that have taken 0, 2 and 3 steps."""
    callbacks = [lb.ExactResume(), ema := lb.EMA(0.5), lb.GradientClip(), lb.LayerFreezer(SCHEDULE)]
    with logged_messages() as messages:
        trainer = fit(engine, Net(6), callbacks, ckpt_path=path, **options)
    expected = plain_recovery.train(6, frozen=frozen, clip=True)
    assert_close(full_weights(trainer), expected.weights)
    assert_close(trainer.lightning_module.seen["validate"][-1], expected.output(averaged=True))
    assert ema.num_updates == 6
    return messages


@pytest.fixture(scope="module")
def checkpoints_by_format():
    return {}


@pytest.fixture
def checkpoint(written_by, checkpoints_by_format, tmp_path_factory):
    if written_by not in checkpoints_by_format:
        on_ranks(2, write, written_by, path := tmp_path_factory.mktemp(written_by) / "three.ckpt")
        checkpoints_by_format[written_by] = path
    return checkpoints_by_format[written_by]


def format_case(name, *values, is_usual):
    return pytest.param(*values, marks=[*as_cases([name])[0].marks, *[pytest.mark.exhaustive] * (not is_usual)])


def moves():
    """One loader takes what any reader gives. So a format usually meets its own engine, and one other in turn."""
    engines = ENGINES[1:]
    for number, name in enumerate(FORMATS):
        usual = {name.partition("-")[0], engines[(3 * number + 1) % len(engines)]}
        for engine in engines:
            yield format_case(name, engine, name, is_usual=engine in usual)


@pytest.mark.ranks(2)
@pytest.mark.every_engine
@pytest.mark.parametrize(("engine", "written_by"), list(moves()))
def test_every_format_goes_on_under_every_engine(engine, checkpoint):
    go_on(engine, checkpoint)


LIKE_ANOTHER = ("fsdp1", "tp", "fsdp2-folder", "zero2", "zero2-aligned", "zero3")
"""Each of these formats has its reader in common with one that a usual run takes."""


@pytest.mark.parametrize(
    "written_by", [format_case(name, name, is_usual=name not in LIKE_ANOTHER) for name in FORMATS if name != "single"]
)
def test_and_on_one_device_and_three_ranks_when_written_without_the_callback(written_by, tmp_path):
    on_ranks(2, write, written_by, tmp_path / "three.ckpt", False)
    assert any("position in the data is unknown" in message for message in go_on("single", tmp_path / "three.ckpt"))
    on_ranks(3, go_on, written_by[:5] if written_by.startswith("zero") else "zero1", tmp_path / "three.ckpt")


@pytest.mark.parametrize("written_by", ["zero0", "zero1", "zero1-fp32-accumulation", "zero3"])
@on_engines("ddp", "zero2")
def test_masters_arrive_in_full_precision(engine, written_by, tmp_path):
    masters, arrived = lb.EMA(0), lb.EMA(0)
    trainer = fit(written_by, Net(2), [lb.ExactResume(), masters], precision="bf16-mixed")
    trainer.save_checkpoint(tmp_path / "half.ckpt")
    fit(engine, Net(2), [lb.ExactResume()], ckpt_path=tmp_path / "half.ckpt", max_epochs=2, max_steps=2)
    moved = fit(engine, Net(2), [lb.ExactResume(), arrived], ckpt_path=tmp_path / "half.ckpt", max_steps=2)
    weights = full_weights(moved)
    expected = {name: value for name, value in saved_average(masters).items() if name in weights}
    assert_close({name: weights[name] for name in expected}, expected, 1e-7)


@pytest.mark.parametrize(("before", "after"), [("zero2", "ddp"), ("ddp", "zero3"), ("fsdp1", "ddp")])
@on_engines("ddp")
def test_the_loss_scale_moves(engine, before, after, tmp_path):
    fit(before, Net(2), [lb.ExactResume()], loss_scale=64).save_checkpoint(tmp_path / "scaled.ckpt")
    scales = []

    class Looking(lb.StepCallback):
        def before_update(self, step):
            scales.append(step.adapter.loss_scale())

    fit(after, Net(2), [lb.ExactResume(), Looking()], loss_scale=4, max_epochs=2, ckpt_path=tmp_path / "scaled.ckpt")
    assert scales == [64, 64]


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
@on_engines("zero3", "fsdp2")
def test_a_zero_3_folder_is_evaluated(engine, stage, tmp_path):
    trained = Net(3)
    fit("zero3", trained, [lb.EMA(0.5)]).save_checkpoint(tmp_path / "zero3.ckpt")
    model = Net()
    getattr(make_trainer(engine, [lb.ExactResume(), lb.EMA(0.5)]), stage)(model, ckpt_path=tmp_path / "zero3.ckpt")
    assert_close(model.seen[stage], trained.seen["validate"])


def add_a_layer(model):
    torch.manual_seed(0)  # DDP gives all ranks the first one's values.
    model.more = torch.nn.Linear(1, 1).requires_grad_(False)


def resize_a_buffer(model):
    model.net.tokens.level = torch.zeros(4)


def regroup(model):
    model.configure_optimizers = lambda: torch.optim.AdamW(model.net.blocks.parameters())


@pytest.mark.parametrize(
    ("change", "message"),
    [(add_a_layer, "it lacks more.weight"), (resize_a_buffer, r"level has the shape \(3,\)"), (regroup, "groups of")],
    ids=["key", "shape", "groups"],
)
@on_engines("ddp")
def test_a_move_that_does_not_fit_is_refused_before_anything_changes(engine, change, message, tmp_path):
    fit("zero2", Net(2)).save_checkpoint(tmp_path / "zero2.ckpt")
    change(model := Net(2))
    before = {name: value.clone() for name, value in model.state_dict().items()}
    with pytest.raises(lb.CheckpointError, match=message):
        fit(engine, model, [lb.ExactResume()], ckpt_path=tmp_path / "zero2.ckpt")
    assert_close(dict(model.state_dict()), before, 0)
