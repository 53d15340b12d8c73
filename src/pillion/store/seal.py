"""The one way that JSON gets a checksum: an object's first member is the XXH3-64 of all the bytes after it."""

import re
from typing import Any

from xxhash import xxh3_64_intdigest

from pillion.store import limits

_SEAL = re.compile(rb'\{"checksum":"([0-9a-f]{16})",')


def sealed(text: bytes) -> bytes:
    """`text` is a JSON object with at least one member."""
    rest = text[1:]
    return b'{"checksum":"%016x",%b' % (xxh3_64_intdigest(rest), rest)


def holds(text: bytes) -> bool | None:
    """None where there is no seal. One changed byte can take a seal away, but then the rest is as it was written."""
    seal = _SEAL.match(text)
    return seal and xxh3_64_intdigest(text[seal.end() :]) == int(seal[1], 16)


def opened(text: bytes) -> dict[str, Any] | None:
    """The other members, or None if the object is damaged. One with no seal, as after an edit, is taken as it is."""
    try:
        content = limits.parse_json(text)
    except ValueError:
        return None
    if holds(text) is False or not isinstance(content, dict):
        return None
    content.pop("checksum", None)
    return content


def claimed_format(text: bytes) -> object:
    """Whatever the seal says: a newer format may be sealed in another way, and must not be taken for damage."""
    try:
        return limits.parse_json(text)["format"]
    except (ValueError, TypeError, KeyError):
        return None
