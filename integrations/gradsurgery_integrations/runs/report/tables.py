"""Tables as rows of text, header first, for both the terminal and the pages."""

from __future__ import annotations

from typing import Any

Rows = list[list[str]]


def score_table(metrics: dict[str, Any]) -> Rows:
    columns = {"PSNR": ("psnr", 2), "SSIM": ("ssim", 3)}
    if "lpips_network" in metrics:
        columns[f"LPIPS ({metrics['lpips_network']})"] = "lpips", 3

    def row(name: str, scores: dict[str, Any], views: object) -> list[str]:
        return [
            name,
            *(f"{scores[key]:.{digits}f}" for key, digits in columns.values()),
            str(views),
        ]

    rows = [["Regime", *columns, "Views"]]
    rows += [row(name, group, group["views"]) for name, group in metrics["groups"].items()]
    if len(metrics["groups"]) > 1:
        rows.append(row("mean of regimes", metrics["regime_mean"], ""))
        rows.append(row("all views", metrics, len(metrics["views"])))
    return rows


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
    digits = 2 if metric == "psnr" else 3
    rows = [[metric.upper(), *_column_names(comparison), "Gaussians", "Seconds"]]
    for variant in comparison["variants"]:
        cells = [
            f"{score['mean']:.{digits}f}"
            + ("" if score["sd"] is None else f" ± {score['sd']:.{digits}f}")
            for score in _columns(variant[metric])
        ]
        cost = [f"{variant['gaussians']:,.0f}", f"{variant['seconds']:.1f}"]
        rows.append([variant["name"], *cells, *cost])
    return rows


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
