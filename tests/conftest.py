from tests.support.plugin import pytest_collection_modifyitems, pytest_pyfunc_call, pytest_sessionfinish  # noqa: F401
