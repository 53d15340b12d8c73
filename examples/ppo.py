"""PPO learns to balance gymnasium's CartPole. One step is one rollout and the updates that it pays for.

Kill it whenever you like and run it again: it ends with the same weights.
"""

import argparse

import gymnasium
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

import pillion

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--folder", default="runs/ppo")
parser.add_argument("--steps", type=int, default=80)
parser.add_argument("--envs", type=int, default=8)
parser.add_argument("--rollout", type=int, default=128)
parser.add_argument("--save-every", default="5 s")
args = parser.parse_args()
DISCOUNT, SMOOTHING, CLIP = 0.99, 0.95, 0.2

torch.manual_seed(0)
torch.set_num_threads(1)  # the networks are too small to gain from more
envs = gymnasium.vector.SyncVectorEnv(
    [lambda: gymnasium.make("CartPole-v1")] * args.envs, autoreset_mode=gymnasium.vector.AutoresetMode.SAME_STEP
)
first_observation, _ = envs.reset(seed=0)


def network(outputs):
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


agent = nn.ModuleDict({"actor": network(2), "critic": network(1)})
optimizer = torch.optim.Adam(agent.parameters(), lr=1e-3)


@torch.no_grad()
def play(s):
    """Observations, actions, their log-probabilities, advantages and returns. Episodes go on from call to call."""
    moves, outcomes = [], []
    for _ in range(args.rollout):
        seen = torch.tensor(s.observation)
        policy = Categorical(logits=agent.actor(seen))
        action = policy.sample()
        s.observation, reward, fell, timed_out, _ = envs.step(action.numpy())
        ended = fell | timed_out
        s.ages += 1
        s.lengths = (s.lengths + s.ages[ended].tolist())[-20:]
        s.ages[ended] = 0
        moves.append((seen, action, policy.log_prob(action)))
        outcomes.append((torch.tensor(reward / 10, dtype=torch.float32), torch.tensor(~ended)))

    seen, actions, log_probs = map(torch.stack, zip(*moves, strict=True))
    values = agent.critic(torch.cat([seen, torch.tensor(s.observation)[None]])).squeeze(-1)
    advantages = torch.zeros_like(values)
    for t, (reward, goes_on) in reversed(list(enumerate(outcomes))):
        ahead = values[t + 1] + SMOOTHING * advantages[t + 1]
        advantages[t] = reward + DISCOUNT * goes_on * ahead - values[t]
    return [each.flatten(0, 1) for each in (seen, actions, log_probs, advantages[:-1], (advantages + values)[:-1])]


def loss_of(seen, actions, log_probs, advantages, returns):
    policy = Categorical(logits=agent.actor(seen))
    ratio = (policy.log_prob(actions) - log_probs).exp()
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()
    return (agent.critic(seen).squeeze(-1) - returns).square().mean() / 2 - gain - policy.entropy().mean() / 100


plugins = [pillion.Checkpoint(every=args.save_every)]
with pillion.Run(args.folder, config=args, plugins=plugins, allow_change=["folder", "steps", "save_every"]) as run:
    s = run.track(agent=agent, optimizer=optimizer, envs=envs)
    run.track(observation=first_observation, ages=np.zeros(args.envs, int), lengths=[])
    for _ in run.steps(args.steps):
        rollout = play(s)
        for _ in range(4):
            for rows in torch.randperm(args.envs * args.rollout).chunk(4):
                optimizer.zero_grad()
                loss = loss_of(*(each[rows] for each in rollout))
                loss.backward()
                nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
                optimizer.step()
        run.log(loss=loss, episode_length=np.mean(s.lengths or s.ages))

print(f"The last {len(s.lengths)} episodes lasted {np.mean(s.lengths or s.ages):.0f} moves on average, of at most 500.")
