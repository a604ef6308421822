import pickle

import pytest

import lightning_ballast as lb
from lightning_ballast.redaction import redacted, with_secrets_of


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("sftp://me:hunter2@host:22/run@2", "sftp://me:***@host:22/run@2"),
        ("sftp://me@lab.org:p@ss: w?rd@host/run", "sftp://me@lab.org:***@host/run"),
        ("ftp://me:1234@host", "ftp://me:***@host"),
        ("s3://KEY:abc/de+f@bucket/run", "s3://KEY:***@bucket/run"),
        ("simplecache::smb://me:pw@host/a", "simplecache::smb://me:***@host/a"),
        ("https://host/my run/a.ckpt?sv=1&sig=a/b%3D", "https://host/my run/a.ckpt?***"),
        ("https://me:pw@[::1]:8/a?token=t", "https://me:***@[::1]:8/a?***"),
    ],
)
def test_secrets_are_hidden_in_a_sentence_and_can_be_put_back(url, shown):
    assert redacted(f"Cannot read {url}: it is gone.") == f"Cannot read {shown}: it is gone."
    assert (redacted(shown), with_secrets_of(url, shown)) == (shown, url)
    assert with_secrets_of(url, "sftp://me:***@elsewhere/run") == "sftp://me:***@elsewhere/run"
    assert str(pickle.loads(pickle.dumps(lb.StorageError(url)))) == shown


@pytest.mark.parametrize(
    "text",
    [
        "abfs://container@account/run",
        "hdfs://host:9000/run@2",
        "https://[::1]:8/run@2",
        "zip://a::s3://bucket/run@2",
        "s3://bucket/lr=?,gpus=[0,1]/what?/a.ckpt",
        "Cannot list s3://bucket: access is denied to bob@lab.org",
        "/runs/a:b@c?d=e",
    ],
)
def test_what_is_no_secret_stays(text):
    assert redacted(text) == text
