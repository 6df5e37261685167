import os
import subprocess
import sys
from pathlib import Path

# A process of its own, since thread pools are sized once.
SCRIPT = """
import multiprocessing
import torch
from gradsurgery_integrations.losses import photometric_loss
from gradsurgery_integrations.raster import rasterization
from tests.integrations.raster.reference import PARAMETERS, random_scene

SCENE = random_scene(5000, cameras=1, width=130, height=100, size=0.04)

def step(_=None):
    leaves = {name: SCENE[name].clone().requires_grad_() for name in PARAMETERS}
    image = rasterization(**SCENE | leaves)[0][0]
    loss = photometric_loss(image, torch.full_like(image, 0.5))
    return [image.detach(), loss.detach(), *torch.autograd.grad(loss, list(leaves.values()))]

torch.set_num_threads(1)
expected = step()
for threads in (2, 3, 2, 8):
    torch.set_num_threads(threads)
    assert all(map(torch.equal, step(), expected)), f"{threads} threads changed the result"
    assert torch.get_num_threads() == threads, "the thread count was overwritten"

loader = torch.utils.data.DataLoader(
    [0], collate_fn=step, num_workers=1, multiprocessing_context="fork", timeout=60
)
assert all(map(torch.equal, next(iter(loader)), expected)), "a forked worker changed the result"

small = expected[0][:20, :20].contiguous()  # too small for torch to start threads of its own
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.apply_async(photometric_loss, (small, small)).get(60) < 1e-6
"""


def test_any_thread_count_and_forked_workers_give_identical_bits():
    environment = os.environ | {"NUMBA_NUM_THREADS": "3", "OMP_WAIT_POLICY": "passive"}
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        cwd=Path(__file__).parents[3],
        env=environment,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert result.returncode == 0, result.stderr
