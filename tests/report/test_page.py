"""The plan's page, in Chromium."""

import itertools
import shutil

import pytest
import torch
from torch import nn

import funcpar
from funcpar import Mesh, P, Strided, load_plan, shard
from funcpar.core.units import show_bytes
from tests.report.plans import MESH, megatron

FLAGS = "gpu quic background-networking component-update sync"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=chromium,
            args=["--no-first-run", *(f"--disable-{flag}" for flag in FLAGS.split())],
        )


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a plan's page, or any HTML. The test fails if the page reports an error or loads anything."""
    page, path, faults = browser.new_page(offline=True), tmp_path / "plan.html", []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("request", lambda request: request.url != path.as_uri() and faults.append(request.url))

    def visit(shown):
        path.write_text(shown, "utf-8") if isinstance(shown, str) else shown.html(path)
        page.goto(path.as_uri())
        for frame in page.frames[isinstance(shown, str) :]:
            frame.wait_for_selector("#rows > *")
        return page

    yield visit
    page.close()
    assert not faults


def pixels(canvas, points):
    """The colours at points given as shares of the canvas's width and height."""
    script = """(canvas, points) => points.map(([x, y]) =>
        canvas.getContext("2d").getImageData(x * canvas.width, y * canvas.height, 1, 1).data.join())"""
    return canvas.evaluate(script, points)


def settle(page):
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")


def test_a_loaded_plan_has_the_same_page(tmp_path):
    megatron().save(tmp_path / "plan.json")
    megatron().html(tmp_path / "a.html")
    load_plan(tmp_path / "plan.json").html(str(tmp_path / "b.html"))
    assert (tmp_path / "a.html").read_text() == (tmp_path / "b.html").read_text()


def test_a_bad_path_is_an_error(tmp_path):
    for path, words in [
        (tmp_path / "none" / "a.html", "Cannot write"),
        (tmp_path, "Cannot write"),
        (3, "path"),
    ]:
        with pytest.raises(funcpar.Error, match=words):
            megatron().html(path)


def test_the_page_gives_the_figures_and_the_causes(visit):
    plan = megatron()
    page = visit(plan)
    assert page.title() == "Plan for train_step"
    figures = page.inner_text("#figures").replace("\xa0", " ")
    assert show_bytes(plan.peak_memory) in figures and "of 2 GiB" in figures
    assert page.locator(".card h3").all_inner_texts() == [
        "{0..5}.up.weight \xd76",
        "{0..5}.down.weight \xd76",
        "x",
    ]

    page.fill("#filter", "forward partial")
    (row,) = page.locator(".row:not(.head)").all()
    assert all(
        text in row.inner_text() for text in ("{0..5}.down", "plans.py:", "self.down(hidden)", "6 \xd7")
    )
    row.click()
    assert "0.down Linear" in page.inner_text("#picked")


def test_the_timeline_folds_and_answers_the_pointer(visit):
    page = visit(megatron())
    canvas = page.locator("#timeline")
    box = canvas.bounding_box()

    def tips(y):
        """What the pointer is told as it crosses the lane at this height."""
        script = """(canvas, [y, box]) => {
            const tip = document.getElementById("tip"), seen = new Set();
            for (let x = box.x; x < box.x + box.width; x += 4) {
                canvas.dispatchEvent(new PointerEvent("pointermove", {clientX: x, clientY: box.y + y}));
                if (!tip.hidden) seen.add(tip.querySelector("b").textContent);
            }
            return [...seen];
        }"""
        return canvas.evaluate(script, [y, box])

    assert tips(8) == ["forward", "backward", "update"]
    assert "3" not in tips(30) and any("..5}" in tip for tip in tips(30))
    held = {show_bytes(size) for _, size in megatron().events.memory}
    told = {tip.replace("\xa0", " ") for tip in tips(box["height"] - 40)}
    assert len(told) > 5 and told <= held
    page.uncheck("#fold")
    assert tips(30) == list("012345")
    page.click("#zoom-in")
    page.click("#zoom-in")
    assert tips(8) in (["backward"], ["forward", "backward"])
    page.click("#zoom-reset")
    assert tips(30) == list("012345")


@pytest.mark.parametrize(
    ("spec", "rows", "columns"),
    [
        (P(None, Strided("model", 3)), [0] * 5, [0, 0, 1, 1] * 3),
        (P("data", "model"), [0, 0, 1, 1, 2], [0] * 6 + [1] * 6),
        (P(None, (Strided("model", 2), "data")), [0] * 5, [0, 0, 1, 3, 3, 4, 1, 2, 2, 4, 5, 5]),
    ],
)
def test_pictures_show_who_holds_each_element(visit, spec, rows, columns):
    page = visit(shard(lambda w: w.sum(), Mesh(data=3, model=2), in_specs=(spec,)).plan(torch.empty(5, 12)))
    card, cells = page.locator(".card").first, list(itertools.product(range(5), range(12)))
    points = [((j + 0.5) / 12, (i + 0.5) / 5) for i, j in cells]
    colours, pieces = pixels(card.locator(".tensor"), points), [(rows[i], columns[j]) for i, j in cells]
    assert len(set(zip(colours, pieces))) == len(set(colours)) == len(set(pieces))

    # The last device holds the last element, in the colour that it has itself.
    assert pixels(card.locator("canvas").last, [(0.75, 0.83)]) == colours[-1:]
    size = page.locator("#mesh canvas").bounding_box()
    page.click("#mesh canvas", position={"x": 0.75 * size["width"], "y": 0.83 * size["height"]})
    bright = [colour.endswith(",255") for colour in pixels(card.locator(".tensor"), points)]
    assert bright == [piece == pieces[-1] for piece in pieces]
    assert f"[{rows.count(rows[-1])}, {columns.count(columns[-1])}] on device 5" in card.inner_text()


def test_names_stay_text(visit):
    name = "</script><!--<b id=made>&amp; $data ${x} '\u2028\u6a21\\"
    model = nn.Sequential()
    model.add_module(name, nn.Linear(64, 2, bias=False))

    def fn(params, x):
        return torch.func.functional_call(model, params, x)

    fn.__name__, mesh = name, Mesh(**{name: 2})
    plan = shard(fn, mesh, in_specs=P(None, name), out_specs=P()).plan(
        {key: p.detach() for key, p in model.named_parameters()}, torch.empty(2, 64)
    )
    for shown, find in [(plan, lambda page: page), (plan._repr_html_(), lambda page: page.frames[1])]:
        page = find(visit(shown))
        page.click(".row:not(.head)")
        assert page.text_content("#title") == f"Plan for {name}"
        assert all(name in page.text_content(part) for part in ("#axes", "#rows", "#picked"))
        assert "<b id=made>" in page.text_content(".card") and not page.locator("#made").count()


def test_in_a_notebook_the_page_keeps_to_its_frame(visit):
    page = visit(
        "<link rel=icon href=data:,><style>h1{display:none}</style><p>a" + megatron()._repr_html_() * 2
    )
    assert [frame.is_visible("#title") for frame in page.frames] == [False, True, True]
    assert page.evaluate("getComputedStyle(document.body).margin") == "8px"
    assert page.frames[1].evaluate("origin") == "null"


def test_dark_and_narrow(visit):
    page = visit(megatron())
    light = pixels(page.locator("#timeline"), [(0.3, 0.01)])
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 340, "height": 700})
    settle(page)
    assert pixels(page.locator("#timeline"), [(0.3, 0.01)]) != light
    assert page.evaluate("[document.documentElement.scrollWidth, timeline.width < 340]") == [
        340,
        True,
    ]


def test_plans_with_next_to_nothing_in_them(visit):
    for fn, mesh, args in [
        (lambda x: x, Mesh(data=1), [torch.empty(())]),
        (lambda: torch.ones(3), MESH, []),
        (lambda x: x + 1, Mesh(data=7), [torch.empty(0, 3)]),
    ]:
        assert "needs no collective" in visit(shard(fn, mesh).plan(*args)).inner_text("#rows")


def test_a_loop_is_shown_once_with_its_count(visit, tmp_path):
    step = torch.func.grad(lambda w, x: (x @ w).tanh().sum())
    sharded = shard(step, Mesh(data=2), in_specs=(P(), P("data")), microbatches=4)
    sharded.plan(torch.empty(8, 8), torch.empty(4096, 8)).save(tmp_path / "plan.json")
    page = visit(load_plan(tmp_path / "plan.json"))
    assert "Runs in 4 microbatches" in page.inner_text("#loops")
    assert visit(shard(step, Mesh(data=2)).plan(torch.empty(8, 8), torch.empty(8, 8))).is_hidden("#loops")
