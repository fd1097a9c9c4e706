"""Jobs whose models come from their own packages."""

import math
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.zoo import samples
from benchmarks.zoo.job import Job, adam, adamw, classification, mlp


def tv_mobilenet(data):
    from torchvision.models import mobilenet_v3_small

    images, labels = samples.digits(data, 2048)
    coloured = F.pad(images, [2] * 4) * torch.rand(2048, 3, 1, 1) + 0.1 * torch.randn(2048, 3, 32, 32)
    return Job(mobilenet_v3_small(num_classes=10), (coloured, labels), classification, 32)


def hf_bert(data):
    from transformers import BertConfig, BertForSequenceClassification

    sentences = samples.sentences(data)
    config = BertConfig(
        vocab_size=samples.VOCABULARY,
        hidden_size=64,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=64,
        num_labels=5,
    )
    ids = sentences.padded()
    columns = {"input_ids": ids, "attention_mask": ids.ne(0).long(), "labels": sentences.labels}
    model = BertForSequenceClassification(config)
    return Job(model, columns, lambda model, batch: model(**batch).loss, 16, adamw(3e-4))


def pyg_gcn(data):
    """A generated graph of Cora's size."""
    from torch_geometric.nn import GCNConv

    labels = torch.randint(7, (2708,))
    is_typical = torch.arange(1433) % 7 == labels[:, None]
    words = F.normalize((torch.rand(2708, 1433) < 0.008 + 0.03 * is_typical).float(), p=1)
    edges = _both_ways(torch.randint(2708, (2, 5278)))

    def loss(layers, batch):
        [nodes] = batch
        hidden = F.dropout(layers[0](words, edges).relu(), 0.5, layers.training)
        return F.cross_entropy(layers[1](hidden, edges)[nodes], labels[nodes])

    layers = nn.ModuleList([GCNConv(1433, 16), GCNConv(16, 7)])
    return Job(layers, (torch.arange(140),), loss, 140, adam(0.01, weight_decay=5e-4))


def pyg_gin(data):
    from torch_geometric.data import Batch, Data
    from torch_geometric.nn import GIN, global_add_pool

    def molecule(atoms):
        elements = torch.randint(7, (atoms,))
        bonds = _both_ways(torch.randint(atoms, (2, atoms + 2)))
        return Data(F.one_hot(elements, 7).float(), bonds, y=elements.eq(0).sum(0, keepdim=True).gt(2).long())

    def loss(model, graphs):
        pooled = global_add_pool(model.gin(graphs.x, graphs.edge_index), graphs.batch)
        return F.cross_entropy(model.head(pooled), graphs.y)

    molecules = list(map(molecule, torch.randint(10, 29, (192,)).tolist()))
    model = nn.ModuleDict({"gin": GIN(7, 32, 3, norm="batch_norm"), "head": mlp(32, 32, 2)})
    return Job(model, molecules, loss, 32, adam(0.01), collate=Batch.from_data_list)


def tabm(data):
    from tabm import TabM

    def loss(model, batch):
        rows, labels = batch
        return F.cross_entropy(model(rows).flatten(0, 1), labels.repeat_interleave(16))

    model = TabM.make(n_num_features=14, d_out=2, k=16, n_blocks=2, d_block=128)
    return Job(model, samples.table(), loss, 128, adamw(2e-3, weight_decay=3e-4))


def torchfm_deepfm(data):
    from torchfm.model.dfm import DeepFactorizationMachineModel

    def loss(model, batch):
        return F.binary_cross_entropy(model(batch[0]), batch[1])

    pairs, stars = samples.ratings(data)
    model = DeepFactorizationMachineModel(pairs.amax(0).numpy() + 1, 16, (16, 16), 0.2)
    return Job(model, (pairs, stars.gt(3).float()), loss, 256, adam(1e-3, weight_decay=1e-6))


def zuko_nsf(data):
    from zuko.flows import NSF

    angles = math.pi * torch.rand(16384)
    signs = 2 * torch.randint(2, (16384, 1)) - 1
    moons = signs * torch.stack([angles.cos() - 0.5, angles.sin() - 0.25], 1) + 0.05 * torch.randn(16384, 2)
    flow = NSF(2, transforms=3, hidden_features=(64, 64))
    return Job(flow, (moons,), lambda flow, batch: -flow().log_prob(batch[0]).mean(), 128)


class Velocity(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp(2, 50, 2, activation=nn.Tanh)

    def forward(self, time, position):
        return self.layers(position)


def torchdiffeq_rk4(data):
    from torchdiffeq import odeint

    times = torch.linspace(0, 0.9, 10)
    starts = torch.randn(2000, 2)
    spirals = starts @ torch.matrix_exp(times.view(-1, 1, 1) * torch.tensor([[-0.1, 2], [-2, -0.1]]))

    def loss(model, batch):
        solved = odeint(model, batch[0], times, method="rk4")
        return (solved - batch[1].transpose(0, 1)).abs().mean()

    columns = starts, spirals.transpose(0, 1).contiguous()
    return Job(Velocity(), columns, loss, 20, partial(torch.optim.RMSprop, lr=1e-3))


def pyro_vae(data):
    import pyro
    from pyro.distributions import Bernoulli, Normal

    def prior(networks, images):
        with pyro.plate("images", len(images)):
            code = pyro.sample("code", Normal(images.new_zeros(len(images), 10), 1.0).to_event(1))
            pyro.sample("pixels", Bernoulli(logits=networks.decoder(code)).to_event(1), obs=images)

    def guide(networks, images):
        with pyro.plate("images", len(images)):
            mean, log_scale = networks.encoder(images).chunk(2, 1)
            pyro.sample("code", Normal(mean, log_scale.exp()).to_event(1))

    def loss(networks, batch):
        return elbo.differentiable_loss(prior, guide, networks, batch[0])

    elbo = pyro.infer.Trace_ELBO()
    smooth = partial(mlp, activation=nn.Softplus)
    networks = nn.ModuleDict({"encoder": smooth(784, 128, 20), "decoder": smooth(10, 128, 784)})
    return Job(networks, (samples.digits(data)[0].flatten(1).gt(0.5).float(),), loss, 64)


def sb3_ppo(data):
    from gymnasium.spaces import Box
    from stable_baselines3.common.policies import ActorCriticPolicy

    def loss(policy, batch):
        states, actions, old_log_p, advantages, returns = batch
        values, log_p, entropy = policy.evaluate_actions(states, actions)
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        ratio = torch.exp(log_p - old_log_p)
        gain = torch.min(advantages * ratio, advantages * ratio.clamp(0.8, 1.2)).mean()
        return 0.5 * F.mse_loss(values.flatten(), returns) - gain - 0.01 * entropy.mean()

    policy = ActorCriticPolicy(Box(-10, 10, (17,)), Box(-1, 1, (6,)), lambda _: 3e-4)
    states = torch.randn(2048, 17)
    with torch.no_grad():
        actions, _, log_p = policy(states)
    returns = states[:, :3].sum(1) + torch.randn(2048)
    rollout = states, actions, log_p, actions[:, 0] * states[:, 0], returns
    return Job(policy, rollout, loss, 64, adam(3e-4, eps=1e-5), clip_grad_norm=0.5)


def _both_ways(edges):
    return torch.cat([edges, edges.flip(0)], 1)


JOBS = [tv_mobilenet, hf_bert, pyg_gcn, pyg_gin, tabm, torchfm_deepfm, zuko_nsf, torchdiffeq_rk4, pyro_vae, sb3_ppo]
