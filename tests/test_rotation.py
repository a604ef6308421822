"""What the suite promises of the cases that it keeps without `--full`."""

import itertools
from types import SimpleNamespace

from tests.support.rotation import telling_cases
from tests.support.running import ALL_SETUPS, ENGINES, ZERO

ON_RANKS = ENGINES[1:]


class Case:
    def __init__(self, test, engine, option):
        self.test, self.nodeid = test, f"{test}[{engine}-{option}]"
        self.callspec = SimpleNamespace(params={"engine": engine, "option": option})


def kept(tests, engines, options):
    """For each test of a file, its cases as (engine, option)."""
    chosen = telling_cases([Case(*each) for each in itertools.product(tests, engines, range(options))])
    return [sorted(tuple(case.callspec.params.values()) for case in chosen if case.test == test) for test in tests]


def test_each_family_and_each_option_has_a_case_in_each_test():
    for options in (1, 3, 9):
        for cases in kept("abcd", ON_RANKS, options):
            engines, seen = map(set, zip(*cases, strict=True))
            assert {"ddp", "fsdp1"} <= engines and engines & {"fsdp2", "tp"} and engines & set(ZERO)
            assert seen == set(range(options)) and len(cases) == max(4, options)


def test_engines_that_were_picked_all_stay():
    picked = sorted(set(ON_RANKS) - {"tp"})
    assert [[engine for engine, _ in cases] for cases in kept("ab", picked, 2)] == [picked] * 2


def test_combinations_that_were_picked_all_stay():
    cases = [Case("test", engine, 0) for engine in ON_RANKS] + [Case("test", engine, 1) for engine in ZERO]
    assert telling_cases(cases) == set(cases)


def test_each_engine_has_a_case_in_each_file():
    for tests in ("a", "ab", "abcdefgh"):
        assert {engine for cases in kept(tests, ALL_SETUPS[1:], 1) for engine, _ in cases} == set(ALL_SETUPS[1:])
