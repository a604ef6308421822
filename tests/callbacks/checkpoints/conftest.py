from tests.checkpoint.conftest import bucket, endpoint  # noqa: F401
