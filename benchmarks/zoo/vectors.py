"""Jobs on tables, equations and control, in the manner of well-known public code."""

import copy
import math

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.zoo import samples
from benchmarks.zoo.job import Job, adamw, classification, mlp


class Splines(nn.Module):
    """A layer of a Kolmogorov-Arnold network: cubic B-splines on a fixed grid, beside a SiLU."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.register_buffer("grid", (0.4 * torch.arange(-3, 9) - 1).repeat(inputs, 1))
        self.linear = nn.Linear(inputs, outputs, bias=False)
        self.weight = nn.Parameter(0.02 * torch.randn(outputs, inputs, 8))
        self.scale = nn.Parameter(torch.ones(outputs, inputs, 1))

    def forward(self, inputs):
        grid = self.grid
        points = inputs.unsqueeze(2)
        bases = ((points >= grid[:, :-1]) & (points < grid[:, 1:])).to(inputs.dtype)
        for degree in range(1, 4):
            starts = grid[:, : -degree - 1]
            ends = grid[:, degree + 1 :]
            left = (points - starts) / (grid[:, degree:-1] - starts)
            right = (ends - points) / (ends - grid[:, 1:-degree])
            bases = left * bases[..., :-1] + right * bases[..., 1:]
        return self.linear(F.silu(inputs)) + F.linear(bases.flatten(1), (self.weight * self.scale).flatten(1))


def kan(data):
    return Job(nn.Sequential(Splines(14, 32), Splines(32, 2)), samples.table(), classification, 64, adamw())


def mlp_logs_item(data):
    def loss(model, batch):
        rows, labels = batch
        scores = model(rows)
        return {"loss": F.cross_entropy(scores, labels), "accuracy": scores.argmax(1).eq(labels).float().mean().item()}

    return Job(mlp(14, 128, 64, 2), samples.table(), loss, 64)


def pinn_burgers(data):
    positions = 2 * torch.rand(100, 1) - 1
    boundary = F.pad(positions, (0, 1))
    boundary_values = -torch.sin(math.pi * positions)

    def loss(model, batch):
        x, t = (column.requires_grad_() for column in batch)
        u = model(torch.cat([x, t], 1))
        du_dx, du_dt = torch.autograd.grad(u, [x, t], torch.ones_like(u), create_graph=True)
        [curvature] = torch.autograd.grad(du_dx, x, torch.ones_like(u), create_graph=True)
        residual = du_dt + u * du_dx - 0.01 / math.pi * curvature
        return residual.pow(2).mean() + F.mse_loss(model(boundary), boundary_values)

    points = 2 * torch.rand(8192, 1) - 1, torch.rand(8192, 1)
    return Job(mlp(2, *[20] * 4, 1, activation=nn.Tanh), points, loss, 512)


def dqn(data):
    """A mask picks the states that are not final."""

    def loss(model, batch):
        states, actions, rewards, next_states, is_running = batch
        with torch.no_grad():
            next_values = torch.zeros(len(states))
            next_values[is_running] = model.target(next_states[is_running]).max(1).values
        return F.smooth_l1_loss(model.online(states).gather(1, actions)[:, 0], rewards + 0.99 * next_values)

    def optimizer(parameters):
        return torch.optim.AdamW([weight for weight in parameters if weight.requires_grad], 1e-4, amsgrad=True)

    online = mlp(4, 128, 128, 2)
    model = nn.ModuleDict({"online": online, "target": _frozen_copy(online)})
    states = torch.randn(8192, 4)
    rewards = states[:, 0].cos() + 0.3 * torch.randn(8192)
    next_states = states + 0.1 * torch.randn_like(states)
    memory = states, torch.randint(2, (8192, 1)), rewards, next_states, torch.rand(8192) < 0.95
    return Job(model, memory, loss, 128, optimizer)


def sac(data):
    """Soft actor-critic: two optimizers, a squashed Gaussian, and targets that follow slowly."""

    def sample(actor, states):
        mean, log_scale = actor(states).chunk(2, 1)
        gaussian = torch.distributions.Normal(mean, log_scale.clamp(-5, 2).exp())
        raw = gaussian.rsample()
        log_p = gaussian.log_prob(raw) - torch.log(1 - raw.tanh() ** 2 + 1e-6)
        return raw.tanh(), log_p.sum(1, keepdim=True)

    def q_values(critics, states, actions):
        return [critic(torch.cat([states, actions], 1)) for critic in critics]

    def step(model, batch, optimizers):
        states, actions, rewards, next_states = batch
        with torch.no_grad():
            next_actions, log_p = sample(model.actor, next_states)
            next_values = torch.min(*q_values(model.targets, next_states, next_actions)) - 0.2 * log_p
            targets = rewards + 0.99 * next_values
        loss = sum(F.mse_loss(values, targets) for values in q_values(model.critics, states, actions))
        optimizers["critics"].zero_grad()
        loss.backward()
        optimizers["critics"].step()
        new_actions, log_p = sample(model.actor, states)
        optimizers["actor"].zero_grad()
        torch.mean(0.2 * log_p - torch.min(*q_values(model.critics, states, new_actions))).backward()
        optimizers["actor"].step()
        for average, weight in zip(model.targets.parameters(), model.critics.parameters(), strict=True):
            average.data.copy_(0.995 * average.data + 0.005 * weight.data)
        return loss.item()

    def optimizers(_):
        return {name: torch.optim.Adam(model[name].parameters(), 3e-4) for name in ("critics", "actor")}

    critics = nn.ModuleList([mlp(11, 64, 64, 1), mlp(11, 64, 64, 1)])
    model = nn.ModuleDict({"actor": mlp(8, 64, 64, 6), "critics": critics, "targets": _frozen_copy(critics)})
    states = torch.randn(8192, 8)
    memory = states, 2 * torch.rand(8192, 3) - 1, states[:, :1].cos(), states + 0.1 * torch.randn_like(states)
    return Job(model, memory, None, 128, optimizers, step=step)


def _frozen_copy(module):
    return copy.deepcopy(module).requires_grad_(False)


JOBS = [kan, mlp_logs_item, pinn_burgers, dqn, sac]
