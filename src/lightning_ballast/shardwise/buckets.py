"""Bounds on the temporary memory of an operation."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from torch import Tensor

BUCKET_ELEMENTS = 2**23
"""32 MiB in fp32."""

_Item = TypeVar("_Item")


def buckets(items: Iterable[_Item], numel: Callable[[_Item], int]) -> Iterator[list[_Item]]:
    """Consecutive items that fit in a bucket together. A larger item is a bucket by itself."""
    bucket: list[_Item] = []
    filled = 0
    for item in items:
        size = numel(item)
        if bucket and filled + size > BUCKET_ELEMENTS:
            yield bucket
            bucket, filled = [], 0
        bucket.append(item)
        filled += size
    if bucket:
        yield bucket


def slices(first: Tensor, second: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Matching views of two tensors of one shape, each of about a bucket at most."""
    if first.numel() <= BUCKET_ELEMENTS:
        yield first, second
        return
    dim = max(range(first.ndim), key=first.size)
    length = max(1, BUCKET_ELEMENTS * first.size(dim) // first.numel())
    yield from zip(first.split(length, dim), second.split(length, dim), strict=True)
