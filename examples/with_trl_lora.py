"""A LoRA fine-tune in TRL's SFTTrainer, validated by the callback alone. Needs trl and peft.

python examples/with_trl_lora.py
"""

import torch
from datasets import Dataset
from peft import LoraConfig
from python_text import load_passages, parse_arguments
from trl import SFTConfig, SFTTrainer

from ppl_callbacks.hf import PerplexityCallback


def build_completion_dataset(texts: list[str]) -> Dataset:
    """Return rows with each text's first line as the prompt, and the rest as the completion."""
    pairs = [text.partition("\n") for text in texts]
    return Dataset.from_list(
        [{"prompt": first_line, "completion": newline + rest} for first_line, newline, rest in pairs]
    )


options = parse_arguments()
train_texts, heldout = load_passages(8)
trainer = SFTTrainer(
    options.model,
    SFTConfig(
        "runs/trl",
        max_steps=options.steps,
        per_device_train_batch_size=2,
        learning_rate=1e-3,
        eval_steps=5,  # eval_strategy stays off, so only the callback validates
        max_length=64,
        report_to="none",
        bf16=torch.cuda.is_available(),
        use_cpu=not torch.cuda.is_available(),
    ),
    train_dataset=build_completion_dataset(train_texts),
    eval_dataset=build_completion_dataset(heldout["prose"] + heldout["code"]),
    peft_config=LoraConfig(task_type="CAUSAL_LM"),
    callbacks=[PerplexityCallback(patience=3)],
)
trainer.train()

trainer.args.per_device_eval_batch_size = len(trainer.eval_dataset)  # in one batch, its loss is weighted by tokens
metrics = trainer.evaluate()
print(f"TRL's loss {metrics['eval_loss']:.4f}, ours {metrics['eval_heldout_loss']:.4f}")
