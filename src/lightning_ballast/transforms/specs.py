"""Turns what a user says of a field, and the statistics of its values, into a `FieldScaler`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_ballast import arguments
from lightning_ballast.errors import ConfigurationError
from lightning_ballast.transforms.modules import FieldScaler

_FIT = "fit"
_KEYS = ("mean", "std", "scale", "dim", "min_std")


@dataclass(frozen=True)
class FieldSpec:
    """How one field is to be scaled. `mean` and `std` are numbers, or "fit" to take them from the data."""

    name: str
    mean: Any = 0.0
    std: Any = 1.0
    dim: int | None = -1
    min_std: float = 0.0

    @classmethod
    def parse(cls, path: str, given: Any) -> "FieldSpec":
        if not isinstance(given, Mapping):
            given = {"mean": _FIT, "std": _FIT} if _is_fit(given) else {"std": given}
        if not given or not set(given) <= set(_KEYS) or {"std", "scale"} <= set(given):
            raise ConfigurationError(
                f"The field {path!r} is given {dict(given)}. Use 'mean', 'std' or 'scale', 'dim' and 'min_std'."
            )
        dim = given.get("dim", -1)
        spec = cls(
            repr(path),
            given.get("mean", 0.0),
            given.get("std", given.get("scale", 1.0)),
            None if dim is None else arguments.whole_number("dim", dim, at_least=-64),
            arguments.number("min_std", given.get("min_std", 0), at_least=0),
        )
        spec._scaler(0.0, 1.0)  # checks what is given now, and not in mid-run
        return spec

    @property
    def needs_data(self) -> bool:
        return _is_fit(self.mean) or _is_fit(self.std)

    def scaler(self, moments: "Moments | None" = None) -> FieldScaler:
        if not self.needs_data:
            return self._scaler(None, None)
        if moments is None or not moments.count:
            raise ConfigurationError(f"The training data has no values of {self.name} to fit. Give its mean and std.")
        if not (moments.mean.isfinite() & moments.std.isfinite()).all():
            raise ConfigurationError(f"{self.name} has a NaN or an infinity in the training data. Clean the data.")
        std = moments.std.clamp(min=self.min_std)
        if _is_fit(self.std) and (constant := (std == 0).nonzero().flatten().tolist()):
            raise ConfigurationError(
                f"The features {constant} of {self.name} are constant in the training data, so their scale is zero. "
                "Set 'min_std' for the field."
            )
        return self._scaler(moments.mean, std)

    def _scaler(self, mean: Any, std: Any) -> FieldScaler:
        mean, std = (found if _is_fit(given) else given for given, found in ((self.mean, mean), (self.std, std)))
        return FieldScaler(mean, std, -1 if self.dim is None else self.dim, name=self.name)


@dataclass(frozen=True)
class Moments:
    """The mean and the variance of each feature, added up in float64 and in any order."""

    count: int
    mean: Tensor
    squares: Tensor
    """The sum of the squared distances from the mean."""

    @classmethod
    def of(cls, values: Tensor, dim: int | None, name: str) -> "Moments":
        """Measures the values. With no `dim`, or no dimension but the batch's, all of them are one feature."""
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
        """The population's standard deviation. What is only rounding counts as zero."""
        std = (self.squares / self.count).sqrt()
        return std.where(~(std <= 1e-12 * self.mean.abs()), 0)


def _is_fit(value: Any) -> bool:
    return isinstance(value, str) and value == _FIT
