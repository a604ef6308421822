"""The code behind `ci/benchmarks` and `ci/endurance`."""
