"""Models, plain loops and helpers that the CPU and GPU suites share."""
