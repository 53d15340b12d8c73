"""Fine-tunes DistilGPT2 with the transformers Trainer. Kill it at any moment, run it again, and it ends the same.

    python examples/finetune_distilgpt2.py runs/distilgpt2
    pillion bundle runs/distilgpt2 --format hf -o tuned

`AutoModelForCausalLM.from_pretrained("tuned")` then loads it. The text is that of Python's own help on its keywords.
"""

import argparse
from pydoc_data.topics import topics

import torch
import transformers

import pillion

NAME = "distilbert/distilgpt2"


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--every", type=int, default=50)
    args = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    tokens = torch.tensor(tokenizer(" ".join(" ".join(topics.values()).split()), verbose=False)["input_ids"])
    rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, args.length, args.length)]
    settings = transformers.TrainingArguments(
        max_steps=args.steps, per_device_train_batch_size=2, logging_steps=1, save_strategy="no", report_to="none",
        output_dir=f"{args.folder}-trainer",
    )  # fmt: skip
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME)
    trainer = transformers.Trainer(model, settings, train_dataset=rows)

    with pillion.Run(args.folder, plugins=[pillion.Checkpoint(every=args.every, keep=1)]) as run:
        run.fit(trainer)


if __name__ == "__main__":
    main()
