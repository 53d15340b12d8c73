"""Runs written event by event through the real journal, where a test has to choose the times or the size."""

from pillion.events import Metrics, Start
from pillion.store.folder import RunFolder
from pillion.store.journal import Journal

HOSTILE = [
    "</script><img src=x onerror=window.hacked=1>",
    "<!--<script>",
    "=1+1",
    "[red]",
    "[/bold]",
    "../x",
    "\x1b[2J\x1b]0;title\x07",
    "{{script}}",
    "__proto__",
    'a,"b"\nc',
    "損失",
]


def _fail(error):
    raise error


class Written:
    """One attempt. `parent` is what an earlier one's `resume_point` returned."""

    def __init__(self, path, parent=None, *, config=None, time=1000.0):
        self.folder = RunFolder(path)
        if not self.folder.holds_run():
            self.folder.path.mkdir(parents=True)
            self.folder.create(config or {}, None)
        self.number = self.folder.claim_attempt()
        self.path = self.folder.journal(self.number)
        self.journal = Journal(self.path, _fail)
        step, place = parent or (0, None)
        self.add(Start(step=step, time=time, attempt=self.number, parent=place, config=config or {}, code=""))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.journal.close()

    def add(self, *events):
        for event in events:
            self.journal.append(event)

    def log(self, step, time=1000.0, **values):
        self.add(Metrics(step=step, time=time, values=values))

    def resume_point(self, step):
        mark = self.journal.mark()
        self.journal.flush()
        return step, {"checkpoint": "", "attempt": self.number, "event": mark.event, "offset": mark.offset}


def replace_bytes(path, old, new):
    data = path.read_bytes()
    assert data.count(old) == 1
    path.write_bytes(data.replace(old, new))
