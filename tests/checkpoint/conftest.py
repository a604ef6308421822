import pytest

from tests.support.bucket import new_bucket, s3_server
from tests.support.store import empty_store


@pytest.fixture(scope="session")
def endpoint():
    with s3_server() as address:
        yield address


@pytest.fixture
def bucket(endpoint):
    return new_bucket(endpoint)


@pytest.fixture
def store():
    with empty_store() as empty:
        yield empty
