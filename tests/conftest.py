from tests.support.leaving_out import pytest_terminal_summary  # noqa: F401
from tests.support.plugin import (  # noqa: F401
    pytest_addoption,
    pytest_collection_finish,
    pytest_collection_modifyitems,
    pytest_configure,
    pytest_pyfunc_call,
    pytest_sessionfinish,
)

collect_ignore = ["support"]
"""The search for doctests would import it all, and some of it changes the process that imports it."""
