from pillion.history.outline import Outline
from pillion.store import index
from pillion.store.folder import RunFolder
from tests.history.written import Written


def test_reading_every_metric_does_not_search_the_names_once_for_each(path, monkeypatch):
    searches = []

    class Names(list):
        def __iter__(self):
            searches.append(self)
            return super().__iter__()

        def __contains__(self, name):
            return name in iter(self)

    names = [f"layer{number}" for number in range(100)]
    monkeypatch.setattr(index, "BLOCK_BYTES", 4000)
    with Written(path) as attempt:
        for step in range(1, 11):  # in two orders, so that a name has two columns in a block
            attempt.log(step, **{name: step * int(name[5:]) for name in names[:: (-1) ** step]})
    outline = Outline(RunFolder(path))
    for block in outline.columns(1)._blocks:
        block.groups = [group._replace(names=Names(group.names)) for group in block.groups]
    for number, name in enumerate(names):
        assert list(zip(*outline.series(name), strict=True)) == [(step, step * number) for step in range(1, 11)]
    assert len(searches) < len(names)
