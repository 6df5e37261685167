"""Tables as rows of text, header first, for both the terminal and the pages."""

from __future__ import annotations

from typing import Any

Rows = list[list[str]]
PUBLISHED_NOTE = (
    "As published: scored as Horizon-GS's code does, on 8-bit images whose masked pixels are black "
    "and count."
)


def score_table(metrics: dict[str, Any]) -> Rows:
    lines = [(name, group, group["views"]) for name, group in metrics["groups"].items()]
    if len(lines) > 1:
        lines.append(("mean of regimes", metrics["regime_mean"], ""))
        lines.append(("all views", metrics, len(metrics["views"])))
    return _score_rows(metrics, "Regime", lines)


def published_table(metrics: dict[str, Any]) -> Rows:
    published = metrics["published"]
    lines = [(name, part, part["views"]) for name, part in published["test_sets"].items()]
    lines.append(("all views", published, len(metrics["views"])))
    return _score_rows(metrics, "As published", lines)


def _score_rows(
    metrics: dict[str, Any], title: str, lines: list[tuple[str, dict[str, Any], Any]]
) -> Rows:
    columns = {"PSNR": ("psnr", 2), "SSIM": ("ssim", 3)}
    if "lpips_network" in metrics:
        columns[f"LPIPS ({metrics['lpips_network']})"] = "lpips", 3

    def row(name: str, scores: dict[str, Any], views: object) -> list[str]:
        return [
            name,
            *(f"{scores[key]:.{digits}f}" for key, digits in columns.values()),
            str(views),
        ]

    return [[title, *columns, "Views"], *(row(*line) for line in lines)]


def file_score(scores: dict[str, Any]) -> str:
    """A PLY's own score, in words. Empty if no view was held out."""
    if scores["psnr"] is None:
        return ""
    alone = f"{scores['psnr']:.2f} dB over all scored views"
    if "with_exposure" not in scores:
        return alone
    exposed = scores["with_exposure"]["psnr"]
    return f"{alone} at its one exposure, {exposed:.2f} dB at each view's own"


def variance_table(split: dict[str, Any]) -> Rows:
    names = {"one_view": "One view", "random_pair": "Random pair", "balanced_pair": "Balanced pair"}
    return [
        ["Gradient of", "Variance", "Against one view"],
        *(
            [name, f"{split[key]:.3g}", f"{split[key] / (split['one_view'] or 1):.0%}"]
            for key, name in names.items()
        ),
    ]


def comparison_table(comparison: dict[str, Any], metric: str) -> Rows:
    """Mean ± standard deviation over seeds. The last columns are Gaussians and seconds."""
    rows = [[metric.upper(), *_column_names(comparison), "Gaussians", "Seconds"]]
    for variant in comparison["variants"]:
        cells = [_spread(score, metric) for score in _columns(variant[metric])]
        cost = [f"{variant['gaussians']:,.0f}", f"{variant['seconds']:.1f}"]
        rows.append([variant["name"], *cells, *cost])
    return rows


def published_comparison_table(comparison: dict[str, Any], metric: str) -> Rows:
    """Empty if some run is from before these scores were kept."""
    rows: Rows = []
    for variant in comparison["variants"]:
        if published := variant[metric].get("published"):
            columns = {**published["test_sets"], "all views": published["all_views"]}
            rows = rows or [[f"{metric.upper()} as published", *columns]]
            rows.append([variant["name"], *(_spread(score, metric) for score in columns.values())])
    return rows


def _spread(score: dict[str, Any], metric: str) -> str:
    digits = 2 if metric == "psnr" else 3
    deviation = "" if score["sd"] is None else f" ± {score['sd']:.{digits}f}"
    return f"{score['mean']:.{digits}f}{deviation}"


def difference_table(comparison: dict[str, Any], metric: str) -> Rows:
    """Each variant minus the first. A star marks a difference beyond seed noise."""
    reference, *others = comparison["variants"]
    digits = 2 if metric == "psnr" else 3
    rows = [[f"{metric.upper()} minus {reference['name']}", *_column_names(comparison)]]
    for variant in others:
        cells = [
            f"{score['difference']:+.{digits}f}"
            + _p_value(score["p"])
            + (" *" if score["significant"] else "  ")
            for score in _columns(variant[metric])
        ]
        rows.append([variant["name"], *cells])
    return rows


def noise_note(comparison: dict[str, Any]) -> str:
    seeds = len(comparison["seeds"])
    if seeds < 2:
        return "One seed says nothing about seed noise: no difference has been tested."
    return (
        f"* exceeds seed noise: Welch's t-test over {seeds} seeds, Holm-corrected within each "
        "column, p < 0.05. No star means that a difference was not shown, not that there is none."
    )


def _p_value(p: float | None) -> str:
    if p is None:
        return ""
    return " (p<0.001)" if p < 0.001 else f" (p={p:.3f})"


def _column_names(comparison: dict[str, Any]) -> list[str]:
    regimes = list(comparison["variants"][0]["psnr"]["groups"])
    return [*regimes, "mean of regimes"] if len(regimes) > 1 else regimes


def _columns(scores: dict[str, Any]) -> list[dict[str, Any]]:
    groups = list(scores["groups"].values())
    return [*groups, scores["regime_mean"]] if len(groups) > 1 else groups
