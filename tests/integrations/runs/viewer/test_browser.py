"""`view` and `train --view`, driven in headless Chromium on loopback."""

import io
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from gradsurgery_integrations.runs.folder import train_to_folder
from gradsurgery_integrations.runs.splat_reading import trained_ply
from tests.integrations.training.tiny_scene import load, short_run, write_scene

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on the PATH")
PATIENCE_MS = 120_000
MARKUP = "<u>{1+1}"


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    return write_scene(tmp_path_factory.mktemp("floor"), name="<u>{index:02d}.png")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        flags = ["--use-angle=swiftshader", "--enable-unsafe-swiftshader"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=flags)


@contextmanager
def opened(browser, *arguments):
    """The command's process, and a page that shows its viewer."""
    command = [sys.executable, "-m", "gradsurgery_integrations", *map(str, arguments)]
    flags = ["--port", "0", "--device", "cpu"]
    with subprocess.Popen([*command, *flags], stdout=subprocess.PIPE, text=True) as process:
        try:
            url = next(line.split()[1] for line in process.stdout if line.startswith("Viewer:"))
            with browser.new_page(viewport={"width": 900, "height": 500}) as page:
                page.set_default_timeout(PATIENCE_MS)
                page.goto(url)
                page.get_by_role("alert").get_by_role("button").click()  # of software WebGL
                yield process, page
        finally:
            process.kill()


def choose(page, menu, option):
    page.locator("input[role=combobox]:visible").nth(["Colour", "Camera"].index(menu)).click()
    page.get_by_role("option", name=option).click()


def wait_until_canvas(page, holds):
    """The middle square of the canvas, at the photos' height."""
    for _ in range(100):
        box = page.locator("canvas:visible").first.bounding_box()
        clip = {"x": box["x"] + box["width"] / 2 - 250, "y": 0, "width": 500, "height": 500}
        picture = Image.open(io.BytesIO(page.screenshot(clip=clip))).convert("RGB")
        if holds(np.asarray(picture.resize((16, 16)), float)):
            return
        page.wait_for_timeout(200)
    pytest.fail("the canvas never showed what was expected")


def test_view_jumps_between_photos_and_colours_by_regime(browser, scene, tmp_path):
    def like_photo(index):
        photo = np.asarray(Image.open(scene / f"images/<u>{index:02d}.png"), float)[:, 4:20]
        return lambda canvas: np.corrcoef(canvas.ravel(), photo.ravel())[0, 1] > 0.8

    train_to_folder(short_run(load(scene), renders=200), tmp_path)
    grouping = ["--score-grouping", f"{MARKUP}=*>0[0-8]*,air=*"]
    with opened(browser, "view", trained_ply(tmp_path), *grouping) as (process, page):
        sockets = psutil.Process(process.pid).net_connections()
        assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
        page.get_by_text(f"{MARKUP}: 9 cameras").wait_for()
        page.get_by_text("<u>13.png, trained on").wait_for()
        page.get_by_role("checkbox").click()
        wait_until_canvas(page, like_photo(13))

        choose(page, "Camera", "<u>07.png")
        page.get_by_text("<u>07.png, trained on").wait_for()
        page.get_by_role("button", name="Next").click()
        page.get_by_text("<u>08.png, held out").wait_for()
        wait_until_canvas(page, like_photo(8))

        choose(page, "Colour", "Regime that pulls")
        page.get_by_text(f"{MARKUP} pulls most on").wait_for()
        wait_until_canvas(page, lambda canvas: (canvas[..., 0] > canvas[..., 2]).mean() > 0.9)
        choose(page, "Colour", "Conflict")
        page.get_by_text("pull against each other").wait_for()
        assert page.locator("u").count() == 0
        process.send_signal(signal.SIGINT)
        assert process.wait() == 0


def test_train_shows_the_model_as_it_changes(browser, scene, tmp_path):
    flags = ["--out", tmp_path, "--view", "--renders", 10**7, "--max-gaussians", 600]
    with opened(browser, "train", scene, *flags) as (process, page):
        status = page.get_by_text(re.compile(r"Gaussians after [\d,]+ renders"))
        expect(status).not_to_have_text(status.inner_text(), timeout=PATIENCE_MS)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    assert (tmp_path / "checkpoint.pt").exists()
