"""A tiny language model with two losses, under the Trainer and in a plain loop."""

import torch
from torch.nn import functional
from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments
from transformers import default_data_collator as collate

from gradsurgery import ReconciledOptimizer
from gradsurgery_integrations.huggingface import ReconciledTrainer, TaskLosses

VOCABULARY, LENGTH, LR, EPOCHS = 16, 6, 0.2, 2
# An epoch is a step of three micro-batches of four, and a short one of two.
SAMPLES, STEP = 20, 12


def make_model(lora=False):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=1, initializer_range=0.3, **sizes)
    model = LlamaForCausalLM(config)
    if lora:
        from peft import LoraConfig, get_peft_model

        return get_peft_model(model, LoraConfig(r=2, init_lora_weights=False))
    return model


def make_data():
    """The samples differ in how many labels they have."""
    tokens = torch.randint(
        VOCABULARY, (SAMPLES, LENGTH), generator=torch.Generator().manual_seed(1)
    )
    masked = [torch.arange(LENGTH) <= number * number % 5 for number in range(SAMPLES)]
    return [
        {"input_ids": ids, "labels": ids.masked_fill(mask, -100)}
        for ids, mask in zip(tokens, masked, strict=True)
    ]


def forward(model, inputs, at_features=False, **counts):
    """One mean over tokens, from inside the model, and one over samples, from outside."""
    outputs = model(**inputs, **counts, output_hidden_states=True, use_cache=False)
    hidden = outputs.hidden_states[-1]
    parity = functional.mse_loss(hidden[..., :3].sum(-1), (inputs["input_ids"] % 2).float())
    losses = {"text": outputs.loss, "parity": parity}
    return TaskLosses(losses, hidden if at_features else None, {"logits": outputs.logits})


class TwoLosses(ReconciledTrainer):
    at_features = False

    def compute_losses(self, model, inputs, num_items_in_batch):
        return forward(model, inputs, self.at_features, num_items_in_batch=num_items_in_batch)


def arguments(folder, kind=TrainingArguments, **changes):
    """SGD, under which a gradient of the wrong length shows."""
    usual = {
        "use_cpu": True,
        "bf16": False,
        "report_to": [],
        "disable_tqdm": True,
        "save_strategy": "no",
        "optim": "sgd",
        "learning_rate": LR,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
        "num_train_epochs": EPOCHS,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 3,
        "train_sampling_strategy": "sequential",
    }
    return kind(output_dir=str(folder), **usual | changes)


def make_trainer(folder, surgery, *, lora=False, at_features=False, kind=TwoLosses, **changes):
    options = dict(surgery)
    own = {key: options.pop(key) for key in ("rule", "scope", "refresh_every") if key in options}
    args, data = arguments(folder, **changes), make_data()
    trainer = kind(make_model(lora), args, train_dataset=data, rule_options=options, **own)
    trainer.at_features = at_features
    return trainer


def plain_loop(surgery, *, lora=False, at_features=False, max_grad_norm=None, dtype=None):
    """Each step's samples as one batch. Returns the model, and the losses of each step."""
    model, data, history = make_model(lora), make_data(), []
    trained = [each for each in model.parameters() if each.requires_grad]
    opt = ReconciledOptimizer(torch.optim.SGD(trained, LR), **surgery)
    scaler = opt.scaler or torch.amp.GradScaler("cpu", enabled=False)
    for start in [*range(0, SAMPLES, STEP)] * EPOCHS:
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            result = forward(model, collate(data[start : start + STEP]), at_features)
        scaled = {name: scaler.scale(loss) for name, loss in result.losses.items()}
        opt.backward(scaled, features=result.features)
        scaler.unscale_(opt)
        if max_grad_norm:
            assert torch.nn.utils.clip_grad_norm_(trained, max_grad_norm) > max_grad_norm
        scaler.step(opt)
        scaler.update()
        opt.zero_grad()
        history.append({name: loss.item() for name, loss in result.losses.items()})
    return model, history


def assert_same(model, expected, tolerance=1e-5):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=tolerance)
