"""Images, videos, text, histograms and files in `run.log`."""

import math
import os

import jax.numpy as jnp
import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pillion
from pillion.events import Media


def logged(path, **values):
    with pillion.Run(path, defaults=False) as run:
        for _ in run.steps(1):
            run.log(values)
    return {event.name: event for event in pillion.open(path).events() if isinstance(event, Media)}


def pixels_of(path, image):
    return np.asarray(PIL.Image.open(path / logged(path, image=pillion.Image(image))["image"].data["path"]))


COLOURS = np.arange(5 * 6 * 3, dtype=np.uint8).reshape(5, 6, 3)


@pytest.mark.parametrize(
    "make",
    [
        lambda: COLOURS,
        lambda: COLOURS.astype(np.int64),
        lambda: COLOURS / 255,
        lambda: torch.from_numpy(COLOURS / 255).permute(2, 0, 1).requires_grad_(),
        lambda: torch.from_numpy(COLOURS).permute(2, 0, 1)[None],
        lambda: jnp.asarray(COLOURS),
        lambda: PIL.Image.fromarray(COLOURS),
        lambda: PIL.Image.fromarray(COLOURS).quantize(),
    ],
)
def test_every_usual_form_of_a_picture_gives_the_same_pixels(path, make):
    assert np.array_equal(pixels_of(path, make()), COLOURS)


def test_another_range_is_stretched_and_nan_is_black(path):
    image = torch.tensor([[-1, 0, 1], [math.nan, math.inf, -math.inf]], dtype=torch.bfloat16)
    assert pixels_of(path, image).tolist() == [[0, 128, 255], [0, 255, 0]]


def test_a_batch_becomes_a_grid(path):
    batch = np.arange(1, 6, dtype=np.uint8).reshape(5, 1, 1, 1).repeat(2, 2).repeat(2, 3)
    assert pixels_of(path, batch)[::2, ::2].tolist() == [[1, 2, 3], [4, 5, 0]]


def test_frames_become_a_gif(path):
    frames = torch.linspace(0, 1, 4).reshape(4, 1, 1, 1).expand(4, 3, 8, 6)
    event = logged(path, clip=pillion.Video(frames, caption="fade", fps=5))["clip"]
    assert (event.kind, event.step, event.data["mime"], event.data["caption"]) == ("video", 1, "image/gif", "fade")
    with PIL.Image.open(path / event.data["path"]) as gif:
        assert (gif.n_frames, gif.size, gif.info["duration"]) == (4, (6, 8), 200)


def test_a_file_is_copied_as_it_is_when_logged(path, tmp_path):
    source = tmp_path / "predictions.csv"
    with pillion.Run(path, defaults=False) as run:
        for step in run.steps(2):
            source.write_text(f"step {step}")
            run.log(table=pillion.File(source))
            source.unlink()
    events = [event for event in pillion.open(path).events() if isinstance(event, Media)]
    assert [(path / event.data["path"]).read_text() for event in events] == ["step 0", "step 1"]
    assert events[0].data["mime"] == "text/csv"


def test_a_picture_on_disk_is_known_by_its_content(path, tmp_path):
    PIL.Image.fromarray(COLOURS).save(tmp_path / "photo.html", "JPEG")
    data = logged(path, photo=pillion.Image(tmp_path / "photo.html"))["photo"].data
    assert data["mime"] == "image/jpeg" and data["path"].endswith(".jpg")
    (tmp_path / "page.png").write_text("<script>")
    with pytest.raises(pillion.PillionError, match="page.png, which is not a PNG"):
        pillion.Image(tmp_path / "page.png")


def test_no_name_leads_out_of_the_media_folder(path, tmp_path):
    names = ["../x", "/etc/x", "..", "", "-rf", "a\0b", "\x1b[31m", "x" * 1000, "</script>", "\ud800"]
    events = logged(path, **{name: pillion.Image(np.full((2, 2), index)) for index, name in enumerate(names)})
    assert set(names[:-1]) < events.keys()
    assert os.listdir(tmp_path) == ["run"]
    assert {event.data["path"] for event in events.values()} == {f"media/{name}" for name in os.listdir(path / "media")}
    assert all(name.isascii() and name[0].isalnum() for name in os.listdir(path / "media"))


def test_strings_and_text_are_kept_to_the_letter(path):
    text = "</script>\n=1+1 [red] \x1b[2J é"
    events = logged(path, plain=text, wrapped=pillion.Text(text))
    assert [(event.kind, event.data) for event in events.values()] == [("text", {"text": text})] * 2


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, math.nan, math.inf], (1.0, 1.0, [1, 0, 0, 0], 1, 1)),
        ([math.nan] * 3, (0.0, 0.0, [0, 0, 0, 0], 3, 0)),
        ([], (0.0, 0.0, [0, 0, 0, 0], 0, 0)),
        (torch.full((5,), 2.0, dtype=torch.bfloat16), (2.0, 2.0, [5, 0, 0, 0], 0, 0)),
        (np.array([-1.7e308, 1.0, 1.7e308]), (-1.7e308, 1.7e308, [1, 0, 1, 1], 0, 0)),
        (np.array([0, 5e-324]), (0.0, 5e-324, [1, 0, 0, 1], 0, 0)),
        (np.array([True, False, True]), (0.0, 1.0, [1, 0, 0, 2], 0, 0)),
    ],
)
def test_histograms_bin_what_is_finite_and_count_the_rest(path, values, expected):
    data = logged(path, h=pillion.Histogram(values, bins=4))["h"].data
    assert tuple(data[key] for key in ("min", "max", "counts", "nan", "inf")) == expected


def test_a_histogram_of_many_blocks_equals_numpys(path):
    values = np.random.default_rng(0).normal(size=(500, 400))
    assert pillion.Histogram(values.T).store(path, "h")["counts"] == np.histogram(values, 64)[0].tolist()


@given(st.lists(st.floats()))
def test_a_histogram_counts_every_value_once(values):
    data = pillion.Histogram(values).store(None, "h")
    assert sum(data["counts"]) + data["nan"] + data["inf"] == len(values)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pillion.Image(np.zeros(7)), r"HW, HWC or CHW .* shape \(7,\)"),
        (lambda: pillion.Image(np.zeros((2, 5, 6, 7))), "1, 3 or 4 channels"),
        (lambda: pillion.Image(np.zeros((0, 0))), "HW, HWC or CHW"),
        (lambda: pillion.Image(1.0), "HW, HWC or CHW"),
        (lambda: pillion.Image(None), "not this NoneType"),
        (lambda: pillion.Image("no-such.png"), "no-such.png, which does not exist"),
        (lambda: pillion.Video([np.zeros((2, 2)), np.zeros((3, 3))]), "could not read this list"),
        (lambda: pillion.Video(np.zeros((2, 2, 2)), fps=0), "fps"),
        (lambda: pillion.Video(np.float32(1)), "THW"),
        (lambda: pillion.File("."), "not a regular file"),
        (lambda: pillion.File(b"bytes"), "path of a file"),
        (lambda: pillion.Text(3), "takes a string"),
        (lambda: pillion.Histogram(["a"]), "list of numbers"),
        (lambda: pillion.Histogram([1], bins=513), "1 to 512 bins"),
    ],
)
def test_what_cannot_be_shown_is_refused_at_once(make, message):
    with pytest.raises(pillion.PillionError, match=message):
        make()


def test_a_picture_that_cannot_be_written_is_a_warning(path):
    with pillion.Run(path, defaults=False) as run:
        (path / "media").touch()
        with pytest.warns(pillion.PillionWarning, match="The image 'x' is not logged"):
            run.log(x=pillion.Image(COLOURS), loss=1.0)
    assert pillion.open(path).metric("loss").values.tolist() == [1.0]
