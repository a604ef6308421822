"""The mean and the variance of each feature, added up in float64 and in any order."""

from dataclasses import dataclass

from torch import Tensor

from lightning_ballast.errors import ConfigurationError


@dataclass(frozen=True)
class Moments:
    count: int
    mean: Tensor
    squares: Tensor
    """The sum of the squared distances from the mean."""

    @classmethod
    def of(cls, values: Tensor, dim: int | None, name: str) -> "Moments":
        """With no `dim`, or no dimension but the batch's, all values are one feature."""
        wide = values.detach().cpu().double()  # In two steps, since MPS refuses the cast.
        if dim is None or wide.ndim < 2:
            rows = wide.reshape(-1, 1)
        elif -wide.ndim <= dim < wide.ndim:
            rows = wide.movedim(dim, -1).reshape(-1, wide.shape[dim])
        else:
            raise ConfigurationError(f"{name} has the shape {tuple(wide.shape)}, with no `dim` {dim}. Set another.")
        mean = rows.sum(0) / max(len(rows), 1)
        return cls(len(rows), mean, (rows - mean).square().sum(0))

    def merged(self, other: "Moments", name: str) -> "Moments":
        if self.mean.shape != other.mean.shape:
            raise ConfigurationError(
                f"{name} has {len(self.mean)} features in one batch and {len(other.mean)} in another. "
                "Set `dim` to the dimension of the features, or to None."
            )
        count, gap = self.count + other.count, other.mean - self.mean
        share = other.count / max(count, 1)
        return Moments(count, self.mean + share * gap, self.squares + other.squares + gap.square() * self.count * share)

    @property
    def std(self) -> Tensor:
        """Of the population. What is only rounding counts as zero."""
        std = (self.squares / self.count).sqrt()
        return std.where(~(std <= 1e-12 * self.mean.abs()), 0)
