"""The one way that names are chosen: by a glob in which `*` crosses `/` and `.`, or by the name itself."""

import fnmatch
from collections.abc import Iterable

from pillion.errors import UsageError


def checked(option: str, patterns: Iterable[str] | str, wanted: str) -> tuple[str, ...]:
    """One pattern may stand without a list. `wanted` tells the user what the option takes."""
    found = tuple(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else (patterns,)
    if not all(isinstance(pattern, str) for pattern in found):
        raise UsageError(f"{option} takes {wanted}, not {patterns!r}.")
    return found


def matches(name: str, patterns: Iterable[str] | str) -> bool:
    """A name such as `acc[0]` matches itself, although as a glob it would not."""
    listed = [patterns] if isinstance(patterns, str) else patterns
    return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for pattern in listed)
