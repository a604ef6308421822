"""An S3 server on this machine, which counts what it serves and can fail on cue."""

import itertools
import json
import logging
import os
import subprocess
import sys
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

_NUMBERS = itertools.count()


@dataclass(frozen=True)
class Bucket:
    """It pickles, so the ranks can take it as an argument."""

    endpoint: str
    url: str

    @contextmanager
    def reachable(self):
        """Inside the block, every S3 request of this process goes to the server, with dummy keys."""
        import fsspec
        import s3fs

        environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | {
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
        settings = {
            "endpoint_url": self.endpoint,
            "key": "dummy",
            "secret": "dummy",
            "client_kwargs": {"region_name": "eu-west-1"},
            "config_kwargs": {"retries": {"total_max_attempts": 1}, "proxies": {}},
        }
        with (
            mock.patch.dict(os.environ, environment, clear=True),
            mock.patch.dict(fsspec.config.conf, s3=settings),
            mock.patch.object(s3fs.S3FileSystem, "retries", 1),
        ):
            store = fsspec.filesystem("s3")
            store.invalidate_cache()
            yield store

    def served(self):
        """The method, the path and the size of each answer since the last call."""
        return self._tell()

    def fail(self, method="", path="", *, how):
        """At the next such request the server is "gone" for good, or each such request is "refused"."""
        self._tell(method=method, path=path, how=how)

    def recover(self):
        self._tell(how=None)

    def _tell(self, **fault):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{self.endpoint}/_test", json.dumps(fault).encode()) as answer:
            return json.load(answer)


@contextmanager
def s3_server():
    """Gives its endpoint. It has a process of its own, since ranks are forked."""
    with subprocess.Popen([sys.executable, __file__], stdout=subprocess.PIPE) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


def new_bucket(endpoint):
    bucket = Bucket(endpoint, f"s3://bucket-{next(_NUMBERS)}")
    bucket.recover()
    with bucket.reachable() as store:
        store.mkdir(bucket.url)
    return bucket


def _serve():
    import socket

    from moto.server import create_backend_app
    from werkzeug import Request, Response
    from werkzeug.serving import make_server

    s3, served, fault = create_backend_app("s3"), [], {"how": None}

    @Request.application
    def application(request):
        if request.path == "/_test":
            fault.update(json.loads(request.get_data()))
            answer = json.dumps(served)
            served.clear()
            return Response(answer)
        if fault["how"] and request.method.startswith(fault["method"]) and fault["path"] in request.path:
            if fault["how"] == "refused":
                request.get_data()
                return Response("<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>", 403)
            fault.update(method="", path="")
            request.environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
            return Response()
        response = Response.from_app(s3, request.environ, buffered=True)
        served.append((request.method, request.path, len(response.get_data())))
        return response

    logging.getLogger("werkzeug").disabled = True
    server = make_server("127.0.0.1", 0, application, threaded=True)
    print(server.port, flush=True)
    server.serve_forever()


if __name__ == "__main__":
    _serve()
