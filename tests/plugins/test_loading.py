import subprocess
import sys

import pytest

import pillion
from pillion import load_plugins
from pillion.plugins import loading

FILES = {
    "toml": """
title = "café"
[[plugins]]
name = "keep_best"  # the one to ship
metric = "val/loss"
mode = "min"

[[plugins]]
name = "early_stopping"
metric = "val/loss"
mode = "min"
patience = 10
min_delta = 1e-3

[[plugins]]
name = "checkpoint"
every = [1_000, "10 min"]

[[plugins]]
name = "time_limit"
after = 03:50:00
""",
    "yaml": """
title: café
watched: &watched {metric: val/loss, mode: min}
plugins:
  - {name: keep_best, <<: *watched}
  - name: early_stopping
    <<: *watched
    patience: 010
    min_delta: 1e-3
  - name: checkpoint
    every: [1e3, 10 min]
  - name: time_limit
    after: 03:50:00
""",
    "json": """
{"title": "café // not a comment,]", "plugins": [
  {"name": "keep_best", "metric": "val/loss", "mode": "min"},  // the one to ship
  {"name": "early_stopping", "metric": "val/loss", "mode": "min", "patience": 10, "min_delta": 0.001},
  {"name": "checkpoint", "every": [1000, "10 min"]},
  {"name": "time_limit", "after": "03:50:00"},
]}
""",
}


def load(folder, name, text):
    (folder / name).write_text(text)
    return load_plugins(folder / name)


@pytest.mark.parametrize("form", FILES)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r")]
)
def test_each_format_gives_the_same_plugins_however_it_is_saved(tmp_path, form, encoding, newline):
    (file := tmp_path / f"plugins.{form.upper()}").write_text(FILES[form], encoding, newline=newline)
    assert repr(load_plugins(file)) == repr(
        [
            pillion.KeepBest(metric="val/loss", mode="min"),
            pillion.EarlyStopping(metric="val/loss", mode="min", patience=10, min_delta=0.001),
            pillion.Checkpoint(every=[1000, "10 min"]),
            pillion.TimeLimit(after="03:50:00"),
        ]
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("name", ["°C ±", "½", "größe"])
def test_text_beyond_ascii_reads_as_it_was_typed(tmp_path, encoding, name):
    (file := tmp_path / "p.yaml").write_text(f"plugins: [{{name: ema, of: {name}}}]", encoding)
    assert load_plugins(file)[0].of == name


def test_a_file_pasted_from_a_web_page_or_indented_with_tabs_reads_the_same(tmp_path):
    (plugin,) = load(tmp_path, "p.yaml", "```yaml\nplugins:\n\t-\xa0name:\xa0ema\n\t\tof: a\xa0b\n```\n")
    assert repr(plugin) == repr(pillion.EMA(of="a\xa0b"))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{name: keep_bets}", "no plugin named 'keep_bets'. Did you mean 'keep_best'"),
        ("{name: SkipSpikes}", "Did you mean 'skip_spikes'"),
        ("{name: os.system}", "There are: average, "),
        ("{name: ema, decai: 0.9}", "no option 'decai'. Did you mean 'decay'"),
        ("{name: ema, decay: 99}", "decay=99"),
        ("{name: ema, decay: .nan}", "decay=nan"),
        ("{name: finite_check, patience: yes}", "patience=True: write a number"),
        ("{name: keep_best, metric: a}", "mode is required"),
        ("{name: stop_if, metric: a}", "give a bound"),
        ("{name: watchdog, after: 1:30}", "write a duration with its unit"),
        ("{name: evaluate, fn: os.getcwd, every: 1}", "callable"),
        ("{decay: 0.9}", "needs a `name`"),
    ],
)
def test_a_bad_entry_is_named_with_its_place(tmp_path, entry, message):
    with pytest.raises(pillion.PillionError, match=rf"p\.yaml, plugin 2: .*{message}"):
        load(tmp_path, "p.yaml", f"plugins: [progress, {entry}]")


BOMB = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}], y: [*a{n}, *a{n}]}}\n" for n in range(40)
)
BAD_FILES = [
    ("p.yaml", "plugin: []", "Did you mean 'plugins'"),
    ("p.yaml", "", "needs a top-level list"),
    ("p.toml", '[plugins]\nname = "ema"', r"\[\[plugins\]\]"),
    ("p.toml", "plugins = [\n{name: 1}]", "line 2"),
    ("p.yaml", "plugins: [{name: ema, decay: 0.9, decay: 0.5}]", "'decay' is there twice"),
    ("p.json", '{"plugins": [], "plugins": []}', "'plugins' is there twice"),
    ("p.yaml", "plugins: !!python/object/apply:os.getcwd []", "cannot be read as YAML"),
    ("p.yaml", "plugins: &a [*a]", "nested more than 32 levels"),
    ("p.yaml", BOMB, "more than 100,000 values"),
    ("p.json", "[" * 100_000, "nested more than 32 levels"),
    ("p.json", " " * 2_000_000, "larger than the limit of 1 MB"),
    ("p.ini", "", "has to end in"),
]


@pytest.mark.parametrize(("name", "text", "message"), BAD_FILES, ids=range(len(BAD_FILES)))
def test_a_bad_file_is_refused_with_the_reason(tmp_path, name, text, message):
    with pytest.raises(pillion.PillionError, match=rf"{name}.*{message}"):
        load(tmp_path, name, text)


def test_every_built_in_plugin_is_found_under_its_own_name():
    public = [getattr(pillion, name) for name in pillion.__all__ if "plugins" in pillion._HOMES[name]]
    kinds = {each.name: each for each in public if hasattr(each, "name")}
    assert {name: loading._named(name) for name in loading._built_in()} == kinds
    assert {"ema", "tensorboard", "wandb", "mlflow", "system_stats"} < kinds.keys()


def test_another_packages_plugin_is_found_and_nothing_else_is_imported(tmp_path):
    (tmp_path / "bell.py").write_text(
        "import pillion\n@pillion.plugin('bell')\nclass Bell(pillion.Plugin):\n    volume: int = 1\n"
    )
    (metadata := tmp_path / "bell-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: bell\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[pillion.plugins]\nbell = bell:Bell\nbroken = absent:Plugin\n")
    (tmp_path / "p.yaml").write_text("plugins: [ema, {name: bell, volume: 11}]")
    code = "import pillion, sys; print(pillion.load_plugins('p.yaml')[1], {'torch', 'jax', 'wandb'} & {*sys.modules})"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "Bell(volume=11) set()\n", done.stderr


@pytest.mark.parametrize(("base", "option"), [("Plugin", "name"), ("Plugin", "retain"), ("Sink", "flush")])
def test_an_option_may_not_hide_a_hook(base, option):
    kind = type("Mine", (getattr(pillion, base),), {"__annotations__": {option: int}, option: 1})
    with pytest.raises(pillion.UsageError, match=f"Mine has an option '{option}'"):
        pillion.plugin("mine")(kind)
