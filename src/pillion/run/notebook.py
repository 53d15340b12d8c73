"""What differs under IPython."""

import sys
from collections.abc import Callable
from typing import Any


def shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython and hasattr(ipython, "get_ipython") else None


def cell() -> int | None:
    """Changes with each cell that is run."""
    return getattr(shell(), "execution_count", None)


def after_each_cell(callback: Callable[[BaseException | None], None]) -> Callable[[], None]:
    """The callback gets the cell's error, if any. Returns the call that ends this."""
    events, active = shell().events, [True]

    def after(result: Any) -> None:
        if active:
            callback(getattr(result, "error_in_exec", None))
        if not active:
            events.unregister("post_run_cell", after)

    events.register("post_run_cell", after)
    return active.clear
