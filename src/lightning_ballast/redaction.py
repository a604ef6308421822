"""Hides a URL's password and query string. Whatever Ballast says or stores has `***` in their place."""

import os
import re
from urllib.parse import unquote

_HIDDEN = "***"

# A colon may also start a port, or the next link of a chain. People paste passwords with a bare slash or `@` in them.
_PASSWORD = re.compile(r"(://[^/:\[\s]*:)(?!\d*(?:[/\s]|$)|:\w+://)([^/\n]*|[^@\s]*)(?=@)")
# A question mark with no `name=` after it is part of a folder's name. A sentence's punctuation is no part of the query.
_QUERY = re.compile(r"(\?)([\w.%-]+=[^\s'\"]*?)(?=[.,:;)]*(?:[\s'\"]|$))")
_CREDENTIAL = re.compile(r"(^|&)[^=&]*(auth|code|credential|key|pass|pwd|secret|sig|token)[^=&]*=", re.IGNORECASE)
_SECRET_NAME = r"[\w-]{0,40}(?:api_?key|access_?key|private_?key|credential|password|passwd|secret|token)"
_SECRET_VARIABLE = re.compile(rf"{_SECRET_NAME}(?:s|_\w*)?|\w*_(?:key|pass|pwd|auth)", re.IGNORECASE)
_NAMED_SECRET = re.compile(rf"""(\b{_SECRET_NAME}['"]?\s?[=:]\s?['"]?|\bbearer )[^\s'",;&]{{8,}}""", re.IGNORECASE)
_SHORTEST_SECRET = 8
_SERVER = re.compile(r"://[^/?]*")


def redacted(text: str) -> str:
    """Returns a URL, or any text with URLs in it, without their secrets.

    >>> redacted("Cannot read sftp://me:hunter2@host/run, nor https://host/a.ckpt?sig=abc&se=2030.")
    'Cannot read sftp://me:***@host/run, nor https://host/a.ckpt?***.'
    """
    before, marker, rest = text.partition("://")
    return before + _QUERY.sub(rf"\1{_HIDDEN}", _PASSWORD.sub(rf"\1{_HIDDEN}", marker + rest))


def has_credentials(url: str) -> bool:
    """Whether a URL has a password or a token. A user's own may need a harmless query, such as `?id=5`."""
    password, query = _secrets(url)
    return bool(password or _CREDENTIAL.search(query))


def is_redacted(url: str) -> bool:
    return f":{_HIDDEN}@" in url or f"?{_HIDDEN}" in url


def without_secrets_of(url: str, text: str) -> str:
    """Hides the secrets of `url` wherever they stand in `text`. A store's error may quote a token by itself."""
    password, query = _secrets(url)
    secrets = {password, *password.split("/"), *(field.partition("=")[2] for field in query.split("&"))}
    for secret in sorted(filter(None, secrets | set(map(unquote, secrets))), key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", _HIDDEN, redacted(text))
    return text


def without_any_secret(text: str, *urls: str) -> str:
    """Hides what other people's errors may quote: the secrets of URLs and of the environment, and named ones.

    >>> without_any_secret("401 for {'Authorization': 'Bearer hf_abcdefgh', 'api_key': '0123456789'}, token: 7")
    "401 for {'Authorization': 'Bearer ***', 'api_key': '***'}, token: 7"
    """
    secrets = {value for name, value in os.environ.items() if _SECRET_VARIABLE.fullmatch(name)}
    for secret in sorted((each for each in secrets if len(each) >= _SHORTEST_SECRET), key=len, reverse=True):
        text = text.replace(secret, _HIDDEN)
    for url in urls:
        text = without_secrets_of(url, text)
    return _NAMED_SECRET.sub(rf"\1{_HIDDEN}", redacted(text))


def with_secrets_of(url: str, stored: str) -> str:
    """Puts the secrets of `url` back into a redacted URL, if both name the same user on the same server."""
    if _server(url) != _server(stored):
        return stored
    password, query = _secrets(url)
    if password:
        stored = stored.replace(f":{_HIDDEN}@", f":{password}@")
    return stored.replace(f"?{_HIDDEN}", f"?{query}") if query else stored


def _secrets(url: str) -> tuple[str, str]:
    password, query = (pattern.search(url) if "://" in url else None for pattern in (_PASSWORD, _QUERY))
    return password[2] if password else "", query[2] if query else ""


def _server(url: str) -> str:
    found = _SERVER.search(shown := redacted(url))
    return shown[: found.end()] if found else ""
