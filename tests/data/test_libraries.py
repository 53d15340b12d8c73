"""torchdata, Hugging Face datasets, Grain and Accelerate, as people use them."""

import functools
import itertools
import json

import numpy as np
import torch
from torch.utils.data import DataLoader

from tests import harness, toys
from tests.data.kinds import Buffered, Samples, batch, check_exact, over
from tests.data.test_replay import PERSISTENT, Cursor, Forgetful, Pending
from tests.forking import forking


def check_all(cases, folder):
    for name, script in cases.items():
        print("checking", name, flush=True)
        check_exact(script, folder / name, [4, 7])


def stateful(make_dataset, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(make_dataset(), **{"batch_size": 2, **options})


def with_stateful_sampler():
    from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

    return stateful(toys.Noisy, sampler=StatefulDistributedSampler(toys.Noisy(), num_replicas=1, rank=0))


class PendingStream(Pending, torch.utils.data.IterableDataset):
    pass


class ForgetfulStream(Forgetful, torch.utils.data.IterableDataset):
    pass


def pulls_by_hand(run, here):
    model, optimizer = toys.learner()
    loader = stateful(functools.partial(Samples, 30), shuffle=True)
    run.track(model=model, optimizer=optimizer, loader=loader)
    batches = iter(loader)
    for step in run.steps(12):
        toys.update(run, model, optimizer, next(batches))
        here(step)
    return model


def check_torchdata(folder):
    def of(make_dataset, **options):
        return functools.partial(stateful, make_dataset, **options)

    cases = {
        "map-style and tracked": over(of(toys.Noisy, shuffle=True), track=True),
        "augmentation in workers": over(of(toys.Noisy, shuffle=True, **PERSISTENT)),
        "stateful sampler": over(with_stateful_sampler),
        "stream without a state": over(of(Buffered)),
        "stream with a state": over(of(functools.partial(Cursor, 8), **PERSISTENT)),
        "stream with a pending state": over(of(PendingStream, batch_size=None, num_workers=1, persistent_workers=True)),
        "stream with a partial state": over(of(ForgetfulStream, batch_size=None, num_workers=1)),
    }
    check_all(cases, folder)
    check_exact(pulls_by_hand, folder / "by hand", [3, 8])
    script = functools.partial(toys.over, of(functools.partial(Cursor, 40), num_workers=2), epochs=1)
    output = harness.assert_exact(script, folder / "jump", [16]).output
    assert "loaded 0.20" in output and "loaded 0.1\n" not in output and "replay" not in output


def test_stateful_data_loader(tmp_path):
    forking(check_torchdata, tmp_path, imports=["torchdata.stateful_dataloader"])


def write_shards(folder):
    for shard in range(2):
        rows = [{"index": index} for index in range(4 * shard, 4 * shard + 4)]
        (folder / f"shard-{shard}.jsonl").write_text("\n".join(map(json.dumps, rows)))


def from_files(folder, *, streaming):
    import datasets

    files = sorted(map(str, folder.glob("*.jsonl")))
    if streaming:
        return datasets.IterableDataset.from_generator(read_rows, gen_kwargs={"files": files})
    return datasets.Dataset.from_json(files, cache_dir=str(folder / "cache"))


def read_rows(files):
    for file in files:
        with open(file) as lines:
            yield from map(json.loads, lines)


def jitter(rows):
    return {"index": rows["index"], "noise": torch.randn(len(rows["index"])).tolist()}


def rows_to_batch(rows):
    return batch(rows["index"], sum(rows.get("noise", ())))


def set_epoch(data, epoch):
    getattr(data, "dataset", data).set_epoch(epoch)


def check_datasets(folder):
    import datasets

    datasets.config.HF_DATASETS_OFFLINE = datasets.config.HF_HUB_OFFLINE = True
    write_shards(folder)
    table, stream = from_files(folder, streaming=False), from_files(folder, streaming=True)
    files = sorted(map(str, folder.glob("*.jsonl")))
    parsed = datasets.IterableDataset.from_json(files, cache_dir=str(folder / "cache"))
    shuffled = stream.shuffle(seed=0, buffer_size=4)
    of = functools.partial(over, to_batch=rows_to_batch)
    cases = {
        "table in workers": of(lambda: DataLoader(table.with_transform(jitter), 2, shuffle=True, num_workers=2)),
        "table alone": of(lambda: table.batch(2).select(range(4))),
        "stream": of(lambda: parsed.batch(2)),
        "stream, tracked": of(lambda: stream.batch(2), track=True),
        "stream in a loader": of(lambda: DataLoader(parsed, 2)),
        "shuffled stream": of(lambda: shuffled.batch(2), head=set_epoch),
        "shuffled stream in workers": of(lambda: DataLoader(shuffled, 2, **PERSISTENT), head=set_epoch),
        "stream in a stateful loader": of(lambda: stateful(lambda: parsed, **PERSISTENT)),
    }
    check_all(cases, folder)
    for name, replays in (("stream", False), ("shuffled stream", True)):
        first = harness.attempt(cases[name], folder / f"{name} again", 2).output
        assert ("a resume will replay" in first) == replays
        assert "replay" not in harness.attempt(cases[name], folder / f"{name} again").output


def test_hugging_face_datasets(tmp_path):
    forking(check_datasets, tmp_path, imports=["datasets"])


def add_noise(index, rng):
    return index + rng.normal()


def numbers_to_batch(numbers):
    return batch([0, 1], torch.tensor(np.asarray(numbers), dtype=torch.float32)[:, None])


def grain_dataset(epochs=1):
    import grain

    return grain.MapDataset.source(list(range(8))).seed(1).shuffle().repeat(epochs).random_map(add_noise).batch(2)


def grain_loader():
    import grain

    sampler = grain.samplers.IndexSampler(8, shuffle=True, num_epochs=1, seed=0)
    return grain.DataLoader(data_source=range(8), sampler=sampler, operations=[grain.transforms.Batch(2)])


def one_iterator(make_data, run, here):
    model, optimizer = toys.learner()
    iterator = iter(make_data())
    run.track(model=model, optimizer=optimizer)
    for epoch in run.epochs(3):
        for numbers in run.batches(itertools.islice(iterator, 4)):
            toys.update(run, model, optimizer, numbers_to_batch(numbers))
            here(run.step)
        here(f"tail {epoch}")
    return model


def check_grain(folder):
    of = functools.partial(over, to_batch=numbers_to_batch)
    cases = {
        "dataset": of(grain_dataset),
        "loader": of(grain_loader),
        "one iterator for all epochs": functools.partial(one_iterator, functools.partial(grain_dataset, None)),
    }
    check_all(cases, folder)
    assert "replay" not in harness.assert_exact(cases["dataset"], folder / "jump", [3]).output
    assert "replay" not in harness.attempt(cases["dataset"], folder / "first start").output


def test_grain(tmp_path):
    forking(check_grain, tmp_path, imports=["grain"])


def prepared():
    from accelerate.data_loader import prepare_data_loader

    return prepare_data_loader(toys.noisy_loader(**PERSISTENT), use_seedable_sampler=True)


def test_a_loader_prepared_by_accelerate(tmp_path):
    forking(check_all, {"prepared": over(prepared)}, tmp_path, imports=["accelerate.data_loader"])
