"""The page in headless Chromium, with real pointer events, against a studio on loopback."""

import base64
import io
import json
import math
import shutil
import threading
from dataclasses import astuple, replace
from functools import partial

import numpy as np
import pytest
from PIL import Image

from anchorcomp.compose.orders import GenerationResult, Order
from anchorcomp.compose.reference import Reference
from anchorcomp.compose.replay import RecordedImage
from anchorcomp.composition.types import Box
from anchorcomp.data.images import read_image
from anchorcomp.data.synthetic.scenes import render_scene
from anchorcomp.model.base import Base
from anchorcomp.sampling.metadata import read_metadata
from anchorcomp.studio.evaluator import RegionMeasurement
from anchorcomp.utils.errors import Interrupted

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=60_000)
PHOTO = render_scene("desert", 3, (256, 192)).image


@pytest.fixture
def open_page(browser):
    """Open a studio's page. No script may fail, and no request may go to another address."""
    page, violations = browser.new_page(viewport={"width": 1280, "height": 900}), []
    page.on("pageerror", violations.append)
    page.on("console", lambda line: "Content Security Policy" in line.text and violations.append(line.text))

    def load_url(url, session):
        session.batches.clear()
        page.on(
            "request",
            lambda request: request.url.startswith((url, "data:")) or violations.append(request.url),
        )
        page.goto(url)
        page.fill("[name=prompt]", "a desert")
        page.fill("[name=count]", "1")
        return page

    yield load_url
    page.close()
    assert violations == []


@pytest.fixture
def page(open_page, studio):
    return open_page(*studio)


@pytest.fixture(scope="module")
def layout_studio(start_studio, adapter_of, base_of, tmp_path_factory):
    directory = shutil.copytree(adapter_of("layout"), tmp_path_factory.mktemp("layout") / "adapter")
    config = json.loads((directory / "adapter.json").read_text())
    config |= {"classes": ["sky", "<i>ocean", "forest"], "base": str(base_of())}
    (directory / "adapter.json").write_text(json.dumps(config))
    with start_studio(directory, lambda rgb, composition: RegionMeasurement(iou=0.25)) as url_and_session:
        yield url_and_session


def drag_pointer(page, *points):
    frame = page.locator("#frame").bounding_box()
    for index, (x, y) in enumerate(points):
        page.mouse.move(frame["x"] + x * frame["width"], frame["y"] + y * frame["height"], steps=3)
        if not index:
            page.mouse.down()
    page.mouse.up()


def generate_image(page):
    """Return the path of the first image's download."""
    batch_count = page.locator("article").count()
    page.click("#generate")
    expect(page.locator("#generate")).to_be_visible()
    assert page.locator("#error").is_hidden(), page.inner_text("#error")
    assert page.locator("article").count() == batch_count + 1
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").first.click()
    return download.value.path()


def read_request(path):
    return RecordedImage.read(path).requests[0]


def mock_horizons(monkeypatch, horizons):
    """Make each seed's measured horizon its entry in `horizons`, or 0.9."""
    from_frame = GenerationResult.from_frame

    def measure_horizon(rendered, frame, metadata, *, exact):
        horizon = horizons.get(metadata.request.seed, 0.9)
        return replace(
            from_frame(rendered, frame, metadata, exact=exact), measured_horizon=horizon, measured_tilt=2.0
        )

    monkeypatch.setattr(GenerationResult, "from_frame", measure_horizon)


def assert_same_request(first_path, second_path):
    """An outline is shifted to its horizon again, which may change its last bit."""
    first, second = map(read_metadata, (first_path, second_path))
    assert first.pop("outline") == pytest.approx(second.pop("outline"), abs=1e-6)
    assert first == second


def encode_png(rgb):
    buffer = io.BytesIO()
    Image.fromarray(rgb).save(buffer, "PNG")
    return buffer.getvalue()


def drop_file(page, name, content, expected_note):
    transfer = page.evaluate_handle(
        """([name, content]) => {
            const transfer = new DataTransfer();
            const bytes = Uint8Array.from(atob(content), (character) => character.charCodeAt(0));
            transfer.items.add(new File([bytes], name));
            return transfer;
        }""",
        [name, base64.b64encode(content).decode()],
    )
    page.dispatch_event("#frame", "drop", {"dataTransfer": transfer})
    expect(page.locator("#reference-note")).to_contain_text(expected_note)


def test_dragged_horizon_is_requested_and_the_download_has_no_guides(page, studio):
    assert page.locator("#subject, #layout, #paint").count() == 0
    drag_pointer(page, (0.5, 0.333), (0.6, 0.75))
    page.fill("[name=seed]", "7")
    page.click("summary")
    page.fill("[name=anchor_strength]", "0.5")
    page.fill("[name=lora_strength]", "0.25")
    page.fill("[name=guidance]", "4")
    path = generate_image(page)
    request = read_request(path)
    assert request.composition.anchor.horizon_y == pytest.approx(0.75, abs=0.005)
    assert (request.seed, request.anchor_strength, request.lora_strength) == (7, 0.5, 0.25)
    assert request.sampler.text_guidance == 4
    assert np.array_equal(read_image(path), studio[1].artist.generate_image(request).picture)
    image_box, line = page.locator("figure img").bounding_box(), page.locator("path.requested").bounding_box()
    assert image_box["width"] > 4 * 64
    assert (line["y"] + line["height"] / 2 - image_box["y"]) / image_box["height"] == pytest.approx(
        0.75, abs=0.01
    )


def test_horizon_snaps_to_thirds_and_follows_the_keyboard(page):
    field = page.locator("#horizon-field")
    drag_pointer(page, (0.5, 0.4), (0.5, 0.66))
    assert field.input_value() == "0.667"
    for key, value in (
        ("ArrowUp", "0.657"),
        ("Shift+ArrowDown", "0.658"),
        ("PageUp", "0.500"),
        ("End", "0.980"),
    ):
        page.keyboard.press(key)
        assert field.input_value() == value
    drag_pointer(page, (0.5, 0.5), (0.5, -0.1))
    assert page.get_by_role("slider", name="Horizon").get_attribute("aria-valuenow") == "0.02"


def test_results_are_ranked_and_survive_a_reload(page, monkeypatch):
    mock_horizons(monkeypatch, {10: None, 11: 0.6, 12: 0.35})
    page.fill("[name=count]", "3")
    page.fill("[name=seed]", "10")
    generate_image(page)
    page.reload()
    expect(page.locator(".measurement")).to_have_text(
        ["measured 0.350, error 0.017", "measured 0.600, error 0.267", "no horizon detected"]
    )
    assert [line.get_attribute("d") for line in page.locator("path.measured").all()] == [
        "M0 0.35H1",
        "M0 0.6H1",
        "",
    ]
    page.get_by_text("seed 12").click()
    assert page.input_value("[name=seed]") == "12"


def test_inexact_crop_is_reported(page, monkeypatch):
    mock_horizons(monkeypatch, {})
    monkeypatch.setattr("anchorcomp.studio.session.Order", partial(Order, spare_seeds=1))
    page.check("[name=exact]")
    generate_image(page)
    assert "no exact crop found" in page.inner_text(".measurement")


def test_prompt_stays_text_and_the_model_is_loaded_once(page, monkeypatch):
    generate_image(page)  # loads the text encoder and the VAE
    monkeypatch.setattr(Base, "_move_to_device", lambda *args: pytest.fail("loaded again"))
    for prompt in ('<img src=x onerror="alert(1)"> ${a} {{b}} **c**', "fjord på øya 山"):
        page.fill("[name=prompt]", prompt)
        assert read_request(generate_image(page)).prompt == page.locator("h3").first.inner_text() == prompt
    assert page.locator("h3 *").count() == 0


def test_reference_is_followed_until_the_horizon_moves(page):
    drop_file(page, "<b>mine.png", encode_png(PHOTO), "Following <b>mine.png")
    assert page.locator("#photo").is_visible() and page.locator("#skyline").get_attribute("d")
    drop_file(page, "notes.png", b"text", "Keeping <b>mine.png")
    page.reload()
    path = generate_image(page)
    composition = read_request(path).composition
    assert composition.anchor.horizon_y == pytest.approx(Reference.read(PHOTO, 64, 32).horizon)
    assert composition.outline is not None
    page.get_by_text("Middle").click()
    page.select_option("[name=shape]", index=3)
    composition = read_request(generate_image(page)).composition
    assert (composition.anchor.horizon_y, composition.outline) == (0.5, None)
    page.locator(".reuse").last.click()
    expect(page.locator("#reference-note")).to_contain_text("Following")
    assert_same_request(generate_image(page), path)


def test_unusable_reference_is_reported(page):
    drop_file(page, "wall.png", encode_png(np.full((64, 96, 3), 30, np.uint8)), "No horizon was detected")
    drop_file(page, "wall.png", b"text", "not an image")
    drop_file(page, "wall.png", b"", "is empty")
    assert read_request(generate_image(page)).composition.anchor.horizon_y == 0.333


def test_reference_note_and_button_fit_a_phone(page):
    page.set_viewport_size({"width": 390, "height": 720})
    drop_file(page, "mine.png", encode_png(PHOTO), "Following")
    page.evaluate("scrollTo(0, 0)")
    assert page.locator("#reference-note").bounding_box()["width"] >= 160
    expect(page.locator("#generate")).to_be_in_viewport(ratio=1)


def test_replaced_seed_is_reported(page, monkeypatch):
    mock_horizons(monkeypatch, {7: 0.9, 8: 0.333})
    page.check("[name=exact]")
    page.fill("[name=seed]", "7")
    assert read_request(generate_image(page)).seed == 8
    assert "Seed 7 has no exact crop" in page.inner_text("article")


def test_immediate_stop_generates_nothing(page, studio):
    with page.expect_response("**/call/generate"):
        page.evaluate(
            """async () => {
                document.getElementById("generate").click();
                await new Promise((resolve) => setTimeout(resolve));
                document.getElementById("stop").click();
            }"""
        )
    page.fill("[name=prompt]", "second")
    generate_image(page)  # requests run in order
    assert [batch["prompt"] for batch in studio[1].batches] == ["second"]


def test_stop_ends_the_generation_and_keeps_finished_images(page, studio, monkeypatch):
    stopped, generate_original = threading.Event(), studio[1].artist.generate_candidates

    def generate_until_stopped(order, progress):
        yield from generate_original(replace(order, count=1))
        try:
            for _ in range(1200):
                progress(3, 8)
                stopped.wait(0.05)
        except Interrupted:
            stopped.set()
            raise

    with monkeypatch.context() as patch:
        patch.setattr(studio[1].artist, "generate_candidates", generate_until_stopped)
        page.fill("[name=count]", "2")
        page.click("#generate")
        expect(page.locator("#status")).to_have_text("step 3 of 8")
        expect(page.locator("figure")).to_have_count(1)
        page.click("#stop")
        assert stopped.wait(30)
    page.reload()
    expect(page.locator("figure")).to_have_count(1)
    generate_image(page)


def test_tilt_and_drawn_skyline_on_a_distilled_transformer(open_page, start_studio, adapter_of, monkeypatch):
    mock_horizons(monkeypatch, {})
    with start_studio(adapter_of("residual", "flux2-distilled")) as studio:
        page = open_page(*studio)
        assert page.locator("[name=guidance], [name=negative_prompt], [name=lora_strength]").count() == 0
        page.fill("#tilt", "-5")
        page.get_by_text("Draw skyline").click()
        drag_pointer(page, (0.01, 0.7), (0.5, 0.3), (0.99, 0.6))
        drag_pointer(page, (0.2, 0.9), (0.8, 0.9))
        page.keyboard.press("Control+z")
        page.select_option("[name=scale]", "1.5")
        page.reload()
        path = generate_image(page)
        request, columns = read_request(path), (np.arange(32) + 0.5) / 32
        assert (request.composition.tilt, request.width, request.height) == (-5, 96, 48)
        tilted = request.composition.outline + math.tan(math.radians(-5)) * 2 * (columns - 0.5)
        assert tilted == pytest.approx(np.interp(columns, [0.01, 0.5, 0.99], [0.7, 0.3, 0.6]), abs=0.02)
        assert "tilt 2.0°" in page.inner_text(".measurement")

        page.click("#clear-skyline")
        page.click("#level")
        page.select_option("[name=shape]", index=3)
        composition = read_request(generate_image(page)).composition
        assert (composition.outline, composition.tilt) == (None, 0)
        page.set_input_files("#image-file", path)
        expect(page.locator("#tilt-field")).to_have_value("-5")
        assert_same_request(generate_image(page), path)


def test_loading_an_image_can_be_undone_and_a_bad_file_changes_nothing(page):
    page.click("summary")
    page.fill("[name=guidance]", "4")
    path = generate_image(page)
    page.fill("[name=prompt]", "unsaved work")
    page.fill("[name=guidance]", "6")
    page.get_by_text("Middle").click()
    page.set_input_files(
        "#image-file", {"name": "a.png", "mimeType": "image/png", "buffer": encode_png(PHOTO)}
    )
    expect(page.locator("#error")).to_contain_text("Cannot load a.png: the file holds no record")
    page.click(".reuse")
    expect(page.locator("[name=prompt]")).to_have_value("a desert")
    assert_same_request(generate_image(page), path)
    page.click("#undo")
    values = [
        page.input_value(selector) for selector in ("[name=prompt]", "[name=guidance]", "#horizon-field")
    ]
    assert values == ["unsaved work", "6", "0.500"]


def test_subject_is_moved_resized_measured_and_disabled(open_page, start_studio, adapter_of, monkeypatch):
    mock_horizons(monkeypatch, {})
    measurements = [RegionMeasurement(None, math.inf), RegionMeasurement(Box(0.5, 0.5, 0.5, 0.5), 0.24)]
    measurements = iter([*measurements, RegionMeasurement()])
    with start_studio(adapter_of("subject"), lambda rgb, composition: next(measurements)) as studio:
        page = open_page(*studio)
        drag_pointer(page, (0.667, 0.333), (0.25, 0.6))
        drag_pointer(page, (0.33, 0.78), (0.45, 0.9))  # the lower right corner
        page.keyboard.press("ArrowRight")
        page.fill("[name=count]", "2")
        composition = read_request(generate_image(page)).composition
        assert astuple(composition.subject) == pytest.approx((0.32, 0.66, 0.28, 0.48), abs=0.01)
        assert composition.anchor.horizon_y == 0.333
        expect(page.locator(".measurement")).to_contain_text(["subject error 0.240", "no subject detected"])
        assert page.locator("path.measured").first.get_attribute("d").endswith("M0.25 0.25h0.5v0.5h-0.5Z")
        page.uncheck("#use-subject")
        page.fill("[name=count]", "1")
        assert read_request(generate_image(page)).composition.subject is None


def test_layout_is_painted_undone_and_survives_a_reload(open_page, layout_studio):
    page, classes = open_page(*layout_studio), layout_studio[1].config.classes
    assert page.locator("#horizon, #subject, #reference, [name=exact]").count() == 0
    assert page.locator("#palette label").all_inner_texts() == classes
    page.click("#generate")
    expect(page.locator("#error")).to_contain_text("Paint a layout first")
    page.get_by_text("Box").click()
    drag_pointer(page, (0.01, 0.02), (0.99, 0.4))
    page.get_by_text("Brush").click()
    page.locator("#palette label").nth(2).click()
    drag_pointer(page, (0.2, 0.8), (0.8, 0.8))
    drag_pointer(page, (0.5, 0.55), (0.55, 0.55))
    page.click("#undo")
    page.locator("[name=prompt]").press_sequentially("s")
    prompt = page.input_value("[name=prompt]")
    drag_pointer(page, (0.5, 0.55), (0.55, 0.55))
    page.keyboard.press("Control+z")
    page.get_by_text("Eraser").click()
    drag_pointer(page, (0.95, 0.25))
    page.reload()
    request = read_request(path := generate_image(page))
    layout = request.composition.layout
    assert request.prompt == prompt
    names = np.array(["", *layout.classes])[layout.crop((0, 0, 1, 1), 10, 10).regions]
    assert [names[2, 2], names[2, 9], names[5, 5], names[8, 5]] == [classes[0], "", "", classes[2]]
    assert page.locator("path.borders").get_attribute("d").count("Z") == 2
    assert page.inner_text(".measurement") == "layout IoU 0.25"
    page.click("#clear")
    page.click(".reuse")
    expect(page.locator("#paint-hint")).to_be_hidden()
    assert_same_request(generate_image(page), path)


def test_classes_have_natural_colours(layout_studio):
    _, ocean, forest = (entry["colour"] for entry in layout_studio[1].describe_adapter()["classes"])
    assert (np.argmax(ocean), np.argmax(forest)) == (2, 1)
