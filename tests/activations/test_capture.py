import collections
import os
import resource
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from torch import nn

import pillion
from pillion.store.seal import sealed
from tests.arrays import awkward
from tests.harness import flip_byte, folder_state, frozen, in_child


def lists(path):
    return {name: [value.tolist() for value in values] for name, values in pillion.open_captures(path).items()}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.act = nn.Linear(2, 2), nn.ReLU(inplace=True)
        with torch.no_grad():
            self.first.weight.copy_(torch.eye(2))
            self.first.bias.zero_()

    def forward(self, x):
        with pillion.scope("net"):
            hidden = self.first(x)
            pillion.capture(hidden=hidden)
            pillion.capture({"input": x})
        return self.act(hidden)


X = torch.tensor([1.5, -2.0])
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch has dropped TorchScript")
needs_whole_graph = pytest.mark.xfail(torch.__version__ < "2.7", reason="in torch 2.6, `capture` breaks the graph")


def test_scopes_nest_and_values_come_back_in_call_order(tmp_path):
    with pillion.scope("opened before"), pillion.capturing(tmp_path):
        for number in range(12):
            with pillion.scope("a"), pillion.scope("b"):
                pillion.capture({"x.y": np.array(number)}, z=lambda: np.ones(1))
        pillion.capture(last=np.zeros(1))
    pillion.capture(after=np.zeros(1))
    assert list(lists(tmp_path).items()) == [
        ("opened before/a/b/x.y", list(range(12))),
        ("opened before/a/b/z", [[1.0]] * 12),
        ("opened before/last", [[0.0]]),
    ]


def test_a_function_is_called_only_when_its_full_name_is_wanted(tmp_path):
    def never():
        raise AssertionError

    pillion.capture(off=never)
    with pillion.capturing(tmp_path, include="enc/*", exclude=["*/mask"]):
        pillion.capture(x=never)
        with pillion.scope("enc"):
            pillion.capture(x=lambda: np.ones(1), mask=never)
    assert lists(tmp_path) == {"enc/x": [[1.0]]}


def test_an_output_is_copied_before_an_in_place_relu_changes_it(tmp_path):
    model = Net()
    with pillion.capturing(tmp_path, model=model, exclude=["*input"]):
        model(X).sum().backward()
    assert lists(tmp_path) == {"first": [[1.5, -2.0]], "net/hidden": [[1.5, -2.0]], "act": [[1.5, 0.0]]}
    assert not any(module._forward_hooks for module in model.modules())


@pytest.mark.parametrize("framework", ["torch", "jax", "numpy"])
def test_every_dtype_keeps_its_shape_and_bits(tmp_path, framework):
    arrays = awkward(framework)
    with pillion.capturing(tmp_path):
        pillion.capture(arrays)
    captures = pillion.open_captures(tmp_path)
    assert frozen({name: values[0] for name, values in captures.items()}) == frozen(arrays)
    assert type(captures["bool"][0]) is type(arrays["bool"])
    assert pillion.open_captures(tmp_path, framework="numpy")["bfloat16"][0].dtype.name == "bfloat16"


def test_a_tree_comes_back_as_a_tree(tmp_path):
    Pair = collections.namedtuple("Pair", "left right")
    weight = nn.Parameter(torch.ones(2))
    weight.sum().backward()
    tree = {"pair": Pair(X, None), 0: [weight, 3, "text"]}
    with pillion.capturing(tmp_path):
        pillion.capture(tree=tree)
    (loaded,) = pillion.open_captures(tmp_path)["tree"]
    assert frozen(loaded) == frozen(tree)
    assert loaded["pair"].right is None


def test_what_cannot_be_stored_is_refused_in_a_call_and_left_out_of_an_output(tmp_path):
    class Odd(nn.Module):
        def forward(self, x):
            return x, object()

    model = nn.Sequential(Odd())
    with pillion.capturing(tmp_path, model=model):
        model(X)
        with pytest.raises(pillion.PillionError, match=r"thing\.1 is a object"):
            pillion.capture(thing=(X, object()))
        with pytest.raises(pillion.PillionError, match="needs names"):
            pillion.capture(X)
    assert frozen(pillion.open_captures(tmp_path)["0"][0]) == frozen((X, None))


def test_odd_names_deleted_files_and_a_second_block_overwrite_nothing(tmp_path):
    folder = tmp_path / "deep" / "captures"
    for number, name in enumerate(["/etc", "..", "../../x\n"]):
        with pillion.capturing(folder), pillion.scope(name):
            pillion.capture(x=np.array(number))
    (folder / "0001.capture").unlink()
    before = folder_state(tmp_path)
    with pillion.capturing(folder), pillion.capturing(folder), pillion.capturing(folder / "other"), pillion.scope(".."):
        pillion.capture(x=np.array(3))
    assert before.items() <= folder_state(tmp_path).items()
    assert all(name == "deep" or name.startswith("deep/captures") for name in folder_state(tmp_path))
    assert lists(folder) == {"../x": [1, 3], "../../x\n/x": [2]}
    assert lists(folder / "other") == {"../x": [3]}


def test_threads_have_their_own_scopes(tmp_path):
    with pillion.capturing(tmp_path), pillion.scope("main"):
        thread = threading.Thread(target=lambda: pillion.capture(x=np.array(1)))
        thread.start()
        thread.join()
    assert lists(tmp_path) == {"x": [1]}


def test_an_exception_turns_capture_off_and_keeps_what_was_recorded(tmp_path):
    def fail():
        with pillion.capturing(tmp_path), pillion.scope("a"):
            pillion.capture(x=np.array(1))
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    pillion.capture(x=np.array(2))
    with pillion.capturing(tmp_path):
        pillion.capture(x=np.array(3))
    assert lists(tmp_path) == {"a/x": [1], "x": [3]}


@needs_whole_graph
def test_a_model_that_is_already_compiled_gives_values_and_stays_compiled(tmp_path):
    graphs = []
    model = torch.compile(Net(), fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for name in "ab":
        with pillion.scope(name):
            model(X)
    with pillion.capturing(tmp_path, model=model, include=["first", "*hidden"]):
        model(X)
    assert model(X).tolist() == [1.5, 0.0]
    assert len(graphs) == 1
    assert lists(tmp_path) == {"first": [[1.5, -2.0]], "net/hidden": [[1.5, -2.0]]}


@needs_torchscript
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_model_works_and_never_silently_gives_nothing(tmp_path):
    scripted = torch.jit.script(Net())
    assert scripted(X).tolist() == [1.5, 0.0]
    with pytest.warns(pillion.PillionWarning, match="TorchScript"), pillion.capturing(tmp_path):
        scripted(X)
    with pytest.raises(pillion.PillionError, match="TorchScript"), pillion.capturing(tmp_path, model=scripted):
        pass


def _compile_first(how):
    assert "capture" not in vars(pillion)
    model = torch.jit.script(Net()) if how == "script" else torch.compile(Net(), fullgraph=True, backend="aot_eager")
    return model(X).tolist()


@pytest.mark.parametrize(
    "how", [pytest.param("script", marks=needs_torchscript), pytest.param("compile", marks=needs_whole_graph)]
)
@pytest.mark.usefixtures("only_long")
def test_a_compiler_can_be_the_first_to_use_the_names(how):
    outcome = in_child(_compile_first, how)
    assert outcome.value == [1.5, 0.0], outcome.output


def test_filters_that_match_nothing_list_the_names(tmp_path, capsys):
    with pillion.capturing(tmp_path, include=["hiden"]):
        Net()(X)
    assert "net/hidden" in capsys.readouterr().err


def _killed(path):
    with pillion.capturing(path):
        pillion.capture(x=np.array(1))
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_kill_loses_nothing_and_a_torn_record_is_left_out(tmp_path):
    in_child(_killed, tmp_path)
    with pillion.capturing(tmp_path):
        pillion.capture(x=np.array(2))
        pillion.capture(x=np.array(3))
    data = (tmp_path / "0002.capture").read_bytes()
    for cut in (3, 30):
        (tmp_path / "0002.capture").write_bytes(data[:-cut])
        with pytest.warns(pillion.PillionWarning, match="0002.capture is cut short"):
            assert lists(tmp_path) == {"x": [1, 2]}
    (tmp_path / "0002.capture").unlink()
    with (tmp_path / "0001.capture").open("ab") as file:  # its writer was killed, so a torn end is to be expected
        file.write(b'{"checksum":"')
    assert lists(tmp_path) == {"x": [1]}


def _on_a_full_disk(path):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
    with pytest.raises(pillion.PillionError, match="Free some space"), pillion.capturing(path):
        pillion.capture(small=np.array(1), large=np.zeros(10_000), later=np.array(2))


def test_a_full_disk_is_an_error_that_keeps_the_earlier_values(tmp_path):
    assert in_child(_on_a_full_disk, tmp_path).code == 0
    assert lists(tmp_path) == {"small": [1]}


def test_damage_and_newer_formats_are_named(tmp_path):
    with pillion.capturing(tmp_path):
        pillion.capture(good=np.ones(4), bad=np.ones(4))
    file = tmp_path / "0001.capture"
    flip_byte(file)
    captures = pillion.open_captures(tmp_path)
    assert captures["good"][-1].tolist() == [1.0] * 4
    with pytest.raises(pillion.PillionError, match="checksum of 'bad'"):
        captures["bad"][0]
    with pytest.raises(KeyError, match="Did you mean 'good'"):
        captures["god"]
    flip_byte(file, 90)
    with pytest.raises(pillion.PillionError, match=r"0001\.capture is damaged"):
        pillion.open_captures(tmp_path)
    file.write_bytes(sealed(b'{"format":2}\n'))
    with pytest.raises(pillion.PillionError, match="Upgrade"):
        pillion.open_captures(tmp_path)
    with pytest.raises(pillion.PillionError, match="holds no captures"):
        pillion.open_captures(tmp_path / "absent")


def test_captures_are_read_without_the_framework(tmp_path):
    with pillion.capturing(tmp_path):
        pillion.capture(x=X)
    code = "import sys; sys.modules['torch'] = None; import pillion; print(pillion.open_captures(sys.argv[1])['x'][0])"
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True) == "[ 1.5 -2. ]\n"


def test_values_are_recorded_under_torch_func(tmp_path):
    def loss(x):
        pillion.capture(x=x)
        return x.square().sum()

    with pillion.capturing(tmp_path):
        assert torch.vmap(torch.func.grad(loss))(X[None]).tolist() == [[3, -4]]
    assert lists(tmp_path) == {"x": [[[1.5, -2.0]]]}
