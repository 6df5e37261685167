from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from gradsurgery_integrations.runs.comparison import study
from gradsurgery_integrations.runs.comparison.significance import against_first
from gradsurgery_integrations.runs.comparison.variants import PRESETS, parse_variant
from gradsurgery_integrations.training.recipes import RECIPES
from gradsurgery_integrations.training.run import Run
from gradsurgery_integrations.training.settings import Budget
from tests.integrations.training.tiny_scene import load, write_scene

BUDGET = Budget(renders=8, max_gaussians=400)


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    return load(write_scene(tmp_path_factory.mktemp("floor")))


@pytest.fixture(autouse=True)
def _no_report(monkeypatch):
    monkeypatch.setattr(study, "comparison_page", lambda *_: "")


def variants(*names):
    return {name: parse_variant(name, BUDGET) for name in names}


def test_a_variant_overrides_its_recipe():
    settings = parse_variant(
        "crossgrad:lr-scale=2,antialiased=true,rule=weighted,rule.weights={'near': 2, 'far': 1},"
        "ratio=1,2,budget=0.5,grouping=kmeans:3",
        BUDGET,
    )
    assert settings.budget == replace(BUDGET, renders=4)
    assert settings.recipe.rule_arguments() == {"weights": {"near": 2, "far": 1}}
    changes = {"lr_scale": 2.0, "antialiased": True, "ratio": (1, 2), "grouping": "kmeans:3"}
    expected = replace(RECIPES["crossgrad"], rule="weighted", **changes)
    assert replace(settings.recipe, rule_options=()) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("best", "one of default"),
        ("default:speed=2", "unknown setting 'speed'"),
        ("default:views_per_step=two", "of type int"),
        ("default:views_per_step=true", "of type int"),
        ("default:antialiased", "NAME=VALUE"),
        ("default:budget=0", "positive"),
    ],
)
def test_a_bad_variant_is_named(text, message):
    with pytest.raises(ValueError, match=message):
        parse_variant(text, BUDGET)


@pytest.mark.parametrize("preset", PRESETS)
def test_presets_run_and_repeat_nothing(capture, tmp_path, preset):
    comparison, _ = study.compare(capture, variants(*PRESETS[preset]), tmp_path, seeds=1)
    assert len(list(tmp_path.glob("runs/*.json"))) == len(PRESETS[preset])
    assert all(variant["psnr"]["regime_mean"]["p"] is None for variant in comparison["variants"])


def test_it_resumes_and_overwrites_no_other_comparison(capture, tmp_path):
    chosen = variants("default", "vanilla")
    with pytest.raises(ZeroDivisionError):
        study.compare(capture, chosen, tmp_path, seeds=2, on_run=lambda done: 1 / (3 - done))
    trained = []
    first, page = study.compare(capture, chosen, tmp_path, seeds=2, on_run=trained.append)
    assert study.compare(capture, chosen, tmp_path, seeds=2, on_run=trained.append) == (first, page)
    _, other = study.compare(capture, variants("vanilla"), tmp_path, seeds=2, on_run=trained.append)
    assert trained == [4]
    assert (page.name, other.name) == ("comparison.html", "comparison-2.html")


def test_damaged_runs_are_trained_again_and_foreign_summaries_stay(capture, tmp_path):
    study.compare(capture, variants("vanilla"), tmp_path, seeds=1)
    (stored,) = tmp_path.glob("runs/*.json")
    stored.write_bytes(stored.read_bytes()[:100])
    (tmp_path / "comparison.json").write_text("someone else's")
    trained = []
    _, page = study.compare(capture, variants("vanilla"), tmp_path, seeds=1, on_run=trained.append)
    assert (trained, page.name) == ([1], "comparison-2.html")
    assert (tmp_path / "comparison.json").read_text() == "someone else's"


def test_workers_get_the_result_of_a_plain_run(capture, tmp_path):
    chosen = variants("crossgrad")
    comparison, _ = study.compare(capture, chosen, tmp_path, seeds=2, jobs=2)
    alone = Run(capture, replace(chosen["crossgrad"], seed=1)).finish()
    scores = comparison["variants"][0]["psnr"]["all_views"]["values"]
    assert scores[1] == pytest.approx(alone["psnr"], abs=1e-3)


def test_a_mistake_in_the_last_variant_stops_the_first(capture, tmp_path):
    with pytest.raises(ValueError, match="nonsense"):
        study.compare(capture, variants("default", "default:rule=nonsense"), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_p_values_are_welchs_with_holms_correction():
    samples = [[20.0, 20.1, 20.2], [21.0, 21.2, 21.1], [20.0, 20.5, 20.3]]
    raw = [stats.ttest_ind(sample, samples[0], equal_var=False).pvalue for sample in samples[1:]]
    _, better, same = against_first(samples)
    assert [better["p"], same["p"]] == pytest.approx([2 * raw[0], raw[1]])
    assert (better["significant"], same["significant"]) == (True, False)
    assert against_first([[1.0, 1.0], [1.0, 1.0]])[1]["p"] == 1


def test_noise_is_rarely_called_a_difference():
    tables = np.random.default_rng(0).normal(size=(200, 8, 3)).tolist()
    alarms = sum(any(row["significant"] for row in against_first(table)) for table in tables)
    assert alarms <= 0.05 * len(tables)
