"""The pipelines of webdataset and tf.data, which count their passes inside their stages."""

import functools
import random

import pytest
import webdataset as wds
from torch.utils.data import DataLoader

from tests import harness, toys
from tests.data.kinds import assert_exact, attempts, batch, check_exact, over
from tests.data.test_replay import PERSISTENT


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    names = [str(tmp_path_factory.mktemp("shards") / "shard.tar") for _ in range(4)]
    for number, name in enumerate(names):
        with wds.TarWriter(name) as shard:
            for index in (2 * number, 2 * number + 1):
                shard.write({"__key__": str(index), "cls": index})
    return names


def index_of(record):
    return int(record["cls"])


def stages(shards, shuffle):
    source = (wds.SimpleShardList(shards), wds.detshuffle(4, seed=1), wds.split_by_worker, wds.tarfile_to_samples())
    return wds.DataPipeline(*source, shuffle, wds.map(index_of), wds.batched(2, collation_fn=batch))


def counted(shards):
    return stages(shards, wds.detshuffle(4, seed=2))


def in_workers(shards, **options):
    return DataLoader(counted(shards), batch_size=None, **options)


def in_a_web_loader(shards):
    return wds.WebLoader(counted(shards), batch_size=None, **PERSISTENT)


def with_a_generator(shards):
    return stages(shards, wds.shuffle(4, rng=random.Random(0)))


def by_the_clock(shards):
    return stages(shards, wds.shuffle(4))


def resampled(shards, **options):
    source = (wds.ResampledShards(shards, **options), wds.tarfile_to_samples())
    return wds.DataPipeline(*source, wds.map(index_of), wds.batched(2, collation_fn=batch)).with_epoch(4)


@pytest.mark.parametrize(
    "make",
    [
        counted,
        functools.partial(in_workers, num_workers=2),
        functools.partial(in_workers, **PERSISTENT),
        in_a_web_loader,
        with_a_generator,
        functools.partial(resampled, deterministic=True),
    ],
    ids=["alone", "workers", "persistent workers", "WebLoader", "generator", "resampled"],
)
def test_webdataset_is_exact(make, shards, path):
    assert_exact(over(functools.partial(make, shards)), path, [2, 4, 6, 9])


@pytest.mark.parametrize("make", [by_the_clock, resampled])
def test_a_stage_that_is_seeded_by_the_clock_is_named_at_once(make, shards, path):
    [warning] = harness.attempt(over(functools.partial(make, shards)), path, 1).warnings
    assert "cannot be exact: webdataset" in warning and "by the clock" in warning


def over_tf_data(build, read, run, here, seed=0):
    import tensorflow as tf

    tf.random.set_seed(seed)
    pipeline = build(tf)
    model, optimizer = toys.learner()
    run.track(model=model, optimizer=optimizer)
    for epoch in run.epochs(3):
        for indices in run.batches(read(pipeline)):
            toys.update(run, model, optimizer, batch(indices))
            here(run.step)
        here(f"tail {epoch}")
    return model


def shuffled(tf):
    return tf.data.Dataset.range(8).shuffle(8).batch(2).prefetch(2)


def repeated(tf):
    return tf.data.Dataset.range(4).shuffle(4).repeat(2).batch(2)


def augmented(tf):
    return shuffled(tf).map(lambda x: x + tf.random.uniform((), 0, 5, tf.int64))


def as_numpy(pipeline):
    return pipeline.as_numpy_iterator()


def in_a_generator(pipeline):
    for indices in pipeline:
        yield indices.numpy()


def check_tf_data(folder):
    cases = [(shuffled, read) for read in (lambda each: each, as_numpy, in_a_generator, lambda each: each.take(3))]
    cases += [(repeated, as_numpy), (augmented, as_numpy), (augmented, lambda each: each)]
    for number, case in enumerate(cases):
        print("case", number)
        check_exact(functools.partial(over_tf_data, *case), folder / str(number), [2, "tail 0", 4, 7])
    unseeded = functools.partial(over_tf_data, shuffled, as_numpy, seed=None)
    return attempts(folder / "unseeded", (unseeded, 1))[0][1]


def test_tf_data_is_exact_or_says_that_it_has_no_seed(tmp_path):
    """All in one child, since TensorFlow takes seconds to import."""
    outcome = harness.in_child(check_tf_data, tmp_path)
    assert outcome.code == 0, outcome.output
    [warning] = outcome.value
    assert "the tf.data pipeline draws without a seed" in warning
