import io

import numpy as np
import pytest
import torch
from torch.nn.functional import interpolate

from gradsurgery_integrations.splatting import Exposure

COUNT = 40


def poses_at(places, turns=0.0):
    """Cameras along the x axis, turned about the y axis."""
    poses = np.tile(np.eye(4), (len(places), 1, 1))
    poses[:, 0, 3] = places
    poses[:, 0, 0] = poses[:, 2, 2] = np.cos(turns)
    poses[:, 0, 2], poses[:, 2, 0] = np.sin(turns), -np.sin(turns)
    return poses


def picture(device="cpu"):
    coarse = torch.rand(1, 3, 4, 6, generator=torch.Generator().manual_seed(0))
    return (0.1 + 0.5 * interpolate(coarse, scale_factor=8)[0].permute(1, 2, 0)).to(device)


def fitted(poses, log_gains):
    """An `Exposure` that knows these gains, which are centred."""
    exposure, table = Exposure(poses), torch.zeros(len(poses), 2, 3)
    table[:, 0] = torch.tensor(log_gains)[:, None]
    exposure.load_state_dict({**exposure.state_dict(), "table": table})
    return exposure


def fit_pair(image, photos, visits=12, **options):
    exposure = Exposure(poses_at([0, 1]))
    for _ in range(visits):
        shown = [exposure.fit(image, photos[i], i, progress=0.5, **options) for i in (0, 1)]
    return exposure, shown


def test_it_finds_each_channels_gain_and_offset_in_a_few_visits(device):
    image = picture(device)
    truth = image.new_tensor([[0.2, 0.0, -0.1], [0.02, -0.02, 0.0]])
    photos = [image * (sign * truth[0]).exp() + sign * truth[1] for sign in (1, -1)]
    exposure, shown = fit_pair(image, photos, visits=8)
    torch.testing.assert_close(exposure.of_photo(0), truth, atol=0.015, rtol=0)
    torch.testing.assert_close(shown, photos, atol=0.005, rtol=0)


def test_a_model_that_starts_too_dark_ends_with_the_typical_photos_look():
    truth, gains = picture(), [0.7, 1.0, 1.0, 1 / 0.7]
    model, exposure = (0.5 * truth).requires_grad_(), Exposure(poses_at(range(4)))
    adam = torch.optim.Adam([model], 0.003)
    for step in range(600):
        photo = truth * gains[step % 4]
        (exposure.fit(model, photo, step % 4, progress=step / 600) - photo).abs().mean().backward()
        adam.step()
        adam.zero_grad()
    assert (model / truth).mean().item() == pytest.approx(1, abs=0.02)
    assert exposure.of_photo(0)[0].exp().tolist() == pytest.approx([0.7] * 3, abs=0.03)


def test_burnt_out_pixels_neither_bias_the_gain_nor_pull_on_the_model():
    image = (1.5 * picture()).requires_grad_()
    photos = [(image.detach() * gain).clamp_max(1) for gain in (1.6, 1 / 1.6)]
    exposure, shown = fit_pair(image, photos)
    assert exposure.of_photo(0)[0].exp().tolist() == pytest.approx([1.6] * 3, rel=0.02)
    shown[0].sum().backward()
    assert not image.grad[image > 0.7].any()
    assert image.grad[image < 0.6].all()


def test_masked_pixels_teach_nothing_and_a_passer_by_little():
    image, mask = picture(), torch.ones(32, 48, dtype=torch.bool)
    mask[:, :5] = False
    clean = [image * 1.2, image / 1.2]
    spoiled = [clean[0] * mask[..., None], clean[1]]
    expected, found = (fit_pair(image, each, mask=mask)[0].of_photo(0) for each in (clean, spoiled))
    assert found.equal(expected)
    torch.testing.assert_close(fit_pair(image, spoiled)[0].of_photo(0), expected, atol=0.03, rtol=0)


def test_early_broken_and_wholly_masked_renders_change_nothing():
    exposure, image = Exposure(poses_at([0, 1])), picture()
    assert exposure.fit(image, image / 2, 0, progress=0.0) is image
    exposure.fit(image * float("nan"), image, 0, progress=0.5)
    exposure.fit(image, image / 2, 0, progress=0.5, mask=torch.zeros(32, 48))
    assert not exposure.state_dict()["table"].any()


@pytest.mark.parametrize(
    "layout", [lambda x: x[None], lambda x: x.permute(2, 0, 1), lambda x: x.double()]
)
def test_other_trainers_layouts_give_the_same(layout):
    image = picture()
    photos = [image * 1.2, image / 1.2]
    exposure, shown = fit_pair(layout(image), [layout(photo) for photo in photos])
    expected = layout(fit_pair(image, photos)[1][1])
    torch.testing.assert_close(shown[1], expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(Exposure.apply(layout(image), exposure.of_photo(1)), shown[1])


@pytest.mark.parametrize(("unit", "origin"), [(1, 0), (1e-3, 0), (50, 1e6)])
def test_a_view_borrows_exposure_that_goes_with_position(unit, origin):
    places = np.linspace(-np.pi, np.pi, COUNT)
    exposure = fitted(poses_at(places * unit + origin), 0.3 * np.sin(places))
    between = np.array([-1.5, 0.3, 2.0])
    found = [exposure.of_view(pose)[0, 0].item() for pose in poses_at(between * unit + origin)]
    assert found == pytest.approx(0.3 * np.sin(between), abs=0.01)


@pytest.mark.parametrize("length", [0, 10], ids=["on a tripod", "on a rig"])
def test_a_view_borrows_from_cameras_that_face_its_way(length):
    facing_back = np.arange(COUNT) % 2
    poses = poses_at(np.linspace(0, length, COUNT), np.pi * facing_back)
    exposure = fitted(poses, 0.4 * facing_back - 0.2)
    views = poses_at([length / 2] * 2, np.array([0, np.pi]))
    found = [exposure.of_view(pose)[0, 0].item() for pose in views]
    assert found == pytest.approx([-0.2, 0.2], abs=0.01)


def test_little_is_borrowed_where_exposure_is_random():
    borrowed = []
    for seed in range(5):
        exposure = fitted(poses_at(range(100)), np.random.default_rng(seed).normal(0, 0.2, 100))
        borrowed += [exposure.of_view(pose)[0, 0].item() for pose in poses_at(np.r_[0.5:100:10])]
    assert np.std(borrowed) < 0.03  # the mean of two neighbours would give 0.14


def test_a_saved_state_goes_on_alike_and_predictions_follow_the_fit():
    image, view = picture(), poses_at([0.1])[0]
    exposure, twin = fit_pair(image, [image * 1.2, image / 1.2])[0], Exposure(poses_at([0, 1]))
    assert not twin.of_view(view).any()
    file = io.BytesIO()
    torch.save(exposure.state_dict(), file)
    twin.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for each in (twin, exposure):
        assert each.of_view(view).any()
        each.fit(image, image, 0, progress=0.9)
    assert twin.of_photo(1).equal(exposure.of_photo(1))
    assert twin.of_view(view).equal(exposure.of_view(view))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e, x: Exposure(np.zeros((5, 3))), "camera-to-world"),
        (lambda e, x: Exposure(poses_at([0])), "two cameras"),
        (lambda e, x: e.of_view(np.full((4, 4), np.nan)), "finite"),
        (lambda e, x: e.fit(x, x, 2, progress=0.5), "0 to 1"),
        (lambda e, x: e.fit(x, x, -1, progress=0.0), "index"),
        (lambda e, x: e.fit(x, x, 0, progress=300), "share of the run"),
        (lambda e, x: e.fit(x, x[1:], 0, progress=0.5), "one size"),
        (lambda e, x: e.fit(x, x, 0, progress=0.5, mask=x), "one size"),
        (lambda e, x: e.fit(x, x.byte(), 0, progress=0.5), "floats"),
        (lambda e, x: e.load_state_dict({"version": 2}), "version 2"),
        (lambda e, x: e.load_state_dict(Exposure(poses_at(range(3))).state_dict()), "3 cameras"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(Exposure(poses_at([0, 1])), picture())
