"""The report, opened in a real browser with no network."""

import base64
import contextlib
import io
import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import pillion
from pillion.events import Audit, Changed, End, Media, Notice, Position, RolledBack, Saved, Scores, Skip, Stats
from pillion.history.outline import Outline
from pillion.report import content, marks
from pillion.store.folder import RunFolder
from tests.cli.shell import call
from tests.history.written import HOSTILE, Written

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("no chromium on PATH: install it, for instance with `apt-get install chromium`")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser, tmp_path):
    with window(browser, tmp_path, viewport={"width": 1300, "height": 2000}) as visit:
        yield visit


@contextlib.contextmanager
def window(browser, folder, **device):
    """Fails the test if the page has an error or asks for anything but itself."""
    faults, report = [], folder / "out" / "report.html"
    context = browser.new_context(offline=True, **device)

    def visit(*runs, scheme="light"):
        assert call("report", *runs, "-o", report).code == 0
        page = context.new_page()
        page.emulate_media(color_scheme=scheme)
        page.on("pageerror", faults.append)
        page.on("console", faults.append)
        page.on("request", lambda each: each.url.startswith(("data:", report.as_uri())) or faults.append(each.url))
        page.goto(report.as_uri())
        settle(page)
        return page

    yield visit
    context.close()
    assert [str(each) for each in faults] == []


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """`eventful` is killed at step 300, resumed from 200, skips 450, spikes at 600 and rolls back at 800."""
    root = tmp_path_factory.mktemp("runs")

    def train(attempt, first, last):
        attempt.add(Position(step=first, time=first + 1000 * attempt.number, epoch=0, batch=0))
        for step in range(first + 1, last + 1):
            loss = {450: math.nan, 600: 50.0}.get(step, 100 / (step + 9) + step % 2 / 10)
            attempt.log(step, step + 1000 * attempt.number, loss=loss)

    config = {"lr": 0.1, "depth": 2}
    with Written(root / "eventful", config=config) as first:
        train(first, 0, 200)
        point = first.resume_point(200)
        train(first, 200, 300)
    with Written(root / "eventful", point, config=config, time=2200) as second:
        train(second, 200, 1000)
        second.add(
            Audit(step=300, exact=True, steps=100, message="100 steps reproduced exactly"),
            Skip(step=450, reason="the loss is nan"),
            RolledBack(step=800, to_step=750, reason="it diverged"),
            Saved(step=900, checkpoint="", kind="resume", size=1, blocked=0, seconds=0),
            End(step=1000, time=3000, status="finished"),
        )
    with Written(root / "calm", config={"lr": 0.2, "depth": 2}) as only:
        for step in range(10, 500, 10):
            only.log(step, loss=3.0)
        only.add(Scores(step=490, values={"val/loss": 0.75}), End(step=490, time=1001, status="paused"))
    return root


def settle(page):
    page.wait_for_function("pending === null && charts.every((each) => each.onScreen ? !each.stale : true)")
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(() => setTimeout(done))))")


def plot(page, expression):
    settle(page)
    return page.evaluate(f"(() => {{ const plot = charts[0].plot; return {expression}; }})()")


def place_of(page, step):
    across, box = plot(page, f"plot.valToPos({step}, 'x')"), page.locator(".u-over").first.bounding_box()
    return box["x"] + across, box["y"] + box["height"] / 2


def move_to(page, step, **options):
    page.mouse.move(*place_of(page, step), **options)


def pixels(page, chart=0):
    settle(page)
    url = page.evaluate(f"charts[{chart}].plot.ctx.canvas.toDataURL()")
    return np.array(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))))


def count_of(picture, colour):
    return int(((np.abs(picture[..., :3].astype(int) - colour).sum(-1) < 12) & (picture[..., 3] > 100)).sum())


BLUE, ORANGE, RED, INK = (0x25, 0x63, 0xEB), (0xEA, 0x7A, 0x12), (0xDC, 0x26, 0x26), (0x1B, 0x21, 0x30)


def test_curves_zoom_smooth_and_turn_logarithmic(visit, runs):
    page = visit(runs / "eventful")
    assert plot(page, "[plot.scales.x.min, plot.scales.x.max, plot.scales.y.max > 50]") == [0, 1000, True]
    assert plot(page, "Math.max(...plot.data[2].filter(Boolean))") < 10
    page.locator("#smoothing").fill("0")
    assert plot(page, "[plot.data.length, plot.data[1][599], plot.data[1][449]]") == [2, 50, None]

    move_to(page, 700)
    page.mouse.down()
    move_to(page, 900, steps=3)
    page.mouse.up()
    assert plot(page, "[plot.scales.x.min, plot.scales.x.max]") == pytest.approx([700, 900], abs=3)
    assert plot(page, "plot.scales.y.max") < 1
    page.locator(".u-over").first.dblclick()
    assert plot(page, "plot.scales.x.max") == 1000

    page.get_by_role("button", name="Log scale").click()
    low, middle, high = plot(page, "[0.2, 2, 20].map((value) => plot.valToPos(value, 'y'))")
    assert low - middle == pytest.approx(middle - high) and low > middle


def test_what_happened_is_marked_on_the_curve_and_told_beside_it(visit, runs):
    page = visit(runs / "eventful")
    for step, words in (
        (200, "Resume at step 200"),
        (300, "Attempt 1 killed at step 300"),
        (450, "Skip at step 450"),
        (450, "NaN at step 450"),
        (800, "Rollback to step 750"),
        (900, "Checkpoint at step 900"),
    ):
        move_to(page, step)
        expect(page.locator("#tooltip")).to_contain_text(words)
    assert count_of(pixels(page), RED) > 20
    for name in ("Kill", "NaN or inf"):
        page.get_by_role("button", name=name).click()
    assert count_of(pixels(page), RED) == 0
    # Of 1,100 seconds, 100 went to the kill and 50 to the rollback.
    expect(page.locator("#runs")).to_contain_text("86%")
    expect(page.locator("#runs")).to_contain_text("100 steps reproduced exactly")
    expect(page.locator("#sections")).to_contain_text("To step 750: it diverged")


def test_runs_are_overlaid_with_the_config_keys_that_differ(visit, runs):
    page = visit(runs)
    assert min(count_of(pixels(page), colour) for colour in (BLUE, ORANGE)) > 100
    assert page.locator("tr.differs td").all_inner_texts() == ["lr", "0.2", "0.1"]
    page.get_by_label("calm").uncheck()
    assert count_of(pixels(page), BLUE) == 0
    expect(page.get_by_role("heading", name="val/loss")).to_be_hidden()
    page.get_by_label("calm").check()
    page.get_by_placeholder("Filter by name").fill("VAL")
    expect(page.locator("h3:visible")).to_have_text(["val/loss"])


def test_the_theme_follows_the_system_until_it_is_switched(visit, runs):
    page = visit(runs / "calm", scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(14, 17, 23)")
    assert count_of(pixels(page), BLUE) == 0
    page.get_by_role("button", name="Light").click()
    expect(page.locator("body")).to_have_css("background-color", "rgb(245, 246, 248)")
    assert count_of(pixels(page), BLUE) > 100


def test_histograms_and_media_are_in_the_file_itself(visit, path, tmp_path):
    (tmp_path / "page.html").write_text("<script>window.hacked = 1</script>")
    with pillion.Run(path, defaults=False) as run:
        for step in run.steps(3):
            run.log(
                weights=pillion.Histogram([*np.linspace(0, step + 1, 200), math.nan]),
                picture=pillion.Image(np.zeros((4, 5 + step)), caption=f"number {step}"),
                film=pillion.Video(np.zeros((2, 4, 9))),
                sample=f"text {step}",
                attachment=pillion.File(tmp_path / "page.html"),
            )
    page = visit(path)
    shutil.rmtree(path)
    assert count_of(pixels(page), BLUE) > 1000 and count_of(pixels(page), RED) > 20
    move_to(page, 1.5)
    expect(page.locator("#tooltip")).to_have_text(re.compile("0 to 2step 2, 200 values.* in this bin1 NaN, 0 infinite"))
    picture = page.locator(".reel", has_text="picture")
    expect(picture.locator("img")).to_have_js_property("naturalWidth", 7)
    picture.locator("input").fill("0")
    expect(picture.locator("img")).to_have_js_property("naturalWidth", 5)
    expect(picture).to_contain_text("number 0")
    expect(page.locator(".reel", has_text="film").locator("img")).to_have_js_property("naturalWidth", 9)
    expect(page.locator("pre")).to_have_text("text 2")
    with page.expect_download() as download:
        page.locator(".reel a").click()
    assert download.value.path().read_text() == (tmp_path / "page.html").read_text()


def test_mp4_and_webm_play(visit, path):
    """Each clip is `ffmpeg -f lavfi -i color=c=red:s=32x16:r=10:d=0.5 -pix_fmt yuv420p`, as H.264 and as VP9."""
    clips = Path(__file__).with_name("clips")
    with pillion.Run(path, defaults=False) as run:
        run.log(mp4=pillion.Video(clips / "red.mp4"), webm=pillion.Video(clips / "red.webm"))
    page = visit(path)
    for name in ("mp4", "webm"):
        video = page.locator(".reel", has_text=name).locator("video")
        video.evaluate("video => Object.assign(video, {loop: false, controls: false}).play()")
        expect(video).to_have_js_property("ended", True)
        picture = Image.open(io.BytesIO(video.screenshot())).convert("RGB")
        assert picture.getpixel((picture.width // 2, picture.height // 2)) == pytest.approx((255, 0, 0), abs=30)


def test_what_the_script_logs_comes_before_what_monitors_do(visit, path):
    monitored = {f"grad/norm/{layer}": 1.0 for layer in range(20)}
    with Written(path) as attempt:
        attempt.add(Stats(step=1, values={"time/step": 1.0}))
        attempt.log(1, **{"lr/optimizer": 1.0, **monitored}, a=1.0, b=1.0, c=1.0, loss=1.0)
        attempt.add(Scores(step=1, values={"val/loss": 1.0}))
    expected = ["loss", "val/loss", "a", "b", "c"]
    page = visit(path)
    expect(page.locator("h2")).to_have_text(["Metrics", "History", "lr/", "grad/", "time/"])
    expect(page.locator("details").first.locator("h3")).to_have_text(expected)
    assert [row[0] for row in call("show", path).rows()[6:11]] == expected


def test_hostile_text_stays_text_and_odd_numbers_are_drawn(visit, tmp_path):
    odd = {"nan": [math.nan] * 2, "zero": [0.0, 0.0], "vast": [-1.7e308, 1.7e308], "tiny": [5e-324, 1e-300]}
    odd |= {"flat": [1e20, 1e20], "close": [1.0, 1.0 + 2e-16], "wide": [1e-300, 1e300]}
    path = tmp_path / "<img src=x onerror=window.hacked=1>{{data}}\udc80"
    with Written(path, config={text: text for text in HOSTILE}) as attempt:
        for at, step in enumerate((1, 1)):
            attempt.log(step, **dict.fromkeys(HOSTILE, 1.0), **{name: values[at] for name, values in odd.items()})
        for text in HOSTILE:
            attempt.add(Media(step=1, name=text, kind="text", data={"text": text}), Notice(step=1, message=text))
        for data in ({"min": 0, "max": 0, "counts": [0], "nan": 3, "inf": 0}, {"min": HOSTILE[0], "counts": "x"}):
            attempt.add(Media(step=0, name=HOSTILE[0], kind="histogram", data=data))
        attempt.add(End(step=1, status="failed", reason=HOSTILE[0]))
    page = visit(path)
    page.set_viewport_size({"width": 1700, "height": 4000})
    for _ in ("log", "linear"):
        page.get_by_role("button", name="Log scale").click()
        settle(page)
    assert page.evaluate("charts.every((each) => each.plot)")
    shown = {text.replace("\x1b", "\\x1b").replace("\x07", "\\x07") for text in HOSTILE}
    for place in ("h3", "pre", "td.setting", "td.prose"):
        assert shown <= set(page.locator(place).all_text_contents())
    assert page.title().startswith("<img src=x onerror=window.hacked=1>{{data}}")
    assert (page.evaluate("window.hacked"), page.locator("img").count()) == (None, 0)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Twelve runs. The first is long, and has a NaN and a resume among its many checkpoints."""
    root = tmp_path_factory.mktemp("sweep")

    def config(number):
        return {"optimizer": {"warmup_steps_of_the_schedule": number}}

    with Written(root / "a", config=config(0)) as first:
        first.add(Position(step=9000, epoch=1, batch=0))
        point = first.resume_point(9000)
    with Written(root / "a", point, config=config(0)) as second:
        second.add(Position(step=9000, epoch=1, batch=0, steps=50_000, epochs=5))
        for step in range(9010, 20_001, 10):
            second.log(step, loss=math.nan if step == 9050 else 12_345.68 + step % 70 / 1e4)
            second.add(Saved(step=step, checkpoint="", kind="resume", size=1, blocked=0, seconds=0))
        for step in (10_000, 15_000, 20_000):
            second.add(Media(step=step, name="w", kind="histogram", data={"min": 0, "max": step, "counts": [1, 7]}))
        second.add(*(Skip(step=12_000 + 1000 * number, reason=f"reason {number}") for number in range(7)))
    for number in range(1, 12):
        with Written(root / f"b{number}", config=config(number)) as only:
            only.add(End(step=0, status="finished"))
    return root


def shared_page(browser, folder, sweep, **device):
    with window(browser, folder, **device) as visit, pytest.MonkeyPatch.context() as patch:
        patch.setattr(content, "MOST_BUCKETS", 100)
        page = visit(sweep)
        patch.undo()
        yield page


@pytest.fixture(scope="module")
def _desktop(browser, tmp_path_factory, sweep):
    yield from shared_page(browser, tmp_path_factory.mktemp("desktop"), sweep, viewport={"width": 900, "height": 1100})


@pytest.fixture(scope="module")
def _phone(browser, tmp_path_factory, sweep):
    device = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
    yield from shared_page(browser, tmp_path_factory.mktemp("phone"), sweep, **device)


def as_new(page):
    page.evaluate("document.activeElement.blur(), zoomTo(null), charts[0].card.scrollIntoView({block: 'center'})")
    page.wait_for_function("charts[0].onScreen")
    settle(page)
    return page


@pytest.fixture
def desktop(_desktop):
    _desktop.mouse.move(0, 0)
    return as_new(_desktop)


@pytest.fixture
def phone(_phone):
    return as_new(_phone)


def steps_in_view(page):
    return plot(page, "[plot.scales.x.min, plot.scales.x.max]")


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)
    return page.locator("#tooltip:visible")


def swipe(page, start, end):
    """Playwright can only tap."""
    browser = page.context.new_cdp_session(page)
    for kind, (x, y) in zip(("touchStart", "touchMove", "touchMove"), np.linspace(start, end, 3), strict=True):
        browser.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y}]})
    browser.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def test_the_keyboard_reads_and_zooms_a_curve(desktop):
    desktop.locator("summary").first.focus()
    expect(press(desktop, "Tab", "End")).to_contain_text("12,345.685step 20,000")
    expect(press(desktop, "Home")).to_contain_text("Resume at step 9,000")
    expect(press(desktop, *["ArrowRight"] * 6, "ArrowLeft")).to_contain_text("NaN at step 9,050")
    press(desktop, "+", "+")
    assert steps_in_view(desktop) == [6550, 11_550]
    expect(desktop.locator("#tooltip:visible")).to_contain_text("NaN at step 9,050")
    expect(press(desktop, "Shift+ArrowRight")).to_contain_text("Checkpoint at step 9,310")
    press(desktop, "End")
    assert steps_in_view(desktop) == [15_000, 20_000]
    press(desktop, "-")
    assert steps_in_view(desktop) == [10_000, 20_000]
    expect(press(desktop, "0", "Escape")).to_have_count(0)
    assert steps_in_view(desktop) == [0, 20_000]


def test_the_keyboard_reads_and_zooms_a_histogram(desktop):
    desktop.locator("summary", has_text="Histograms").focus()
    expect(press(desktop, "Tab", "End", "ArrowLeft")).to_contain_text("7,500 to 15,0007 in this bin")
    expect(press(desktop, "ArrowDown")).to_contain_text("0 to 7,5001 in this bin")
    press(desktop, "Home", "+", "+")
    settle(desktop)
    first, last, top = desktop.evaluate("(({x, y}) => [x.min, x.max, y.max])(charts[1].plot.scales)")
    assert (first, last) == (7500, 12_500) and 15_000 < top < 20_000
    expect(press(desktop, "Tab")).to_have_count(0)


def test_a_finger_reads_zooms_and_still_scrolls(phone):
    tooltip = phone.locator("#tooltip:visible")
    phone.touchscreen.tap(*place_of(phone, 14_000))
    expect(tooltip).to_contain_text("Skip at step 14,000: reason 2")
    box = tooltip.bounding_box()
    assert box["x"] >= 0 and box["x"] + box["width"] <= 390

    swipe(phone, place_of(phone, 5000), place_of(phone, 15_000))
    expect(phone.get_by_role("button", name="Reset zoom")).to_be_in_viewport()
    assert steps_in_view(phone) == pytest.approx([5000, 15_000], abs=100)
    expect(tooltip).to_have_count(0)

    x, y = place_of(phone, 10_000)
    phone.touchscreen.tap(x, y)
    expect(tooltip).to_have_count(1)
    phone.evaluate("scrollBy(0, 5)")
    expect(tooltip).to_have_count(0)
    before = phone.evaluate("scrollY")
    swipe(phone, (x, y + 40), (x, y - 40))
    phone.wait_for_function(f"scrollY > {before}")
    assert phone.evaluate("view.zoom") == pytest.approx([5000, 15_000], abs=100)


def test_a_mark_above_the_chart_is_read_among_many_checkpoints_until_a_redraw(desktop):
    top = desktop.locator(".u-over").first.bounding_box()["y"]
    desktop.mouse.move(place_of(desktop, 9000)[0], top - 6)
    tooltip = desktop.locator("#tooltip:visible")
    expect(tooltip).to_contain_text(re.compile(r"NaN at step 9,050.*Resume at step 9,000.*Checkpoint.*\d+ more"))
    desktop.locator("#log").evaluate("button => (button.click(), button.click())")
    expect(tooltip).to_have_count(0)


def test_the_page_tells_of_a_budget_every_skip_thinning_and_an_empty_filter(desktop):
    expect(desktop.locator("#runs tr", has_text="killed")).to_contain_text("20,000of 50,000epoch 2 of 5")
    expect(desktop.locator("tr", has_text="Skip").locator(".prose")).to_have_text([f"reason {n}" for n in range(7)])
    expect(desktop.locator(".note")).to_have_text([re.compile(r"Thinned to 2\d\d of 1,100 points"), ""])
    desktop.get_by_placeholder("Filter by name").fill("<b>")
    expect(desktop.locator("#nothing:visible")).to_contain_text("“<b>”")
    desktop.get_by_placeholder("Filter by name").fill("")
    expect(desktop.locator("#nothing")).to_be_hidden()


def test_many_runs_have_colours_of_their_own_and_config_keys_stay_whole(desktop, phone):
    colours = desktop.locator("th .dot").evaluate_all("dots => dots.map((dot) => getComputedStyle(dot).background)")
    assert len(set(colours)) == 12
    lines = "key => (range => (range.selectNodeContents(key), range.getClientRects().length))(new Range())"
    assert [page.locator("td.key").evaluate(lines) for page in (desktop, phone)] == [1, 1]
    assert phone.evaluate("document.documentElement.scrollWidth") == 390


def test_after_back_the_controls_show_what_the_page_applies(visit, runs):
    page = visit(runs / "calm")
    page.get_by_placeholder("Filter by name").fill("val")
    page.locator("#smoothing").fill("90")
    page.get_by_label("calm").uncheck()
    page.goto("about:blank")
    page.go_back()
    settle(page)
    smoothing, shown = page.evaluate("[view.smoothing, runs[0].shown]")
    assert page.locator("#smoothing").input_value() == f"{100 * smoothing:.0f}"
    assert page.get_by_label("calm").is_checked() == shown
    assert (page.locator("#filter").input_value() == "") == page.get_by_role("heading", name="History").is_visible()


def test_the_chosen_score_leads_and_the_step_that_raised_is_drawn(visit, path):
    plugins = [pillion.KeepBest(metric="val/loss", mode="min")]
    with pytest.raises(ZeroDivisionError), pillion.Run(path, plugins=plugins, defaults=False) as run:
        for step in run.steps(10):
            run.log(loss=500 if step == 3 else 1, other=math.nan if step == 3 else 1)
            if step == 3:
                raise ZeroDivisionError
            parts = ("train", "test", "extra", "val")
            run.score({f"{part}/{name}": abs(step - 1) + 0.25 for part in parts for name in ("acc", "loss")})
    page = visit(path)
    assert plot(page, "[plot.scales.x.max, plot.scales.y.max > 500]") == [4, True]
    assert count_of(pixels(page)[:40], BLUE) > 15
    assert count_of(pixels(page, "charts.length - 1"), RED) > count_of(pixels(page), RED) + 15
    expect(page.locator("#runs th").nth(3)).to_have_text("min val/loss")
    expect(page.locator("#runs td").nth(3)).to_have_text("0.25step 2")
    page.get_by_role("button", name="Show all 8 scores").click()
    expect(page.locator("#runs th:visible", has_text="/")).to_have_count(8)

    expect(page.locator("h3").nth(1)).to_have_text("val/loss")
    x, y = map(round, page.evaluate("placeOf(charts[1].plot, 2, 0.25)"))
    assert count_of(pixels(page, 1)[y - 6 : y + 6, x - 6 : x + 6], INK) > 20


def test_skips_past_the_limit_share_marks_and_keep_their_reasons(path, monkeypatch):
    monkeypatch.setattr(marks, "MOST_MARKS", 2)
    with Written(path) as attempt:
        attempt.add(*(Skip(step=step, reason="rare" if step == 2 else "usual") for step in (1, 2, 3, 9)))
    assert marks.of(Outline(RunFolder(path)))["skips"] == [
        {"step": 1, "last": 3, "count": 3, "reason": "usual; rare"},
        {"step": 9, "last": 9, "count": 1, "reason": "usual"},
    ]


def test_a_path_in_the_journal_never_takes_the_report_outside_the_media_folder(path, tmp_path):
    (tmp_path / "private").write_bytes(secret := b"not for the report")
    with Written(path) as attempt:
        (path / "media").mkdir()
        (path / "media" / "link").symlink_to(tmp_path / "private")
        (path / "media" / "up").symlink_to(tmp_path)
        names = ["../private", "media/../../private", str(tmp_path / "private"), "media/link", "media/up/private"]
        for name in (*names, "run.json", "media", "media/\0", "media/" + "x" * 300, 7):
            attempt.add(Media(step=1, name=str(name), kind="image", data={"path": name, "mime": "image/png"}))
    assert call("report", path, "-o", tmp_path / "report.html").code == 0
    page = (tmp_path / "report.html").read_bytes()
    assert base64.b64encode(secret) not in page and page.count(b"not in the run's media folder") == 10
    assert call("verify", path).out.count("under media/") == 10


def test_media_past_the_budget_are_named_and_the_newest_come_first(path, tmp_path, monkeypatch):
    monkeypatch.setattr(content, "MEDIA_BYTES", 1000)
    with pillion.Run(path, defaults=False) as run:
        for step in run.steps(5):
            (tmp_path / "small").write_bytes(bytes([step]) * 300)
            (tmp_path / "large").write_bytes(bytes(2000))
            run.log(small=pillion.File(tmp_path / "small"), large=pillion.File(tmp_path / "large"))
    small, large = content.content([Outline(RunFolder(path))])["runs"][0]["media"]
    assert (small["count"], [item["step"] for item in small["items"]]) == (5, [4, 5])
    assert [item["note"][:24] for item in large["items"]] == ["Too large for the report"]


def test_an_output_that_cannot_be_written_is_refused(runs, tmp_path):
    (tmp_path / "file").touch()
    for output, words in ((tmp_path, "is a folder"), (tmp_path / "file" / "report.html", "Could not write")):
        result = call("report", runs, "-o", output)
        assert result.code == 2 and words in result.err


def test_the_config_says_which_value_held_from_which_step(visit, path):
    with Written(path, config={"lr": 0.1, "depth": 2}) as first:
        first.log(1200, loss=1.0)
        point = first.resume_point(1200)
    with Written(path, point, config={"lr": HOSTILE[0], "depth": 2}) as second:
        second.add(Changed(step=1200, settings={"optimizer.lr": (0.1, 0.01)}))
    rows = visit(path).locator(".card.settings tr").all_inner_texts()
    assert [" ".join(row.split()) for row in rows[1:]] == [
        f"lr 0.1 {HOSTILE[0]} from step 1,201",
        "optimizer.lr 0.1 0.01 from step 1,201",
        "depth 2",
    ]
