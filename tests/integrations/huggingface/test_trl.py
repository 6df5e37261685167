"""Mixed into TRL's trainers."""

import pytest
import torch

trl = pytest.importorskip("trl")

from datasets import Dataset  # noqa: E402
from tokenizers import Tokenizer, models, pre_tokenizers  # noqa: E402
from transformers import PreTrainedTokenizerFast  # noqa: E402

from gradsurgery_integrations.huggingface import ReconciledTrainer  # noqa: E402
from tests.integrations.huggingface import tiny_lm  # noqa: E402

pytestmark = [pytest.mark.usefixtures("make_accelerator"), pytest.mark.filterwarnings("ignore")]
WORDS = ["<pad>", "<s>", "</s>", *"abcdefghijklm"]


def tokenizer():
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")


def texts(shift):
    return [" ".join(WORDS[3 + (n + shift) % 9 :][: 1 + n % 4]) + " " for n in range(20)]


def make(kind, name, folder, **surgery):
    config, given = {"gradient_checkpointing": True}, {"processing_class": tokenizer()}
    if name == "SFT":
        columns = {"text": texts(0)}
    elif name == "DPO":
        columns = {"prompt": texts(0), "chosen": texts(1), "rejected": texts(5)}
        given["ref_model"] = tiny_lm.make_model()
    else:
        columns = {"prompt": texts(0)[:6]}
        config |= {"num_generations": 2, "max_completion_length": 3, "num_train_epochs": 1}
        given["reward_funcs"] = lambda completions, **_: [
            float(sum(c.encode())) for c in completions
        ]
    args = tiny_lm.arguments(folder, getattr(trl, f"{name}Config"), **config)
    data = Dataset.from_dict(columns)
    return kind(model=tiny_lm.make_model(), args=args, train_dataset=data, **given, **surgery)


@pytest.mark.parametrize("name", ["SFT", "DPO", "GRPO"])
def test_parts_of_the_base_loss_that_agree_add_up_to_the_stock_trainer(tmp_path, name):
    base = getattr(trl, f"{name}Trainer")

    class InParts(ReconciledTrainer, base):
        def compute_losses(self, model, inputs, num_items_in_batch):
            loss = self.base_loss(model, inputs)
            return {"small": loss / 4, "large": loss * 3 / 4}

    stock = make(base, name, tmp_path)
    stock.train()
    ours = make(InParts, name, tmp_path, rule="symmetric")
    ours.train()
    tiny_lm.assert_same(ours.model, stock.model)
    assert not torch.allclose(ours.model.lm_head.weight, tiny_lm.make_model().lm_head.weight)
    if name != "GRPO":
        metrics = ours.evaluate(ours.train_dataset)
        assert metrics["eval_loss"] == pytest.approx(
            stock.evaluate(ours.train_dataset)["eval_loss"]
        )
        assert metrics["eval_loss_small"] == pytest.approx(metrics["eval_loss"] / 4)


def test_sft_with_a_second_loss_equals_a_plain_loop(tmp_path):
    class WithParity(ReconciledTrainer, trl.SFTTrainer):
        def compute_losses(self, model, inputs, num_items_in_batch):
            parity = tiny_lm.forward(model, inputs).losses["parity"]
            return {"text": self.base_loss(model, inputs), "parity": parity}

    args = tiny_lm.arguments(tmp_path, trl.SFTConfig, dataset_kwargs={"skip_prepare_dataset": True})
    rows = [{**row, "attention_mask": row["input_ids"] * 0 + 1} for row in tiny_lm.make_data()]
    args.remove_unused_columns = False
    given = {"train_dataset": Dataset.from_list(rows), "data_collator": tiny_lm.collate}
    model = tiny_lm.make_model()
    WithParity(model=model, args=args, processing_class=tokenizer(), **given, rule="upgrad").train()
    tiny_lm.assert_same(model, tiny_lm.plain_loop({"rule": "upgrad"})[0])


def test_the_wrong_order_of_bases_is_refused():
    with pytest.raises(TypeError, match="list ReconciledTrainer first"):
        type("Mine", (trl.SFTTrainer, ReconciledTrainer), {})
