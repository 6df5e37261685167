"""Splat files as web viewers draw them, in headless Chromium with software WebGL."""

import base64
import io
import shutil
import threading
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
from PIL import Image
from playwright.sync_api import sync_playwright

PAGES = Path(__file__).with_name("viewer_pages")
NEAR, FAR = 0.01, 10_000
PATIENCE_MS = 300_000


@contextmanager
def viewer(name, splats, node_modules):
    """Open `splats` in one of `PAGES`. Yields the page's `answer`, which is mostly a picture."""

    class Files(SimpleHTTPRequestHandler):
        def translate_path(self, path):
            _, top, *rest = path.partition("?")[0].split("/")
            folders = {"pages": PAGES, "node_modules": node_modules, "splats": splats.parent}
            return str(folders.get(top, PAGES).joinpath(*(part for part in rest if part != "..")))

        def log_message(self, *_):
            pass

    def answer(**camera):
        found = page.evaluate("camera => answer(camera)", camera)
        if not isinstance(found, str):
            return found
        return Image.open(io.BytesIO(base64.b64decode(found.partition(",")[2]))).convert("RGB")

    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server, sync_playwright() as playwright:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--use-angle=swiftshader", "--enable-unsafe-swiftshader"],
        )
        try:
            page = browser.new_page()
            page.set_default_timeout(PATIENCE_MS)
            page.on("pageerror", lambda error: print(f"{name}: {error}"))
            address = f"http://127.0.0.1:{server.server_port}"
            page.goto(f"{address}/pages/{name}.html?content=/splats/{splats.name}")
            page.wait_for_function("() => window.answer !== undefined", polling=200)
            yield answer
        finally:
            browser.close()
            server.shutdown()


def opengl_camera(view):
    """The arguments of `answer` for a view of the scene."""
    (fx, _, cx), (_, fy, cy), _ = view.intrinsics
    sides = np.array([-cx / fx, (view.width - cx) / fx, (cy - view.height) / fy, cy / fy])
    return {
        "pose": (view.camera_to_world * [1, -1, -1, 1]).T.ravel().tolist(),
        "frustum": [*(NEAR * sides).tolist(), NEAR, FAR],
        "width": view.width,
        "height": view.height,
    }
