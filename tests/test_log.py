"""Ballast's messages beside a progress bar."""

import sys

from loguru import logger
from tqdm.auto import tqdm

from lightning_ballast import log


def test_a_message_gets_a_line_of_its_own_and_the_bar_comes_back(capsys):
    sink = logger.add(sys.stdout, format="{function}: {message}")
    try:
        with tqdm(total=3, desc="Epoch 0", file=sys.stdout):
            log.warning("A step was skipped.")
            above, below = capsys.readouterr().out.split("\n")
    finally:
        logger.remove(sink)
    *_, wiped, message = above.split("\r")
    assert wiped.isspace()
    assert message == "test_a_message_gets_a_line_of_its_own_and_the_bar_comes_back: A step was skipped."
    assert "Epoch 0" in below
