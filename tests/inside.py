"""The only place where tests reach into a live run. A change to the core changes this file, and no test."""

from pathlib import Path

from pillion.run.record import environment


def overlook_this_checkout():
    """Or each of thousands of runs calls git three times, to describe pillion's own repository. Others still count."""
    upwards, root = environment._upwards, Path(__file__).parents[1]
    environment._upwards = lambda start: [each for each in upwards(start) if each != root]


def loop(run):
    return run._attempt.loop


def view(run):
    """What a plugin would be given."""
    return run._attempt.view


def wait_for_saves(run):
    """Returns the checkpoints, once the one in flight has landed."""
    return view(run).checkpoints()


def flush_journal(run):
    view(run).internals.journal.flush()


def has_ended(run):
    return run._attempt.status != "running"


def has_warning_waiting(run):
    """Whether a thread has left one for the next boundary."""
    return bool(run._attempt._notices._waiting)


def signal_received(run):
    return run._attempt.signals.received


def staging_memory(run):
    return run._attempt.saver.staging._memory


def interrupt(run):
    """Ends the attempt as an interrupted notebook cell does, and leaves the run open."""
    run._attempt.close(KeyboardInterrupt())
