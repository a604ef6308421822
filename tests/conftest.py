from tests.support.plugin import pytest_pyfunc_call, pytest_sessionfinish  # noqa: F401
