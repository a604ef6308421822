"""What a user may say of a field."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lightning_ballast import arguments
from lightning_ballast.errors import ConfigurationError
from lightning_ballast.transforms.modules import FieldScaler
from lightning_ballast.transforms.moments import Moments

FIT = "fit"
_KEYS = ("mean", "std", "scale", "dim", "min_std")


@dataclass(frozen=True)
class FieldSpec:
    name: str
    mean: Any = 0.0
    std: Any = 1.0
    dim: int | None = -1
    min_std: float = 0.0

    @classmethod
    def parse(cls, path: str, given: Any) -> "FieldSpec":
        if not isinstance(given, Mapping):
            given = {"mean": FIT, "std": FIT} if _is_fit(given) else {"std": given}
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

    def scaler(self, moments: Moments | None = None) -> FieldScaler:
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


def _is_fit(value: Any) -> bool:
    return isinstance(value, str) and value == FIT
