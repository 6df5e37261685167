"""Kinds of capture. Each takes a generator and draws its own sizes, counts and noise."""

import numpy as np

from tests.integrations.cameras.layouts import (
    ell,
    facing,
    fly,
    heading,
    hills,
    line,
    misregistered,
    orbit,
    rows,
    shots,
    slope,
    street_grid,
    survey,
    walk,
)

HYBRID, SINGLE = {}, {}


def hybrid(make):
    HYBRID[make.__name__] = make
    return make


def single(make):
    SINGLE[make.__name__] = make
    return make


def some(rng):
    return int(rng.integers(60, 300))


def block(rng, ground, air, height=None):
    size = rng.uniform(100, 300)
    path = [line, ell, street_grid][rng.integers(3)](size)
    height = rng.uniform(50, 200) if height is None else height
    return walk(rng, ground, path) + survey(rng, air, size * rng.uniform(1, 2), height).labelled(1)


@hybrid
def streets_under_a_survey(rng):
    return block(rng, some(rng), some(rng))


@hybrid
def long_street_under_a_flight(rng):
    path = line(rng.uniform(500, 3000))
    return walk(rng, 2 * some(rng), path) + fly(
        rng, some(rng), path, rng.uniform(40, 120)
    ).labelled(1)


@hybrid
def corridor_beside_a_flight(rng):
    length, height = rng.uniform(200, 1000), rng.uniform(40, 120)
    flight = fly(rng, some(rng), line(length, height * rng.uniform(0.5, 1.5)), height)
    return walk(rng, 2 * some(rng), line(length)) + flight.labelled(1)


@hybrid
def hillside_under_a_level_flight(rng):
    ground = walk(rng, some(rng), street_grid(200)).draped(slope(rng))
    return ground + survey(rng, some(rng), 300, rng.uniform(90, 160)).labelled(1)


@hybrid
def hillside_under_a_following_flight(rng):
    return block(rng, some(rng), some(rng)).draped(slope(rng))


@hybrid
def rolling_hills_under_a_flight(rng):
    size = rng.uniform(400, 1000)
    ground = walk(rng, 2 * some(rng), street_grid(size))
    return (ground + survey(rng, some(rng), size, rng.uniform(50, 120)).labelled(1)).draped(
        hills(rng, size)
    )


@hybrid
def one_aerial_in_twenty(rng):
    air = int(rng.integers(5, 25))
    return block(rng, 20 * air, air)


@hybrid
def one_ground_in_twenty(rng):
    ground = int(rng.integers(5, 25))
    return block(rng, ground, 20 * ground)


@hybrid
def drone_at_mixed_heights(rng):
    air = int(rng.integers(15, 200))
    return block(rng, some(rng), air, rng.uniform(35, rng.uniform(100, 200), air))


@hybrid
def low_and_high_orbit(rng):
    radius = rng.uniform(8, 20)
    high = orbit(rng, some(rng) // 2, radius * rng.uniform(1.5, 4), radius * rng.uniform(1.5, 4))
    return orbit(rng, some(rng) // 2, radius, 1.5) + high.labelled(1)


@hybrid
def tight_and_wide_orbit(rng):
    wide = orbit(rng, some(rng) // 2, rng.uniform(8, 20), 1.5)
    return orbit(rng, some(rng) // 2, 3, 1.5) + wide.labelled(1)


@hybrid
def low_and_high_survey(rng):
    size, height, pitch = rng.uniform(100, 250), rng.uniform(25, 50), rng.choice([-90, -50])
    high = survey(rng, some(rng) // 2, 1.5 * size, height * rng.uniform(2.5, 5), pitch)
    return survey(rng, some(rng), size, height, pitch) + high.labelled(1)


@hybrid
def three_heights(rng):
    size, height, pitch = rng.uniform(100, 300), rng.uniform(45, 70), rng.choice([-90, -50])
    low = survey(rng, some(rng), size, height, pitch).labelled(1)
    high = survey(rng, some(rng), 2 * size, height * rng.uniform(3, 5), pitch).labelled(2)
    return walk(rng, some(rng), ell(size)) + low + high


@hybrid
def a_dozen_cameras(rng):
    ground = walk(rng, int(rng.integers(4, 10)), ell(30))
    return ground + orbit(rng, int(rng.integers(4, 8)), 50, rng.uniform(50, 90)).labelled(1)


@hybrid
def hybrid_with_strays(rng):
    return misregistered(rng, block(rng, some(rng), some(rng) // 2), rng.uniform(0.01, 0.04))


@single
def long_street(rng):
    return walk(rng, some(rng), line(rng.uniform(200, 3000)))


@single
def l_shaped_street(rng):
    return walk(rng, some(rng), ell(rng.uniform(50, 500)))


@single
def grid_of_streets(rng):
    return walk(rng, 2 * some(rng), street_grid(rng.uniform(100, 600)))


@single
def streets_on_a_hillside(rng):
    path = [line, ell, street_grid][rng.integers(3)](rng.uniform(100, 600))
    return walk(rng, some(rng), path).draped(slope(rng))


@single
def streets_over_hills(rng):
    size = rng.uniform(200, 1000)
    path = [line, ell, street_grid][rng.integers(3)](size)
    return walk(rng, some(rng), path).draped(hills(rng, size))


@single
def flat_street_then_a_climb(rng):
    start, grade = rng.uniform(0, 150), rng.uniform(0.05, 0.2)
    return walk(rng, some(rng), line(400)).draped(lambda p: grade * (p[:, 0] - start).clip(0))


@single
def two_sites(rng):
    other = walk(rng, some(rng) // 2, ell(30), depth=8).moved(
        [rng.uniform(100, 500), 0, rng.normal(0, 5)]
    )
    return walk(rng, some(rng), street_grid(40), depth=8) + other


@single
def survey_with_far_apart_rows(rng):
    count, pitch = int(rng.integers(3, 7)), rng.choice([-90, -50])
    path = rows(300, count * rng.uniform(30, 120), count)
    legs = [path[i : i + 2] for i in range(0, len(path), 2)]
    first, *rest = (fly(rng, 40, leg, 80, pitch) for leg in legs)
    return sum(rest, first)


@single
def survey_over_hills(rng):
    size = rng.uniform(200, 600)
    return survey(rng, some(rng), size, 100).draped(hills(rng, size))


@single
def two_surveys_at_nearly_one_height(rng):
    return survey(rng, some(rng), 300, 80, -90) + survey(
        rng, some(rng), 300, rng.uniform(84, 95), -90
    )


@single
def rings_around_an_object(rng):
    heights = np.linspace(rng.uniform(0, 1), rng.uniform(1.5, 2.8), rng.integers(2, 5))
    first, *rest = (orbit(rng, some(rng) // 3, rng.uniform(3.8, 4.2), height) for height in heights)
    return sum(rest, first)


@single
def hemisphere(rng):
    count = some(rng)
    elevation = np.degrees(np.arcsin(rng.uniform(0, 1, count)))
    return facing(rng, 4 * heading(rng.uniform(0, 7, count), elevation))


@single
def forward_facing(rng):
    grid = np.stack(
        np.meshgrid(np.linspace(-1, 1, 7), 0, np.linspace(-0.6, 0.6, rng.integers(2, 6))), -1
    ).reshape(-1, 3)
    return facing(rng, grid + rng.normal(0, 0.04, grid.shape), (0, rng.uniform(3, 30), 0))


@single
def room(rng):
    count = some(rng)
    positions = rng.uniform([-3, -2, 0.8], [3, 2, 2], (count, 3))
    forward = heading(rng.uniform(0, 7, count), rng.normal(-10, 15, count))
    return shots(rng, positions, forward, 3 * rng.lognormal(0, 0.35, count))


@single
def a_handful_of_cameras(rng):
    count = int(rng.integers(2, 14))
    return walk(rng, count, ell(20)) if rng.random() < 0.5 else orbit(rng, count, 4, 1)


@single
def single_with_strays(rng):
    make = [long_street, grid_of_streets, survey_over_hills, rings_around_an_object][
        rng.integers(4)
    ]
    return misregistered(rng, make(rng), rng.uniform(0.01, 0.04))
