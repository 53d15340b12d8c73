"""Python's wrappers around a pillion loop, and logging with no loop at all."""

import itertools
import subprocess
import sys

import pytest
from tqdm import tqdm

import pillion
from tests.script.trying import start


def sliced(run):
    for _ in run.epochs(2):
        for _ in itertools.islice(run.batches(range(20)), 7):
            pass


def zipped(run):
    for _ in zip(range(5), run.steps(9), strict=False):
        pass


def counted_for_accumulation(run):
    s = run.track(updates=0)
    for _ in run.epochs(2):
        bar = tqdm(enumerate(run.batches(range(9))), disable=True)
        for index, _ in bar:
            if (index + 1) % 2 == 0:
                s.updates += 1


@pytest.mark.parametrize(
    ("script", "name"), [(sliced, "islice"), (zipped, "zip"), (counted_for_accumulation, "enumerate")]
)
def test_a_wrapper_with_a_count_of_its_own_gets_a_warning_at_once(script, name, path):
    (told,) = start(script, path, pause_at=1).warnings
    assert told.startswith(f"{name}() is wrapped around a pillion loop")


def test_a_count_that_is_only_printed_gets_a_plain_line(path, capsys):
    def script(run):
        for index, _ in enumerate(run.batches(range(9))):
            if index % 5 == 0:
                print(index)

    assert start(script, path).warnings == []
    assert "enumerate() is wrapped" in capsys.readouterr().err


def test_wrappers_that_are_exact_hear_nothing(path, capsys):
    def script(run):
        s = run.track(total=0)
        for number, _ in enumerate(run.steps(3), run.step):
            s.total += number
        for _ in run.epochs(2):
            for a, b in tqdm(run.batches(list(zip(range(4), range(4), strict=True))), disable=True):
                for index, each in enumerate((a, b)):
                    s.total += index * each
            for _unused, each in enumerate(run.batches(itertools.islice(range(9), 3))):
                s.total += each

    assert start(script, path).warnings == []
    assert "wrapped" not in capsys.readouterr().err


def test_many_values_with_no_loop_get_a_warning_at_once(tmp_path):
    (tmp_path / "train.py").write_text(
        "import pillion, sys\n"
        "with pillion.Run('run') as run:\n"
        "    for i in range(500):\n"
        "        run.log(loss=1 / (i + 1))\n"
        "    print('the end', file=sys.stderr)\n"
    )
    said = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, capture_output=True, text=True).stderr
    assert said.count("loss is logged many times outside any pillion loop") == 1
    assert said.index("train.py:4: PillionWarning") < said.index("the end")


def test_where_a_loop_may_follow_the_end_decides(tmp_path):
    def evaluate(run, wrap=float):
        for each in range(50):
            run.log(loss=wrap(each))

    (told,) = start(evaluate, tmp_path / "never").warnings
    assert "logged many times" in told
    assert start(lambda run: evaluate(run, pillion.Mean), tmp_path / "meant").warnings == []
    assert start(lambda run: (evaluate(run), list(run.steps(1)), evaluate(run)), tmp_path / "loops").warnings == []
