"""A GAN with two optimizers that learns to draw scikit-learn's 8 x 8 digits.

Kill it whenever you like and run it again: it ends with the same weights.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader

import pillion

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--folder", default="runs/gan")
parser.add_argument("--epochs", type=int, default=150)
parser.add_argument("--batch-size", type=int, default=64)
parser.add_argument("--noise", type=int, default=16)
parser.add_argument("--width", type=int, default=128)
parser.add_argument("--save-every", default="5 s")
args = parser.parse_args()

torch.manual_seed(0)
digits = torch.tensor(load_digits().data, dtype=torch.float32) / 16
loader = DataLoader(digits, batch_size=args.batch_size, shuffle=True, drop_last=True)
fixed_noise = torch.randn(512, args.noise)

generator = nn.Sequential(
    *(nn.Linear(args.noise, args.width), nn.BatchNorm1d(args.width), nn.ReLU()),
    *(nn.Linear(args.width, args.width), nn.BatchNorm1d(args.width), nn.ReLU()),
    *(nn.Linear(args.width, 64), nn.Sigmoid()),
)
critic = nn.Sequential(
    *(nn.Linear(64, args.width), nn.LeakyReLU(0.2), nn.Dropout(0.3)),
    *(nn.Linear(args.width, args.width), nn.LeakyReLU(0.2), nn.Linear(args.width, 1)),
)
generator_optimizer = torch.optim.Adam(generator.parameters(), lr=1e-3, betas=(0.5, 0.999))
critic_optimizer = torch.optim.Adam(critic.parameters(), lr=1e-3, betas=(0.5, 0.999))

plugins = [pillion.Checkpoint(every=args.save_every)]
with pillion.Run(args.folder, config=args, plugins=plugins, allow_change=["folder", "epochs", "save_every"]) as run:
    run.track(
        generator=generator, critic=critic, generator_optimizer=generator_optimizer, critic_optimizer=critic_optimizer
    )
    for _ in run.epochs(args.epochs):
        generator.train()
        for real in run.batches(loader):
            fake = generator(torch.randn(len(real), args.noise))

            critic_optimizer.zero_grad()
            critic_loss = softplus(-critic(real)).mean() + softplus(critic(fake.detach())).mean()
            critic_loss.backward()
            if run.check(critic_loss, of=critic_optimizer):
                critic_optimizer.step()

            generator_optimizer.zero_grad()
            generator_loss = softplus(-critic(fake)).mean()
            generator_loss.backward()
            if run.check(generator_loss, of=generator_optimizer):
                generator_optimizer.step()

            run.log(critic_loss=critic_loss, generator_loss=generator_loss)

        with torch.no_grad():  # from each real digit to the nearest fake one, which grows if the generator collapses
            run.score(distance=torch.cdist(digits, generator.eval()(fixed_noise)).amin(1).mean())

with torch.no_grad():
    pictures = generator.eval()(fixed_noise[:6]).reshape(-1, 8, 8)
for row in pictures.transpose(0, 1).tolist():
    print("  ".join("".join(2 * " .+#"[round(3 * pixel)] for pixel in line) for line in row))
