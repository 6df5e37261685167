"""`Recipe`, and the recipes that have a name."""

import math
from dataclasses import dataclass
from typing import Any

from gradsurgery_integrations.training.recipes.options import parse_assignment, require


@dataclass(frozen=True)
class Recipe:
    """How views are drawn, reconciled and stepped on. Flags override the named recipe."""

    views_per_step: int | None = 1
    """Views rendered for each optimizer step. None is one, or two if you change the default
    recipe's rule, scope, pairing, grouping or ratio, which need a second."""
    pairing: str | None = "random"
    """How a step's views are drawn: balanced (across regimes), random, or active (by loss).
    None is random for one view and balanced for several."""
    grouping: str = "auto"
    """How cameras are split into regimes, as for `gradsurgery cameras`."""
    ratio: tuple[float, ...] = ()
    """Each regime's weight under balanced pairing, nearest first. Empty is equal weights."""
    rule: str = "sum"
    """How the views' gradients are reconciled: sum, symmetric, mgda, cagrad, ..."""
    scope: str | None = None
    """Where conflict is judged: global, tensor or row. None is the rule's own default."""
    rule_options: tuple[str, ...] = ()
    """Options of the rule, each as NAME=VALUE."""
    unit_length: bool = False
    """Scale each step's gradient to one length, so that near views do not drown far ones."""
    short_memory: bool = False
    """Give Adam betas of 0.8 and 0.99, not 0.9 and 0.999, to keep up with a changing model."""
    lr_scale: float = 1.0
    """Factor on every learning rate of the backbone."""
    fit_decay: bool = False
    """Fit the positions' decay into the run. 3DGS spreads it over 30,000 steps in any run."""
    boost: bool = False
    """Raise the learning rates of a short run, by more the shorter it is."""
    late_decay: float = 1.0
    """Factor that all learning rates decay to over the end of the run. 1 is no decay."""
    antialiased: bool = False
    """Filter as Mip-Splatting does on screen: a narrower blur, with opacity compensated for it."""
    sharp_start: bool = False
    """Start Gaussians smaller and more opaque than 3DGS does. Not used by Scaffold-GS."""
    backdrop: bool = False
    """Start with distant Gaussians where photos have no points: a sky. Not used by Scaffold-GS."""
    fill_gaps: bool = False
    """Start with Gaussians on plain surfaces that have no points. Not used by Scaffold-GS."""
    long_axis_split: bool = False
    """Densify by halving Gaussians across their longest axis. Not used by Scaffold-GS."""
    few_view_dropout: bool = False
    """With under 30 training views, hide a random few of the Gaussians from each render."""
    exposure: bool = False
    """Fit each photo's exposure and colour. Held-out views borrow theirs from nearby cameras."""
    size_limit: bool = False
    """Keep Gaussians narrow near cameras, so that viewers draw them alike. Not in Scaffold-GS."""
    prune_unused: bool = False
    """Replace the Gaussians that the photos depend on least. Not used by Scaffold-GS."""
    prune_large: bool = True
    """Prune Gaussians above a tenth of the scene extent, as 3DGS does. That can take the sky."""
    sh_degree: int = 3
    """Highest degree of spherical harmonics, 0 to 3."""

    @property
    def views(self) -> int:
        """`views_per_step`, with None worked out."""
        if self.views_per_step is not None:
            return self.views_per_step
        default = RECIPES["default"]
        return 1 + any(getattr(self, name) != getattr(default, name) for name in _FOR_TWO_VIEWS)

    @property
    def drawing(self) -> str:
        """`pairing`, with None worked out."""
        if self.pairing is not None:
            return self.pairing
        return "balanced" if self.views > 1 or self.ratio else "random"

    def check(self) -> None:
        """Refuse values out of range. The rule and the sampler check their own names."""
        require("views_per_step", self.views, self.views >= 1, "at least 1")
        require("lr_scale", self.lr_scale, 0 < self.lr_scale < math.inf, "positive")
        require("late_decay", self.late_decay, 0 < self.late_decay <= 1, "in (0, 1]")
        require("sh_degree", self.sh_degree, 0 <= self.sh_degree <= 3, "0, 1, 2 or 3")

    def rule_arguments(self) -> dict[str, Any]:
        return dict(map(parse_assignment, self.rule_options))


_FOR_TWO_VIEWS = ("pairing", "grouping", "ratio", "rule", "scope", "rule_options")

#: The recipes that `--recipe` names.
RECIPES = {
    "default": Recipe(
        views_per_step=None,
        pairing=None,
        rule="gradnorm",
        unit_length=True,
        short_memory=True,
        fit_decay=True,
        boost=True,
        late_decay=0.1,
        antialiased=True,
        sharp_start=True,
        backdrop=True,
        long_axis_split=True,
        few_view_dropout=True,
        exposure=True,
        size_limit=True,
        prune_unused=True,
        prune_large=False,
    ),
    "vanilla": Recipe(),
    "two_view": Recipe(views_per_step=2),
    "crossgrad": Recipe(views_per_step=2, pairing="balanced", grouping="median", rule="symmetric"),
}


def named_recipe(name: str) -> Recipe:
    require("recipe", name, name in RECIPES, "one of " + ", ".join(RECIPES))
    return RECIPES[name]
