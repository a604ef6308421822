"""Tells whether the pieces in a checkpoint's index make up a tensor. No checksum covers such an index."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import product

Box = Sequence[tuple[int, int]]
"""A start and a stop for each dimension."""


def tile(boxes: Sequence[Box], shape: Sequence[int]) -> bool:
    """Whether each element of the shape lies in exactly one box.

    A box counts plus or minus one at each of its corners. Corners that boxes share then cancel, and only a true tiling
    leaves just those of the whole. Unlike a comparison of all pairs, that stays quick with thousands of ranks.
    """
    if any(len(box) != len(shape) or any(start > stop for start, stop in box) for box in boxes):
        return False
    if not math.prod(shape):
        return True
    split = [axis for axis, size in enumerate(shape) if any(tuple(box[axis]) != (0, size) for box in boxes)]
    corners: Counter[tuple[int, ...]] = Counter()
    for box, weight in [([(0, size) for size in shape], -1), *((box, 1) for box in boxes)]:
        for ends in product((0, 1), repeat=len(split)):
            corners[tuple(box[axis][end] for axis, end in zip(split, ends, strict=True))] += weight * (-1) ** sum(ends)
    return not any(corners.values())
