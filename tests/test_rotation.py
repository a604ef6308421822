"""What the suite promises of the cases that it keeps without `--full`."""

import itertools
from types import SimpleNamespace

from tests.support.rotation import telling_cases
from tests.support.running import ENGINES, ZERO

ON_RANKS = ENGINES[1:]


class Case:
    def __init__(self, test, engine, option):
        self.nodeid = f"{test}[{engine}-{option}]"
        self.callspec = SimpleNamespace(params={"engine": engine, "option": option})


def kept(test, engines, options):
    cases = [Case(test, *pair) for pair in itertools.product(engines, range(options))]
    return sorted(tuple(case.callspec.params.values()) for case in telling_cases(cases))


def test_each_family_and_each_option_has_a_case():
    for options in (1, 3, 9):
        engines, seen = map(set, zip(*(cases := kept("test", ON_RANKS, options)), strict=True))
        assert {"ddp", "fsdp1"} <= engines and engines & {"fsdp2", "tp"} and engines & set(ZERO)
        assert seen == set(range(options)) and len(cases) == max(4, options)


def test_a_few_engines_that_were_picked_all_stay():
    assert [engine for engine, _ in kept("test", ZERO, 2)] == list(ZERO)


def test_the_engines_take_turns_from_test_to_test():
    assert {engine for test in "abcdefghijklmnop" for engine, _ in kept(test, ON_RANKS, 1)} == set(ON_RANKS)
