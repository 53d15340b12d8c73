"""LoRA fine-tuning of distilgpt2 on Python's reference manual. Needs `transformers` and `peft`.

Kill it whenever you like and run it again: it ends with the same weights. A checkpoint holds only the adapters.
"""

import argparse
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

import pillion

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--folder", default="runs/lora")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--batch-size", type=int, default=2)
parser.add_argument("--accumulate", type=int, default=2)
parser.add_argument("--context", type=int, default=64)
parser.add_argument("--rank", type=int, default=8)
parser.add_argument("--save-every", default="10 s")
args = parser.parse_args()

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"

tokenizer = AutoTokenizer.from_pretrained(args.model)
tokens = torch.tensor(tokenizer("\n".join(page for _, page in sorted(topics.items())), verbose=False).input_ids)
windows = tokens.unfold(0, args.context, args.context)
held_out, loader = windows[:8].to(device), DataLoader(windows[8:], batch_size=args.batch_size, shuffle=True)

adapters = LoraConfig(r=args.rank, lora_dropout=0.05, target_modules=["c_attn"], fan_in_fan_out=True)
model = get_peft_model(AutoModelForCausalLM.from_pretrained(args.model), adapters).to(device).train()
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=2e-3)
scheduler = get_cosine_schedule_with_warmup(optimizer, args.steps // 10, args.steps)

plugins = [pillion.Checkpoint(every=args.save_every)]
with pillion.Run(args.folder, config=args, plugins=plugins, allow_change=["folder", "save_every"]) as run:
    # The frozen weights are not saved. A resume loads them again, above, and checks their fingerprint.
    run.track(model=pillion.trainable(model), optimizer=optimizer, scheduler=scheduler)
    for batches in run.batches(loader, steps=args.steps, accumulate=args.accumulate):
        optimizer.zero_grad()
        loss = 0.0
        for batch in batches:
            share = model(batch.to(device), labels=batch.to(device)).loss / len(batches)
            share.backward()
            loss += share.detach()
        if run.check(loss):
            optimizer.step()
        scheduler.step()
        run.log(loss=loss)

    with torch.no_grad():
        run.score(val_loss=model.eval()(held_out, labels=held_out).loss)
    model.save_pretrained(run.path / "adapter", save_embedding_layers=False)
    print(f"The adapter is in {run.path / 'adapter'}")
