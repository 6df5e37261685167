import re
from html.parser import HTMLParser

import pytest

from gradsurgery_integrations.runs.comparison.study import compare
from gradsurgery_integrations.runs.comparison.variants import parse_variant
from gradsurgery_integrations.runs.folder import train_to_folder
from gradsurgery_integrations.runs.report.run_page import run_page
from gradsurgery_integrations.runs.report.verdict import verdict
from gradsurgery_integrations.training.settings import Budget
from tests.integrations.training.tiny_scene import load, short_run, write_scene

AWKWARD = r"<u>$\x$&é"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    folder = write_scene(tmp_path_factory.mktemp("a") / AWKWARD, name="<u>{index:02d}.png")
    return load(folder, score_grouping=f"{AWKWARD}=*>0*,far=*")


def test_the_run_page_is_whole_and_users_text_stays_text(capture):
    run = short_run(capture, renders=8, evaluations=2, diagnose=True)
    metrics = run.finish()
    page = Page(run_page(run.trainer, metrics))
    assert not page.tags & {"u", "script", "link"}
    for text in (AWKWARD, "<u>08.png", f"{metrics['psnr']:.2f}"):
        assert text in page.text
    assert len(page.links) == 3 + 2 * 3
    assert all(link.startswith("data:image/") for link in page.links)
    sections = ["Renders", "Scores", "Files to use", "Diagnostics", "Settings"]
    assert sorted(sections, key=page.text.index) == sections
    assert "How they are drawnat random--pairing" in page.text
    assert not re.search(r"\b([0-9a-f]{12}|None|True|False)\b", page.text)


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("vanilla", "one view per step, so no rule ran"),
        ("two_view", "plain sum of their gradients, without surgery"),
        ("crossgrad", r"rule symmetric\. .*only where they conflict, as \d+%"),
        ("default:views_per_step=2", r"rule gradnorm\. .* times as much"),
    ],
)
def test_the_verdict_fits_the_rule_that_ran(capture, recipe, expected):
    run = short_run(capture, parse_variant(recipe, Budget()).recipe, renders=4, diagnose=True)
    metrics = run.finish()
    text = verdict(run.trainer.optimizer.rule, metrics)
    assert re.search(expected, text)
    assert (metrics["variance"]["verdict"] in text) == (recipe in ("vanilla", "two_view"))


def test_a_run_that_holds_no_photo_out_has_models_and_a_page_but_no_scores(capture, tmp_path):
    everything = load(capture.path, train_on_all=True)
    run = short_run(everything, renders=8, evaluations=2, diagnose=True)
    metrics = train_to_folder(run, tmp_path)
    assert (metrics["psnr"], metrics["groups"], metrics["views"]) == (None, {}, [])
    assert [name for name in metrics["files"] if name.endswith(".png")] == []
    text = Page((tmp_path / "report.html").read_text(encoding="utf-8")).text
    assert "nothing is scored" in text
    assert all(name in text for name in metrics["files"] if name != "report.html")
    assert train_to_folder(run, tmp_path, existing="resume")["files"] == metrics["files"]
    with pytest.raises(ValueError, match="needs held-out views"):
        compare(everything, {"one": run.trainer.settings}, tmp_path / "comparison")


def test_the_comparison_page_is_whole_and_users_text_stays_text(capture, tmp_path):
    settings = short_run(capture, renders=4).trainer.settings
    _, path = compare(capture, {AWKWARD: settings, "twin": settings}, tmp_path, seeds=2)
    page = Page(path.read_text(encoding="utf-8"))
    assert "u" not in page.tags
    for text in (f"PSNR minus {AWKWARD}", "+0.00 (p=1.000)", "Welch"):
        assert text in page.text
    near, far = page.links[:3], page.links[3:6]  # the photo, then each variant
    assert near[0] != near[1] == near[2] != far[1] == far[2] != far[0]
    assert [link[:11] for link in page.links] == ["data:image/"] * 7

    for picture in tmp_path.glob("runs/*.png"):  # as in a folder of the first release
        picture.unlink()
    compare(capture, {AWKWARD: settings, "twin": settings}, tmp_path, seeds=2)
    assert "No picture of this run was kept" in path.read_text(encoding="utf-8")
