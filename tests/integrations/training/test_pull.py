import numpy as np
from PIL import Image

from gradsurgery_integrations.training.pull import measure_pull
from tests.integrations.training.tiny_scene import assert_same_model, load, short_run, write_scene


def test_conflict_is_where_the_regimes_photos_disagree(tmp_path, device):
    scene = write_scene(tmp_path, heights=(2.0,) * 9 + (4.0,) * 9, sizes=((36, 36),))
    options = {"device": device, "score_grouping": "near=0[0-8].png,far=*"}
    trainer = short_run(load(scene, **options), "two_view", renders=120).trainer
    trainer.train_until(120)

    def pull_after_shifting(near, far):
        for index in range(18):
            pixels = originals[index] + (near if index < 9 else far)
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(paths[index])
        trainer.capture = load(scene, **options)
        return measure_pull(trainer)

    paths = sorted(scene.glob("images/*"))
    originals = [np.asarray(Image.open(path), int) for path in paths]
    together, opposed = pull_after_shifting(40, 40), pull_after_shifting(40, -40)
    shared = opposed.shares.amin(dim=0) > 0.3
    assert shared.sum() > 20
    assert opposed.conflict[shared].mean() > 0.5 > 0.1 > together.conflict[shared].mean()

    positions = trainer.capture.frame.to_world(opposed.model.export()["means"].cpu().numpy())
    outskirts = (np.abs(positions[:, :2]).max(axis=1) > 2.7) & (
        opposed.shares.sum(0) > 0
    ).cpu().numpy()
    assert opposed.regimes == ["near", "far"]
    assert opposed.shares[1, outskirts].median() > 0.99
    assert opposed.conflict[outskirts].median() < 0.01


def test_measuring_between_steps_leaves_the_run_as_it_would_be(tmp_path):
    capture = load(write_scene(tmp_path, rgba=True))
    plain, probed = short_run(capture, renders=12), short_run(capture, renders=12)
    plain.finish()
    probed.finish(lambda renders: renders == 6 and measure_pull(probed.trainer))
    assert_same_model(plain, probed)
