"""Save state in one run, and restore it in the next."""

import pillion


def save(path, change=lambda s: None, **things):
    with pillion.Run(path, defaults=False) as run:
        s = run.track(**things)
        change(s)
        list(run.steps(0))


def restore(path, **things):
    with pillion.Run(path, defaults=False) as run:
        s = run.track(**things)
        list(run.steps(0))
    return s
