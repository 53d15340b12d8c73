"""Lines for the person who watches the run."""

import contextlib
import re
import sys

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """Spell out control characters, so that a user's text cannot steer the terminal."""
    return _CONTROL.sub(lambda match: match.group().encode("unicode_escape").decode(), str(text))


def say(message: str) -> None:
    # A closed terminal or pipe must not end training.
    with contextlib.suppress(OSError, ValueError):
        sys.stderr.write(f"pillion: {printable(message)}\n")
        sys.stderr.flush()


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"
    minutes = round(seconds / 60)
    return f"{minutes} min" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02d} min"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")
