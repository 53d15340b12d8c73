"""Lightning, the transformers Trainer, Accelerate and Fabric. `cases.py` has the bodies, which `check` runs."""

import pytest

from tests.forking import python

TRAINERS = ["lightning", "trainer"]
ALL = [*TRAINERS, "accelerate", "fabric"]


@pytest.mark.parametrize("name", ALL)
def test_a_kill_at_every_step_changes_no_bit_and_no_curve(check, name):
    check("cases.is_exact", name, 1)


@pytest.mark.parametrize("name", TRAINERS)
def test_a_sigterm_pauses(check, name, long):
    check("cases.pauses_at_a_sigterm", name, 1 if long else 7)


@pytest.mark.parametrize(
    "name",
    [
        "lightning, accumulation and validation within an epoch",
        "lightning, two optimizers",
        "lightning, mixed precision",
        "lightning, stateful callbacks",
        "lightning, a data module that is asked in every other epoch",
        "lightning, a stream",
        "lightning, two loaders and max_steps",
        "trainer, accumulation and evaluation within an epoch",
        "trainer, LoRA and max_steps",
        "trainer, a stream",
        "trainer, a subclass that stops early and loads its best",
        "accelerate, a stream",
    ],
)
def test_other_set_ups_are_exact(check, name, long):
    check("cases.is_exact", name, 1 if long else 6)


@pytest.mark.parametrize(
    "name",
    [
        "lightning, two optimizers and max_steps",
        "lightning, bfloat16",
        "lightning, weight averaging",
        "lightning, a data module that is asked in each epoch",
        "lightning, a stream in workers",
        "lightning, a part of each epoch",
        "pytorch_lightning",
        "trainer, a shuffled stream in workers",
        "accelerate, no workers",
        "accelerate, a seedable sampler",
        "fabric, persistent workers",
    ],
)
def test_rarer_set_ups_are_exact(check, name, long):
    if not long and name != "pytorch_lightning":
        pytest.skip("with --long")
    check("cases.is_exact", name, 1 if long else 8)


@pytest.mark.parametrize("name", [*ALL, "trainer, a stream with a ragged end"])
def test_three_ranks_are_exact(check, name, long):
    if not long and name not in TRAINERS:
        pytest.skip("with --long")
    check("cases.is_exact_on_three_ranks", name, long)


@pytest.mark.parametrize("name", ALL)
def test_a_resume_loads_none_of_the_skipped_samples(check, name, long):
    check("cases.skips_no_sample_by_loading_it", name, 10_000 if long else 20)


@pytest.mark.parametrize("name", TRAINERS)
@pytest.mark.parametrize(
    "case",
    [
        "computes_steps_twice_to_the_same_effect",
        "goes_on_with_a_larger_budget",
        "goes_on_when_a_notebook_calls_it_again",
        "works_with_the_plugins",
        "stops_when_a_plugin_says_so",
        "guards_its_updates",
    ],
)
def test_each_trainer(check, case, name):
    check(f"cases.{case}", name)


@pytest.mark.parametrize(
    "case",
    [
        "leaves_lightning_its_logger_and_checkpoints",
        "journals_what_the_trainer_logs_and_saves_only_the_adapter",
        "prepared_optimizers_have_their_rates_and_counts",
        "warns_of_what_it_cannot_bring_back",
        "warns_of_an_edit_of_the_data_that_has_not_come_back",
        "is_silent_about_a_subset_that_the_next_epoch_draws_anew",
        "warns_of_a_new_optimizer_and_of_a_collators_late_generator",
        "refuses_what_cannot_be_exact",
    ],
)
def test_fit(check, case):
    check(f"cases.{case}")


def test_a_run_imports_none_of_them(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import sys, pillion\n"
        "with pillion.Run(sys.argv[1]) as run:\n"
        "    list(run.batches([1]))\n"
        "print({'lightning', 'pytorch_lightning', 'transformers', 'accelerate'} & sys.modules.keys())"
    )
    assert python(script, tmp_path / "run").stdout == "set()\n"
