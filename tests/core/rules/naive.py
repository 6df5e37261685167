"""Each rule on whole float64 vectors, straight from its paper's formula. Slow and simple."""

import itertools

import numpy as np
from scipy import optimize


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def symmetric(g, threshold=0.0):
    return sum(on_dual_cone(g, v) if (unit(g) @ unit(v)).min() < -threshold else v for v in g)


def symmetric_pair(g, eps):
    return sum(a - min(a @ b, 0) / (b @ b + eps) * b for a, b in itertools.permutations(g))


def pcgrad_outcomes(g):
    """The result for every possible order of the projections."""

    def projected(gradient, others):
        for other in others:
            gradient = gradient - min(gradient @ other, 0) / (other @ other) * other
        return gradient

    choices = [
        [projected(own, order) for order in itertools.permutations(np.delete(g, i, 0))]
        for i, own in enumerate(g)
    ]
    return [sum(choice) for choice in itertools.product(*choices)]


def mgda_weights(g):
    """The best of the nearest points to zero on all the hull's faces."""
    candidates = []
    for size in range(1, len(g) + 1):
        for first, *rest in itertools.combinations(range(len(g)), size):
            weights = np.zeros(len(g))
            weights[rest] = np.linalg.lstsq((g[rest] - g[first]).T, -g[first], rcond=None)[0]
            weights[first] = 1 - weights.sum()
            if weights.min() >= 0:
                candidates.append(weights)
    return min(candidates, key=lambda weights: np.linalg.norm(weights @ g))


def cagrad(g, c=0.5):
    mean = g.mean(0)
    radius = c * np.linalg.norm(mean)
    best = optimize.minimize(
        lambda w: (w @ g) @ mean + radius * np.linalg.norm(w @ g),
        np.full(len(g), 1 / len(g)),
        jac=lambda w: g @ (mean + radius * unit(w @ g)),
        bounds=[(0, 1)] * len(g),
        constraints={"type": "eq", "fun": lambda w: w.sum() - 1},
        method="SLSQP",
        options={"ftol": 1e-16, "maxiter": 1000},
    )
    return mean + radius * unit(best.x @ g)


def on_dual_cone(g, vector):
    """Moreau: what is left of a vector after its projection on the polar cone."""
    return vector + optimize.nnls(-unit(g).T, vector, maxiter=10_000)[0] @ unit(g)


def shares(g, preference):
    weights = np.ones(len(g)) if preference is None else np.array(preference, dtype=float)
    return weights / weights.sum()


def config(g, preference=None):
    direction = unit(np.linalg.pinv(unit(g), rcond=1e-9) @ shares(g, preference))
    return (g @ direction).sum() * direction


def imtl_g(g):
    differences, unit_differences = g[0] - g[1:], unit(g[0]) - unit(g[1:])
    rest = g[0] @ unit_differences.T @ np.linalg.inv(differences @ unit_differences.T)
    return (1 - rest.sum()) * g[0] + rest @ g[1:]


def aligned_mtl(g, preference=None):
    left, singular, right = np.linalg.svd(g, full_matrices=False)
    rank = (singular > 1e-9 * singular[0]).sum()
    return singular[rank - 1] * shares(g, preference) @ left[:, :rank] @ right[:rank]


def fairgrad(g, alpha=2.0):
    """Exact minimisation in one weight at a time."""
    gram, weights = g @ g.T, np.ones(len(g))
    for _ in range(5000):
        before = weights.copy()
        for i in range(len(g)):
            others = gram[i] @ weights - gram[i, i] * weights[i]
            weights[i] = optimize.brentq(
                lambda w, a, b: a * w + b - w ** (-1 / alpha),
                1e-12,
                1e9,
                (gram[i, i], others),
                1e-15,
            )
        if np.allclose(before, weights, rtol=1e-11, atol=0):
            break
    return weights @ g


def gradnorm(g, rates=1.0):
    weights = rates / np.linalg.norm(g, axis=1)
    return len(g) * weights / weights.sum() @ g


def gradvac_pair(rounds, beta):
    targets = [0.0, 0.0]
    for g in rounds:
        total, cosine = g.sum(0), unit(g[0]) @ unit(g[1])
        for i, target in enumerate(targets):
            if cosine < target:
                gap = target * np.sqrt(1 - cosine**2) - cosine * np.sqrt(1 - target**2)
                total += np.linalg.norm(g[i]) * gap / np.sqrt(1 - target**2) * unit(g[1 - i])
            targets[i] = (1 - beta) * target + beta * cosine
        yield total


def trimmed_mean(g, trim=None):
    trim = min(1, (len(g) - 1) // 2) if trim is None else trim
    return np.sort(g, axis=0)[trim : len(g) - trim].mean(0)


DETERMINISTIC = {
    "sum": lambda g: g.sum(0),
    "mean": lambda g: g.mean(0),
    "weighted": lambda g, weights=1.0: (g.T * weights).sum(1),
    "symmetric": symmetric,
    "confidence_gated": lambda g, threshold=0.3: symmetric(g, threshold=threshold),
    "mgda": lambda g: mgda_weights(g) @ g,
    "cagrad": cagrad,
    "upgrad": lambda g, preference=None: shares(g, preference) @ [on_dual_cone(g, v) for v in g],
    "dualproj": lambda g, preference=None: on_dual_cone(g, shares(g, preference) @ g),
    "config": config,
    "imtl_g": imtl_g,
    "aligned_mtl": aligned_mtl,
    "nash_mtl": lambda g: fairgrad(g, alpha=1.0),
    "fairgrad": fairgrad,
    "gradnorm": gradnorm,
    "trimmed_mean": trimmed_mean,
    # In the first round, with losses of one. test_loss_rules.py goes on from there.
    "uncertainty": lambda g: g.sum(0) / 2,
    "dwa": lambda g: g.sum(0),
    "famo": lambda g: g.mean(0),
    "geometric": lambda g: g.mean(0),
    "stch": lambda g: g.mean(0) / len(g),
    "db_mtl": lambda g: np.linalg.norm(g, axis=1).max() * unit(g).sum(0),
}
