"""Removing credentials from URLs before they are shown or stored.

The user information, the query and the fragment of a URL all count as credentials.
"""

import re
from collections.abc import Iterator
from urllib.parse import SplitResult, urlsplit

_SCHEME = r"[a-zA-Z][a-zA-Z0-9+._-]*"
_CHAIN_SEPARATOR = re.compile(rf"::(?=(?:{_SCHEME}::)*{_SCHEME}://)")  # as in zip://a.tar::s3://bucket/b.zip
_LINK = re.compile(r".*?:///*", re.DOTALL)  # up to the authority, which memory:// puts after a third slash
_URL_IN_TEXT = re.compile(r"(?<=://)\S+")
_HIDDEN = "***"


def redact_url(url: str, *, is_verified: bool = False) -> str:
    """Return `url`, which may be an fsspec chain, without credentials. A local path is returned unchanged.

    An unescaped "/", "?" or "#" in a password ends the authority early, so any later "@" may be the true end
    of the credentials, and the text before it is hidden. `is_verified` states that a request for `url` has
    succeeded, which proves that the authority was parsed correctly.
    """
    return "::".join(_redact_link(link, is_verified) for link in _CHAIN_SEPARATOR.split(url))


def redact_urls_in_text(text: str) -> str:
    """Redact each URL in `text`, such as another library's error message. A URL ends at whitespace."""
    return _URL_IN_TEXT.sub(lambda match: redact_url(f"http://{match[0]}").removeprefix("http://"), text)


def has_credentials(url: str) -> bool:
    return redact_url(url) != url


def check_url(url: str) -> None:
    """Raise ValueError if the credentials in `url` break its syntax, and could be sent to another host."""
    if any("@" in location and not _parse_location(location) for location in _iterate_locations(url)):
        raise ValueError(
            f"{redact_url(url)} is not a valid URL. Percent-encode its user name and password with "
            "urllib.parse.quote(text, safe=''), or pass them in storage_options."
        )


def split_query(url: str) -> tuple[str, str]:
    """Split an HTTP URL into the text before its query or fragment, and the remaining text."""
    base = url.partition("#")[0].partition("?")[0]
    return base, url[len(base) :]


def _iterate_locations(url: str) -> Iterator[str]:
    return (link.partition("://")[2] for link in _CHAIN_SEPARATOR.split(url))


def _parse_location(location: str) -> SplitResult | None:
    """Parse the text after a URL's scheme. Return None if its host or port is invalid."""
    try:
        parts = urlsplit(f"//{location}")
        _ = parts.port  # validated on access
    except ValueError:
        return None
    return parts


def _redact_link(link: str, is_verified: bool) -> str:
    if not (match := _LINK.match(link)):
        return link
    prefix, location = match[0], link[match.end() :]
    parts = _parse_location(location)
    base, query = split_query(location)
    if parts and (is_verified or "@" not in parts.path + query or _is_bucket(prefix, parts)):
        return prefix + parts.netloc.rpartition("@")[2] + parts.path
    if "@" in query:
        return prefix + _HIDDEN
    return prefix + (f"{_HIDDEN}@{base.rpartition('@')[2]}" if "@" in base else base)


def _is_bucket(prefix: str, parts: SplitResult) -> bool:
    """Return whether the authority is a bare name in a store, such as in hf://datasets/name@revision."""
    return not re.search(r"(?i)https?:", prefix) and not {":", "@"} & set(parts.netloc)
