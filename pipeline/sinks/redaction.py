"""A sink's URL as it may be shown. Malformed URLs are the ones that get printed, so this parses nothing."""

import re

_PARAMETER = re.compile(r"((?:password|passwd|pwd|secret)\w*\s*=).*", re.IGNORECASE | re.DOTALL)
_SCHEME = re.compile(r"[a-z][a-z0-9+.:-]*:/+", re.IGNORECASE)


def redact(url: str) -> str:
    """The URL with any password replaced by ***."""
    if url.startswith("sqlite:///"):
        return url
    url = _PARAMETER.sub(r"\1***", url)
    scheme = match.group() if (match := _SCHEME.match(url)) else ""
    credentials, at, place = url.removeprefix(scheme).rpartition("@")
    user, colon, _ = credentials.partition(":")
    if colon:
        return f"{scheme}{user}:***@{place}"
    # Some Redis tools take a lone word before the @ for the password.
    return f"{scheme}***@{place}" if at and not scheme.startswith("postgres") else url
