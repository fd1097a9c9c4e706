"""A3C on CartPole: each worker plays its own games, and all update one actor and critic."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import hogwild

DISCOUNT = 0.99
EPISODES_AVERAGED = 100


def network(outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


def rollouts(model: nn.Module, games: int, length: int, worker: hogwild.Worker) -> Iterator[tuple[Tensor, ...]]:
    """Endless batches of (states, actions, returns), played with the shared weights as they are at that moment."""
    envs = [gymnasium.make("CartPole-v1") for _ in range(games)]
    states = np.stack([env.reset(seed=worker.seed + place)[0] for place, env in enumerate(envs)])
    scores, recent = np.zeros(games), deque(maxlen=max(1, EPISODES_AVERAGED // worker.count))

    @hogwild.jit
    def choose(states: Tensor) -> Tensor:
        return torch.multinomial(model.actor(states).softmax(1), 1)[:, 0]

    while True:
        seen, actions = torch.empty(length, games, 4), torch.empty(length, games, dtype=torch.int64)
        rewards, goes_on = np.zeros((2, length, games), np.float32)
        with torch.no_grad():
            for turn in range(length):
                seen[turn] = torch.from_numpy(states)
                actions[turn] = choose(seen[turn])
                for place, (env, action) in enumerate(zip(envs, actions[turn].tolist(), strict=True)):
                    states[place], reward, fell, timed_out, _ = env.step(action)
                    rewards[turn, place], goes_on[turn, place] = reward, not (fell or timed_out)
                    scores[place] += reward
                    if timed_out and not fell:  # the pole still stands, so the last state has its worth
                        rewards[turn, place] += DISCOUNT * model.critic(torch.from_numpy(states[place])).item()
                    if fell or timed_out:
                        recent.append(scores[place])
                        states[place], scores[place] = env.reset()[0], 0
            later = model.critic(torch.from_numpy(states))[:, 0].numpy()
        for turn in reversed(range(length)):
            later = rewards[turn] = rewards[turn] + DISCOUNT * goes_on[turn] * later
        if recent:  # episodes that have not been played yet count as 0, so that a few lucky ones solve nothing
            worker.log(episode_return=sum(recent) / recent.maxlen)
        yield seen.flatten(0, 1), actions.flatten(), torch.from_numpy(rewards).flatten()


def actor_critic_loss(model: nn.Module, batch: tuple[Tensor, ...]) -> Tensor:
    states, actions, returns = batch
    advantages = returns - model.critic(states)[:, 0]
    surprise = F.cross_entropy(model.actor(states), actions, reduction="none")
    return (surprise * advantages.detach()).mean() + 0.5 * advantages.square().mean()


def job(lr: float = 2e-3, games: int = 8, length: int = 16, solved: float = 475) -> dict[str, Any]:
    """A3C on Gymnasium's CartPole, until it is solved.

    Args:
        lr: The learning rate of RMSprop, whose state all workers share.
        games: Games that each worker plays side by side.
        length: Moves of each game between two updates.
        solved: The mean return of the last 100 episodes at which the run stops.
    """
    model = nn.ModuleDict({"actor": network(2), "critic": network(1)})
    return {
        "model": model,
        "data": lambda worker: rollouts(model, games, length, worker),
        "loss": actor_critic_loss,
        "optimizer": lambda params: hogwild.optim.RMSprop(params, lr, eps=1e-5),
        "clip_grad_norm": 0.5,
        "seconds": 300,
        "eval_every": 0.25,
        "callback": lambda evaluation: evaluation.train.get("episode_return", 0) >= solved,
    }
