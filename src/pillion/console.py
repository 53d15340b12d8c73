"""Lines for the person who watches the run."""

import contextlib
import re
import sys
from typing import Any

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """Spell out control characters, so that a user's text cannot steer the terminal."""
    return _CONTROL.sub(lambda match: match.group().encode("unicode_escape").decode(), str(text))


def say(message: str) -> None:
    # A closed terminal or pipe must not end training.
    with contextlib.suppress(OSError, ValueError):
        sys.stderr.write(f"pillion: {printable(message)}\n")
        sys.stderr.flush()


def notebook() -> Any:
    """The IPython shell that runs the script, or None."""
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython and hasattr(ipython, "get_ipython") else None


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"
    minutes = round(seconds / 60)
    return f"{minutes} min" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02d} min"


def number(value: float | None) -> str:
    """Four significant digits. From a thousand on, seven or all the whole ones, as in the report.

    >>> number(0.123456), number(12345.678), number(123456.0), number(1e-7), number(None)
    ('0.1235', '12,345.68', '123,456', '1e-07', '-')
    """
    if value is None:
        return "-"
    if not 1000 <= abs(value) < 1e9:
        return f"{value:.4g}"
    return f"{value:,.7g}" if abs(value) < 1e6 else f"{value:,.0f}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")
