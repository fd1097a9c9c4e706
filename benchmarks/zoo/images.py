"""Jobs on images, in the manner of well-known public code."""

import math
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.zoo import samples
from benchmarks.zoo.job import Job, adam, classification, mlp, regression


def example_vae(data):
    def loss(model, batch):
        pixels = batch[0].flatten(1)
        mean, log_variance = model.encoder(pixels).chunk(2, 1)
        code = mean + torch.randn_like(mean) * torch.exp(0.5 * log_variance)
        divergence = -0.5 * torch.sum(1 + log_variance - mean**2 - log_variance.exp())
        return F.binary_cross_entropy(model.decoder(code).sigmoid(), pixels, reduction="sum") + divergence

    model = nn.ModuleDict({"encoder": mlp(784, 400, 40), "decoder": mlp(20, 400, 784)})
    return Job(model, samples.digits(data)[:1], loss, 128)


def example_mnist_cnn(data, batch_size=32):
    maps = [nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.25)]
    head = [nn.Flatten(), nn.Linear(9216, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, 10)]
    return Job(nn.Sequential(*maps, *head), samples.digits(data), classification, batch_size, torch.optim.Adadelta)


def dcgan(data):
    def step(gan, batch, optimizers):
        [real] = batch
        fake = gan.generator(torch.randn(len(real), 32, 1, 1))
        yes = torch.ones(len(real))
        optimizers["critic"].zero_grad()
        loss = F.binary_cross_entropy(gan.critic(real), yes)
        loss = loss + F.binary_cross_entropy(gan.critic(fake.detach()), 1 - yes)
        loss.backward()
        optimizers["critic"].step()
        optimizers["generator"].zero_grad()
        F.binary_cross_entropy(gan.critic(fake), yes).backward()
        optimizers["generator"].step()
        return loss.detach()

    def optimizers(_):
        return {name: torch.optim.Adam(gan[name].parameters(), 2e-4, (0.5, 0.999)) for name in gan}

    generator = nn.Sequential(nn.ConvTranspose2d(32, 32, 7, bias=False), nn.BatchNorm2d(32), nn.ReLU(True))
    generator.extend([nn.ConvTranspose2d(32, 16, 4, 2, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU(True)])
    generator.extend([nn.ConvTranspose2d(16, 1, 4, 2, 1), nn.Tanh()])
    critic = nn.Sequential(nn.Conv2d(1, 16, 4, 2, 1), nn.LeakyReLU(0.2, True))
    critic.extend([nn.Conv2d(16, 32, 4, 2, 1), nn.BatchNorm2d(32), nn.LeakyReLU(0.2, True)])
    critic.extend([nn.Conv2d(32, 1, 7), nn.Sigmoid(), nn.Flatten(0)])
    gan = nn.ModuleDict({"generator": generator, "critic": critic})
    return Job(gan, (2 * samples.digits(data)[0] - 1,), None, 32, optimizers, step=step)


class Sine(nn.Module):
    def forward(self, inputs):
        return (30 * inputs).sin()


def siren(data):
    model = mlp(2, 64, 64, 64, 1, activation=Sine)
    for layer in model[::2]:
        bound = 0.5 if layer is model[0] else math.sqrt(6 / 64) / 30
        nn.init.uniform_(layer.weight, -bound, bound)
    mosaic = samples.digits(data, 16)[0].view(4, 4, 28, 28).transpose(1, 2).reshape(1, 1, 112, 112)
    axis = torch.linspace(-1, 1, 128)
    pixels = torch.cartesian_prod(axis, axis), F.interpolate(mosaic, 128).view(-1, 1)
    return Job(model, pixels, regression, 1024, adam(1e-4))


def mixup_numpy(data):
    def loss(model, batch):
        pixels, labels = batch
        share = np.random.beta(1.0, 1.0)
        partners = torch.randperm(len(pixels))
        scores = model(share * pixels + (1 - share) * pixels[partners])
        return share * F.cross_entropy(scores, labels) + (1 - share) * F.cross_entropy(scores, labels[partners])

    images, labels = samples.digits(data)
    sgd = partial(torch.optim.SGD, lr=0.05, momentum=0.9)
    return Job(mlp(784, 128, 64, 10), (images.flatten(1), labels), loss, 64, sgd)


JOBS = [example_vae, example_mnist_cnn, dcgan, siren, mixup_numpy]
