import io
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from gradsurgery_integrations.cameras import PAIRINGS, AltitudeBalancedSampler

LABELS = np.array([0] * 7 + [1] * 30)


def sampler_of(**options):
    return AltitudeBalancedSampler(**{"labels": LABELS, **options})


def draw(sampler, steps):
    drawn = []
    for _ in range(steps):
        drawn.append(next(sampler))
        for index in drawn[-1].values():
            sampler.record_loss(index, torch.tensor(index * 7 % 11.0, requires_grad=True))
    return drawn


def flat(steps):
    return [index for step in steps for index in step.values()]


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, **({"weights_only": True} if torch.__version__ >= "1.13" else {}))


@pytest.mark.parametrize("pairing", PAIRINGS)
def test_upcoming_views_are_the_next_and_change_nothing(pairing):
    options = {"labels": [0] * 3 + [1] * 6, "pairing": pairing, "rank": 1, "world_size": 2}
    sampler, twin = (AltitudeBalancedSampler(**options) for _ in range(2))
    expected = [view for _ in range(20) for view in next(twin).values()]
    for drawn in range(0, 24, 2):
        assert sampler.upcoming(7) == expected[drawn : drawn + 7]
        assert list(next(sampler).values()) == expected[drawn : drawn + 2]


def test_a_step_has_one_view_of_each_regime():
    for step in draw(sampler_of(), 40):
        assert {name: LABELS[index] for name, index in step.items()} == {"near": 0, "far": 1}
        assert all(type(index) is int for index in step.values())
    assert list(next(sampler_of(labels=[0, 1, 2]))) == ["near", "mid", "far"]


def test_one_regime_gives_plain_random_pairs():
    single = sampler_of(labels=[0] * 37, ratio={"near": 2, "far": 1})
    assert draw(single, 50) == draw(sampler_of(pairing="random"), 50)


def test_the_seed_alone_decides():
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    assert draw(sampler_of(seed=3), 20) == draw(sampler_of(seed=3), 20) != draw(sampler_of(), 20)
    assert torch.equal(before[0], torch.get_rng_state())
    assert np.array_equal(before[1], np.random.get_state()[1])


@given(st.sampled_from(PAIRINGS), st.integers(1, 4), st.integers(1, 3))
def test_no_view_repeats_early_on_any_rank(pairing, views, ranks):
    options = {"pairing": pairing, "views_per_step": views, "world_size": ranks}
    runs = [draw(sampler_of(rank=rank, **options), 60) for rank in range(ranks)]
    counts = np.zeros(len(LABELS), int)
    for steps in zip(*runs):
        assert len({tuple(step) for step in steps}) == 1, "ranks agree on the group names"
        assert len(set(flat(steps))) == views * ranks
        np.add.at(counts, flat(steps), 1)
        decks = [counts[:7], counts[7:]] if pairing == "balanced" else [counts]
        assert all(np.ptp(deck) <= 1 for deck in decks)


def test_more_views_than_cameras():
    assert sorted(next(sampler_of(labels=[0, 1], views_per_step=4)).items()) == [
        ("far", 1),
        ("far#2", 1),
        ("near", 0),
        ("near#2", 0),
    ]


@pytest.mark.parametrize("views", [1, 2, 3])
def test_the_ratio_is_kept_and_can_change(views):
    sampler = sampler_of(views_per_step=views, ratio={"far": 2, "near": 1})
    assert Counter(LABELS[flat(draw(sampler, 30))]) == {0: 10 * views, 1: 20 * views}
    sampler.ratio = [4, 1]
    assert sampler.ratio == {"near": 0.8, "far": 0.2}
    assert Counter(LABELS[flat(draw(sampler, 30))]) == {0: 24 * views, 1: 6 * views}
    sampler.ratio = [0, 1]
    assert set(LABELS[flat(draw(sampler, 30))]) == {1}


def test_active_pairs_differ_more_in_loss_than_random_ones():
    def disparity(pairing):
        sampler = sampler_of(labels=[0] * 160, pairing=pairing)
        for index in range(160):
            sampler.record_loss(index, index)
        return np.mean([b - a for a, b in islice(sampler, 400)])

    assert abs(disparity("random")) < 10
    assert disparity("active") > 70


@given(st.sampled_from(PAIRINGS), st.integers(1, 3), st.integers(0, 50))
def test_resume_is_exact(pairing, views, stop):
    sampler = sampler_of(pairing=pairing, views_per_step=views, seed=5)
    if pairing == "balanced":
        sampler.ratio = [2, 5]
    draw(sampler, stop)
    state = sampler.state_dict()
    expected = draw(sampler, 60)
    resumed = sampler_of(pairing=pairing, views_per_step=views)
    resumed.load_state_dict(through_a_file(state))
    assert draw(resumed, 60) == expected


def test_one_ranks_state_resumes_every_rank():
    first, second, resumed = (sampler_of(rank=rank, world_size=2) for rank in (0, 1, 1))
    draw(first, 9), draw(second, 9)
    resumed.load_state_dict(first.state_dict())
    assert draw(resumed, 20) == draw(second, 20)


def test_ranks_default_to_those_of_torch_distributed(monkeypatch):
    expected = draw(sampler_of(rank=2, world_size=3), 5)
    for name, value in {"is_initialized": True, "get_rank": 2, "get_world_size": 3}.items():
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    assert draw(sampler_of(), 5) == expected
    assert sampler_of(world_size=1).rank == 0


def train(sampler, steps, workers):
    """Returns the batches, and the state after the tenth."""
    loader = DataLoader(range(len(LABELS)), batch_sampler=sampler, num_workers=workers)
    batches, state = [], None
    for views, batch in islice(sampler.track(loader), steps):
        assert list(views.values()) == batch.tolist()
        for index in views.values():
            sampler.record_loss(index, index % 5)
        batches.append(views)
        if len(batches) == 10:
            state = through_a_file(sampler.state_dict())
    return batches, state


@pytest.mark.parametrize(("pairing", "workers"), [("balanced", 0), ("balanced", 2), ("active", 2)])
def test_a_data_loader_resumes_exactly_despite_prefetching(pairing, workers):
    unbroken, state = train(sampler_of(pairing=pairing), 50, workers)
    resumed = sampler_of(pairing=pairing)
    resumed.load_state_dict(state)
    assert train(resumed, 40, workers)[0] == unbroken[10:]


def test_leaving_a_loader_loses_no_step():
    sampler = sampler_of()
    assert train(sampler, 4, workers=2)[0] + draw(sampler, 9) == draw(sampler_of(), 13)


def test_an_untracked_loader_works_but_cannot_be_saved():
    sampler = sampler_of()
    batch = next(iter(DataLoader(range(len(LABELS)), batch_sampler=sampler)))
    assert batch.tolist() == flat(draw(sampler_of(), 1))
    with pytest.raises(ValueError, match=r"sampler\.track"):
        sampler.state_dict()


def test_misuse_of_track_is_explained():
    sampler = sampler_of()
    with pytest.raises(ValueError, match="batch_sampler=this sampler"):
        next(sampler.track(DataLoader(range(37))))
    batches = sampler.track(DataLoader(range(37), batch_sampler=sampler))
    next(batches)
    sampler.load_state_dict(sampler_of().state_dict())
    with pytest.raises(ValueError, match="start a new loop"):
        next(batches)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({**sampler_of().state_dict(), "version": 2}, "newer gradsurgery"),
        (sampler_of(labels=[0, 1]).state_dict(), "camera count 2"),
        (sampler_of(labels=LABELS[::-1]).state_dict(), "regime checksum"),
        (sampler_of(pairing="random").state_dict(), "pairing 'random'"),
        (sampler_of(rank=0, world_size=2).state_dict(), "world_size 2"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(state, message):
    sampler = sampler_of()
    with pytest.raises(ValueError, match=message):
        sampler.load_state_dict(state)
    assert draw(sampler, 5) == draw(sampler_of(), 5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pairing": "best"}, "balanced, random, active"),
        ({"views_per_step": 0}, "views_per_step must be"),
        ({"seed": -1}, "seed must be"),
        ({"ratio": [1]}, "one weight for each"),
        ({"ratio": [0, 0]}, "not all zero"),
        ({"ratio": {"street": 1}}, "the regimes are"),
        ({"ratio": [1, 2], "pairing": "random"}, "needs balanced pairing"),
        ({"world_size": 2}, "needs a rank"),
        ({"rank": 2, "world_size": 2}, "from 0 to 1"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(ValueError, match=message):
        sampler_of(**options)


def test_a_printed_sampler_shows_the_regimes_that_it_found():
    sampler = AltitudeBalancedSampler(labels=["street"] * 3 + ["air"] * 5)
    for part in ("8 cameras", "street: 3", "air: 5", "balanced pairing", sampler.regimes.reason):
        assert part in str(sampler)
