"""Each example, killed at random lines of random steps, ends bit-identical to the same script without pillion."""

import itertools
import random
import runpy
import signal
import sys
from pathlib import Path

import jax
import pytest

import pillion
from tests.forking import forking
from tests.harness import PlainRun, frozen, history_of, in_child, sigkill

EXAMPLES = Path(__file__).parents[2] / "examples"


class StandIn(PlainRun):
    def __init__(self, path, **_):
        super().__init__()
        self.path = Path(path)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass


def execute(name, flags):
    sys.argv = [name, *map(str, flags)]
    # Each start would compile the same functions again.
    jax.config.update("jax_compilation_cache_dir", str(flags[flags.index("--folder") + 1].parent / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    return runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def plainly(name, flags, state_of):
    pillion.Run = StandIn
    script = execute(name, flags)
    return frozen(state_of(script)), dict(script["run"].history)


def with_pillion(name, flags, state_of, step=None, lines=0):
    """Dies so many lines after that step's `run.log`, whatever the threads that save and journal are at."""
    countdown, log = itertools.count(lines, -1), pillion.Run.log

    def log_and_count_down(run, **metrics):
        log(run, **metrics)
        if run.step == step:
            sys._getframe(1).f_trace = lambda *_: None if next(countdown) else sigkill(run)
            sys.settrace(lambda *_: None)

    pillion.Run.log = log_and_count_down
    return frozen(state_of(execute(name, flags)))


def assert_survives(name, flags, state_of, folder, **options):
    forking(compare, name, flags, state_of, folder, **options)
    return pillion.open(folder / "run")


def compare(name, flags, state_of, folder, *, steps, kills):
    plain = in_child(plainly, name, [*flags, "--folder", folder / "plain"], state_of)
    assert plain.code == 0, plain.output
    state, history = plain.value

    flags, chance = [*flags, "--folder", folder / "run", "--save-every", 2], random.Random(name)
    # By step 5 the save of step 4 has waited for that of step 2, so each later start really is a resume.
    for step in sorted(chance.sample(range(5, steps - 2), kills)):
        killed = in_child(with_pillion, name, flags, state_of, step, chance.randrange(12))
        assert (killed.code, killed.warnings) == (-signal.SIGKILL, []), killed.output
    last = in_child(with_pillion, name, flags, state_of)

    assert (last.code, last.warnings) == (0, []), last.output
    assert "pillion: resumed" in last.output
    assert last.value == state
    assert history_of(folder / "run", history) == history


def transformer_state(script):
    return [each for each in jax.tree.leaves(vars(script["s"])) if isinstance(each, jax.Array)], script["written"]


def test_the_character_transformer(tmp_path):
    flags = ["--steps", 40, "--width", 16, "--layers", 1, "--context", 16, "--score-every", 10]
    run = assert_survives("char_transformer.py", flags, transformer_state, tmp_path, steps=40, kills=2)
    scores = run.metric("val_loss").values
    assert scores[-1] < scores[0]


def lora_state(script):
    adapters = {name: each for name, each in script["model"].named_parameters() if each.requires_grad}
    return adapters, script["optimizer"], script["scheduler"].get_last_lr()


@pytest.mark.timeout(900)  # the first time, it downloads the model
@pytest.mark.usefixtures("only_long")
def test_lora_fine_tuning(tmp_path):
    flags = ["--steps", 9, "--context", 8, "--batch-size", 1]
    run = assert_survives("lora.py", flags, lora_state, tmp_path, steps=9, kills=2, imports=["peft"])
    saved = run.load("model", framework="numpy")
    assert len(saved) == 12 and all("lora_" in name and array.any() for name, array in saved.items())
    assert (run.path / "adapter" / "adapter_model.safetensors").is_file()


def gan_state(script):
    return [script[name] for name in ("generator", "critic", "generator_optimizer", "critic_optimizer", "pictures")]


def test_the_gan(tmp_path):
    flags = ["--epochs", 4, "--batch-size", 256, "--width", 16]
    run = assert_survives("gan.py", flags, gan_state, tmp_path, steps=28, kills=4, imports=["sklearn.datasets"])
    assert run.metric("distance").steps.tolist() == [7, 14, 21, 28]


def ppo_state(script):
    return script["agent"], script["optimizer"], script["s"].observation, script["s"].lengths


def test_ppo(tmp_path):
    flags = ["--steps", 20, "--envs", 4, "--rollout", 64]
    run = assert_survives("ppo.py", flags, ppo_state, tmp_path, steps=20, kills=4, imports=["gymnasium"])
    lengths = run.metric("episode_length").values
    assert lengths[-1] > 2 * lengths[0]
