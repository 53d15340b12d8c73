"""Lets a command run the user's script in a scratch folder."""

from pillion.run.attempt import Options


def adjust(options: Options) -> Options:
    """The same object in an ordinary run."""
    return options
