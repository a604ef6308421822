"""The window "manual"."""

import time

import pytest

import lightning_ballast as lb
from tests.callbacks.freezing.tuning import BOTTOM, TOP, Tuned, train, until
from tests.support.faulty import SPIKE
from tests.support.looping import Job
from tests.support.running import (
    assert_close,
    at,
    collectives_added_to_a_step,
    collectives_so_far,
    fit,
    full_weights,
    logged_messages,
    on_engines,
    rank,
)


def in_batch(number, action, hook="on_train_batch_end"):
    return at(hook, lambda _, module: module.batch_number == number and action())


@on_engines()
def test_calls_take_effect_at_the_next_step_and_are_saved(engine, tmp_path):
    def part(**options):
        freezer = lb.LayerFreezer({"net.blocks.*": "manual"}, warmup_steps=2)
        freezer.thaw(TOP)  # In the resume, the checkpoint overrules it.
        callbacks = [
            in_batch(2, lambda: freezer.thaw(BOTTOM), "on_before_backward"),  # in the first half of step 1
            in_batch(5, lambda: freezer.freeze(TOP)),
            at("on_train_batch_end", lambda t, m: m.batch_number == 5 and t.save_checkpoint(tmp_path / "a.ckpt")),
            freezer,
            in_batch(7, lambda: freezer.thaw("net.blocks.*")),
            lb.ExactResume(),
        ]
        return full_weights(fit(engine, Tuned(10), callbacks, accumulate_grad_batches=2, **options))

    expected = train(range(5), accumulate=2, warmup=2, frozen=lambda step: [TOP] * (step == 3) + [BOTTOM] * (step < 2))
    assert_close(part(), expected)
    assert_close(part(ckpt_path=tmp_path / "a.ckpt"), expected)


@pytest.mark.parametrize("comes_first", [True, False])
def test_a_call_at_the_start_of_a_batch_is_in_time_only_before_ballasts_callbacks(comes_first):
    freezer = lb.LayerFreezer({TOP: "manual"})
    call = in_batch(1, lambda: freezer.thaw(TOP), "on_train_batch_start")
    trainer = fit("single", Tuned(3), [call, freezer] if comes_first else [freezer, call])
    assert_close(full_weights(trainer), train(range(3), frozen=until(1 if comes_first else 2, 0)))


@pytest.mark.parametrize("others", ["none", "another"])
@on_engines("ddp", "fsdp1", "fsdp2", "tp", "zero0", "zero1", "zero2", "zero3")
def test_ranks_that_disagree_all_raise_and_no_weight_thaws(engine, others):
    freezer, model = lb.LayerFreezer({TOP: "manual", BOTTOM: "manual"}), Tuned(6)
    call = in_batch(0, lambda: freezer.thaw(TOP) if rank() else others == "another" and freezer.thaw(BOTTOM))
    seen = []
    look = at("on_train_batch_end", lambda trainer, _: seen.append(full_weights(trainer)))
    with pytest.raises(lb.ConfigurationError, match=r"disagree.*net.blocks.\d.gain is thawed only on rank \d of 2"):
        fit(engine, model, [look, freezer, call])
    assert_close(seen[-1], train(range(2), frozen=until(9, 9)))


@on_engines("ddp")
def test_ranks_that_disagree_from_the_start(engine):
    freezer = lb.LayerFreezer({TOP: "manual"})
    if rank() == 0:
        freezer.thaw(TOP)
    with pytest.raises(lb.ConfigurationError, match="thawed only on rank 0 of 2"):
        fit(engine, Tuned(2), [freezer])


@on_engines("ddp", "zero3")
def test_a_late_rank_is_waited_for_and_a_rollback_does_not_undo_a_call(engine):
    freezer = lb.LayerFreezer({TOP: "manual"})
    callbacks = [freezer, lb.SpikeRollback(500, snapshot_every=2, confirm_steps=2)]
    callbacks.append(in_batch(0, lambda: time.sleep(0.3 * rank()) or freezer.thaw(TOP)))
    trainer = fit(engine, Tuned(5, faults={2: SPIKE}), callbacks)
    assert_close(full_weights(trainer), train([3, 4]))


@on_engines("ddp")
def test_an_ordinary_step_has_one_collective(engine):
    def in_a_step(*callbacks):
        counts = []
        fit(engine, Tuned(5), [at("on_train_batch_start", lambda *_: counts.append(collectives_so_far())), *callbacks])
        return counts[4] - counts[3]

    expected = in_a_step() + collectives_added_to_a_step()
    assert in_a_step(lb.LayerFreezer({TOP: "manual"})) == expected
    assert in_a_step(lb.LayerFreezer({TOP: "manual"}), lb.GradientClip(), lb.NonFiniteGuard()) == expected


@on_engines("single", "ddp", "fsdp1")
def test_in_a_loop_across_a_save(engine, tmp_path):
    freezers = [lb.LayerFreezer({"net.blocks": "manual"}) for _ in range(2)]
    first, second = (Job(engine, [freezer], optimizer="sgd") for freezer in freezers)
    with first.loop:
        first.train(1)
        freezers[0].thaw(TOP)
        first.loop.save(tmp_path / "loop")
    with second.loop:
        second.loop.load(tmp_path / "loop")
        second.train(3)
        freezers[1].thaw("net.blocks")
        second.train(4)
    assert_close(second.weights(), train(range(4), frozen=until(1, 3), rate=lambda *_: 0.05))


def test_a_second_fit_goes_on_for_the_same_model_and_starts_afresh_for_another():
    freezer, model, frozen = lb.LayerFreezer({TOP: "manual"}), Tuned(1), []
    for each, more in ((model, [in_batch(0, lambda: freezer.thaw(TOP))]), (model, []), (Tuned(1), [])):
        fit("single", each, [freezer, *more])
        frozen.append(len(freezer.frozen))
    assert frozen == [5, 0, 5]


def test_a_thaw_of_less_than_a_group_warms_the_group_up_with_a_warning():
    freezer = lb.LayerFreezer({TOP: "manual"}, warmup_steps=2)
    freezer.thaw(f"{TOP}.up")
    with logged_messages() as messages:
        fit("single", Tuned(3), [freezer, in_batch(0, lambda: freezer.thaw(TOP))])
    assert sum("share a parameter group" in message for message in messages) == 1


def test_names_that_are_not_manual_are_refused_and_change_nothing():
    with pytest.raises(lb.ConfigurationError, match="no window of the schedule is 'manual'"):
        lb.LayerFreezer({TOP: 3}).thaw(TOP)
    freezer = lb.LayerFreezer({TOP: "manual", BOTTOM: 1})
    freezer.thaw("net.blocs")
    with pytest.raises(lb.ConfigurationError, match=r"Did you mean 'net\.blocks'"):
        fit("single", Tuned(2), [freezer])

    def call():
        with pytest.raises(lb.ConfigurationError, match=r"the window of net\.blocks\.0\..* is not 'manual'"):
            freezer.thaw("net.blocks")

    trainer = fit("single", Tuned(2), [freezer, in_batch(0, call)])
    assert_close(full_weights(trainer), train(range(2), frozen=until(9, 1)))
