"""Save state in one run, and restore it in the next."""

import pytest

import pillion
from tests.harness import PlainRun, frozen, seed_everything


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


def assert_exact_after_pauses(script, path, places, **options):
    """Like `harness.assert_exact`, but in this process. After a pause no step is computed twice."""
    seed_everything()
    expected = frozen(script(PlainRun(), lambda _: None))
    for place in places:
        seed_everything()
        with pytest.raises(pillion.Paused), pillion.Run(path, **options) as run:
            script(run, lambda label: label == place and run.pause())  # noqa: B023
    seed_everything()
    with pillion.Run(path, **options) as run:
        assert frozen(script(run, lambda _: None)) == expected
