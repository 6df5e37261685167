"""One rank of the Trainer's test on two processes. It saves each case's weights and logs."""

import os
import sys
from pathlib import Path

import torch

from tests.integrations.huggingface.tiny_lm import make_data, make_trainer

CASES = {
    "every parameter": ({"rule": "upgrad"}, {}),
    "loss rule": ({"rule": "uncertainty"}, {}),
    "features": ({"rule": "imtl_g"}, {"at_features": True}),
    "reused weights": ({"rule": "config", "refresh_every": 3}, {"max_grad_norm": 0.5}),
}


def main(folder):
    rank, store = int(os.environ["RANK"]), (folder / "store").as_uri()
    torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    results = {}
    for name, (surgery, options) in CASES.items():
        halves = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 3}
        trainer = make_trainer(folder, surgery, logging_steps=1, **halves, **options)
        trainer.train()
        assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
        trainer.evaluate(make_data())
        results[name] = trainer.model.state_dict(), trainer.state.log_history
    torch.save(results, folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
