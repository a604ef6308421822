"""A handler that was set in C keeps working, wherever Ballast holds back or catches its signal."""

import faulthandler
import signal
from contextlib import contextmanager

import pytest

import lightning_ballast as lb
from lightning_ballast.signals import uninterrupted
from tests.support.models import Ramp
from tests.support.running import at, fit


@contextmanager
def dumping_stacks(folder, number, over=signal.SIG_DFL):
    """Gives a function that counts the dumps."""
    earlier = signal.signal(number, over)
    with (folder / "stacks").open("w") as file:
        faulthandler.register(number, file, all_threads=False, chain=callable(over))
        try:
            yield lambda: (folder / "stacks").read_text().count("most recent call first")
        finally:
            faulthandler.unregister(number)
            signal.signal(number, earlier)


def sending(number, step=1):
    return at("on_train_batch_start", lambda trainer, _: trainer.global_step == step and signal.raise_signal(number))


def test_holding_back_delays_only_pythons_handler(tmp_path):
    heard = []
    with dumping_stacks(tmp_path, signal.SIGUSR1, over=lambda number, _: heard.append(number)) as dumps:
        with uninterrupted():
            signal.raise_signal(signal.SIGUSR1)
            assert (dumps(), heard) == (1, [])
        assert (dumps(), heard) == (1, [signal.SIGUSR1])
        signal.raise_signal(signal.SIGUSR1)
        assert (dumps(), len(heard)) == (2, 2)


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGUSR2])
def test_asking_for_the_stacks_does_not_stop_the_run(number, tmp_path):
    with dumping_stacks(tmp_path, number) as dumps:
        trainer = fit("single", Ramp(), [lb.Preemption(tmp_path), lb.EMA(0.5), sending(number)])
        assert (trainer.global_step, dumps(), lb.latest_checkpoint(tmp_path)) == (4, 1, None)


def test_a_signal_that_is_named_is_taken_and_given_back(tmp_path):
    with dumping_stacks(tmp_path, signal.SIGUSR2) as dumps:
        with pytest.raises(lb.Preempted):
            fit("single", Ramp(), [lb.Preemption(tmp_path, signals="USR2"), sending(signal.SIGUSR2)])
        signal.raise_signal(signal.SIGUSR2)
        assert dumps() == 1


def test_a_dump_that_is_chained_to_a_launchers_handler_comes_at_once(tmp_path):
    heard = []
    with dumping_stacks(tmp_path, signal.SIGUSR2, over=lambda *_: heard.append(dumps())) as dumps:
        with pytest.raises(lb.Preempted):
            fit("single", Ramp(), [lb.Preemption(tmp_path), lb.EMA(0.5), sending(signal.SIGUSR2)])
        assert (heard, dumps()) == ([1], 1)
