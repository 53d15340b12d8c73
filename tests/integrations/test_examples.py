"""The examples for the trainers, and the drill. `examples.py` has the bodies."""

import pytest


def test_the_lightning_classifier(check):
    check("examples.lightning_digits", 1)


def test_lightning_starts_three_ranks_by_itself_and_a_sigterm_to_the_first_pauses_all(check):
    check("examples.lightning_digits", 3)


@pytest.mark.timeout(900)  # the first time, it downloads the model
def test_distilgpt2_is_killed_resumed_bundled_and_loaded(check, long):
    check("examples.finetune_distilgpt2", long)


@pytest.mark.parametrize("name", ["lightning", "trainer"])
def test_the_drill(check, name):
    check("examples.drill", name)
