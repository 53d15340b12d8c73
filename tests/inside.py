"""The only place where tests reach into a live run. A change to the core changes this file, and no test."""


def _session(run):
    return run._keeper.last().session


def view(run):
    """What a plugin would be given."""
    return _session(run).view


def wait_for_saves(run):
    """Returns the checkpoints, once the one in flight has landed."""
    return view(run).checkpoints()


def flush_journal(run):
    _session(run).journal.flush()


def has_ended(run):
    return _session(run).closed


def has_warning_waiting(run):
    """Whether a thread has left one for the next boundary."""
    return bool(_session(run)._notices)


def signal_received(run):
    return run._keeper.last().signals.received


def staging_memory(run):
    return run._keeper.last().phases.saver.checkpointer._staging._memory
