"""A store in memory that takes a password and a query from its URL, as fsspec's sftp, smb and hdfs do."""

from contextlib import contextmanager
from unittest import mock

import fsspec
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.utils import infer_storage_options

SECRET = "hunter2"


class Store(MemoryFileSystem):
    protocol = "store"
    refused = None
    """No file with this in its name can be written."""

    def __init__(self, secret):
        if secret not in (SECRET, f"token={SECRET}"):
            raise PermissionError(f"Login with {secret} has failed")
        super().__init__()

    @classmethod
    def _strip_protocol(cls, path):
        return infer_storage_options(path)["path"].rstrip("/")

    @staticmethod
    def _get_kwargs_from_urls(path):
        options = infer_storage_options(path)
        return {"secret": options.get("password") or options.get("url_query")}

    def put_file(self, source, key, **options):
        if self.refused and self.refused in key:
            raise ConnectionResetError(f"The session of {SECRET} is over") from OSError(f"PASS {SECRET}")
        super().put_file(source, key, **options)


@contextmanager
def empty_store():
    fsspec.register_implementation("store", Store)
    with mock.patch.multiple(Store, store={}, pseudo_dirs=[""], refused=None):
        yield Store(SECRET)
