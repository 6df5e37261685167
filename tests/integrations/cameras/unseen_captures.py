"""Kinds of capture that are only scored. Keep them out of tuning, or their score means nothing."""

from dataclasses import replace

import numpy as np

from tests.integrations.cameras.captures import some
from tests.integrations.cameras.layouts import (
    ell,
    facing,
    fly,
    heading,
    line,
    misregistered,
    orbit,
    shots,
    street_grid,
    survey,
    walk,
)


def winding(rng, size):
    headings = np.cumsum(rng.normal(0, 0.6, 20))
    corners = np.cumsum(heading(headings, 0)[:, :2], axis=0) * size / 20
    return corners - corners.mean(axis=0)


def trail_under_an_orbit(rng):
    size = rng.uniform(80, 250)
    air = orbit(rng, some(rng) // 2, size * rng.uniform(0.5, 1), rng.uniform(40, 120))
    return walk(rng, some(rng), winding(rng, size)) + air.labelled(1)


def winding_road_with_a_chase_drone(rng):
    road = winding(rng, rng.uniform(300, 1500))
    return walk(rng, some(rng), road) + fly(rng, some(rng), road, rng.uniform(30, 80)).labelled(1)


def orbit_under_a_survey(rng):
    air = survey(rng, some(rng), rng.uniform(100, 400), rng.uniform(50, 120))
    return orbit(rng, some(rng) // 3, rng.uniform(5, 15), 1.6) + air.labelled(1)


def five_lens_rig_over_streets(rng):
    stations = survey(rng, some(rng) // 3, 400, rng.uniform(80, 150), -90)
    positions = np.repeat(stations.positions, 5, axis=0)
    forward = np.tile(heading(np.arange(5) * np.pi / 2, [-45] * 4 + [-90]), (len(stations), 1))
    air = shots(rng, positions, forward, positions[:, 2] / -forward[:, 2])
    return walk(rng, some(rng), street_grid(250)) + air.labelled(1)


def two_terraces_under_a_survey(rng):
    ground = walk(rng, some(rng), ell(60), 8) + walk(rng, some(rng), ell(60), 8).moved(
        [90, 0, rng.uniform(3, 10)]
    )
    return ground + survey(rng, some(rng), 300, rng.uniform(70, 140)).labelled(1)


def mixed_phones_and_a_drone_with_strays(rng):
    ground = walk(rng, some(rng), winding(rng, 200))
    ground = replace(ground, rolls=ground.rolls + np.pi / 2 * (rng.random(len(ground)) < 0.4))
    air = survey(rng, some(rng) // 3, 200, rng.uniform(50, 100))
    return misregistered(rng, ground + air.labelled(1), 0.02)


def winding_climb(rng):
    road = walk(rng, some(rng), winding(rng, 600))
    return road.moved(np.outer(np.linspace(0, rng.uniform(10, 70), len(road)), [0, 0, 1]))


def loop_around_a_block(rng):
    corners = ell(rng.uniform(40, 200))
    return walk(rng, some(rng), [*corners, (corners[0][0], corners[2][1]), corners[0]])


def crosshatch_survey(rng):
    height = rng.uniform(60, 120)
    oblique = fly(
        rng, some(rng), [(y, x) for x, y in street_grid(300)], height + rng.normal(0, 2), -60
    )
    return survey(rng, some(rng), 300, height, -90) + oblique


def tower_inspection(rng):
    heights = np.repeat(np.arange(rng.integers(3, 9)) * rng.uniform(4, 8), 24)
    inward = heading(np.arange(len(heights)) * np.pi / 12, 0)
    positions = -15 * inward + np.outer(heights, [0, 0, 1]) + rng.normal(0, 0.3, inward.shape)
    return shots(rng, positions, inward + rng.normal(0, 0.03, inward.shape), 10)


def tourists_at_a_facade(rng):
    count = some(rng)
    places = heading(rng.normal(0, 0.5, count), 0) * rng.lognormal(3.5, 0.4, (count, 1))
    return facing(rng, places + rng.normal([0, 0, 1.6], 0.15, (count, 3)), (0, 0, 8))


def out_and_back_flight(rng):
    height = rng.uniform(50, 100)
    there = fly(rng, some(rng), line(800), height, -60)
    return there + fly(rng, some(rng), line(800, rng.uniform(15, 40))[::-1], height, -60)


UNSEEN_HYBRID = {
    make.__name__: make
    for make in (
        trail_under_an_orbit,
        winding_road_with_a_chase_drone,
        orbit_under_a_survey,
        five_lens_rig_over_streets,
        two_terraces_under_a_survey,
        mixed_phones_and_a_drone_with_strays,
    )
}
UNSEEN_SINGLE = {
    make.__name__: make
    for make in (
        winding_climb,
        loop_around_a_block,
        crosshatch_survey,
        tower_inspection,
        tourists_at_a_facade,
        out_and_back_flight,
    )
}
