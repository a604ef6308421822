"""Plain modules for scaling inputs and decoding outputs. They need no Trainer."""

from lightning_ballast.transforms.modules import BatchScaler, FieldScaler, OneHotDecoder

__all__ = ["BatchScaler", "FieldScaler", "OneHotDecoder"]
