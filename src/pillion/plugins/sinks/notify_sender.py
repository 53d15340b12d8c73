"""The process that sends one message for `Notify`. On a thread, a client could hang, or draw from `random`."""

import json
import signal
import sys


def send() -> bool:
    job = json.load(sys.stdin)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(job["patience"])  # ends this process, whether or not the run is still there to do it
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):  # a scheduler signals the whole job
        signal.signal(number, signal.SIG_IGN)
    import apprise

    # Declared as text, it is escaped for the services that take markup.
    return bool(apprise.Apprise(job["urls"]).notify(**job["message"], body_format=apprise.NotifyFormat.TEXT))


if __name__ == "__main__":
    sys.exit(not send())
