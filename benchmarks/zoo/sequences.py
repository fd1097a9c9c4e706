"""Jobs on text and time series, in the manner of well-known public code."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, rnn

from benchmarks.zoo import samples
from benchmarks.zoo.job import Job, adamw, mlp, regression
from benchmarks.zoo.samples import VOCABULARY


def word_lm_lstm(data):
    """The hidden state is carried from batch to batch, in an attribute."""
    text = torch.cat(samples.sentences(data).ids)
    length = (len(text) - 1) // 700 * 700

    def in_rows(ids):
        return ids[:length].view(20, -1, 35).transpose(0, 1).reshape(-1, 35)

    def loss(model, batch):
        states, hidden = model.lstm(F.dropout(model.words(batch[0].T), 0.2), model.hidden)
        model.hidden = tuple(state.detach() for state in hidden)
        scores = model.head(F.dropout(states, 0.2))
        return F.cross_entropy(scores.flatten(0, 1), batch[1].T.flatten())

    model = nn.Module()
    model.words = nn.Embedding(VOCABULARY, 128)
    model.lstm = nn.LSTM(128, 128, 2, dropout=0.2)
    model.head = nn.Linear(128, VOCABULARY)
    model.hidden = None
    sgd = partial(torch.optim.SGD, lr=5.0)
    return Job(model, (in_rows(text), in_rows(text[1:])), loss, 20, sgd, clip_grad_norm=0.25, shuffle=False)


class StackedCells(nn.Module):
    def __init__(self):
        super().__init__()
        self.lower = nn.LSTMCell(1, 51)
        self.upper = nn.LSTMCell(51, 51)
        self.head = nn.Linear(51, 1)

    def forward(self, waves):
        lower = upper = waves.new_zeros(len(waves), 51), waves.new_zeros(len(waves), 51)
        predictions = []
        for value in waves.split(1, 1):
            lower = self.lower(value, lower)
            upper = self.upper(lower[0], upper)
            predictions.append(self.head(upper[0]))
        return torch.cat(predictions, 1)


def sine_lstm_f64(data):
    phases = torch.arange(51) + torch.randint(-80, 80, (512, 1))
    waves = torch.sin(phases / 5).double() + 0.05 * torch.randn(512, 51)
    return Job(StackedCells().double(), (waves[:, :-1].clone(), waves[:, 1:].clone()), regression, 16)


class DecoderBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.projection = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.output = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(nn.LayerNorm(width), mlp(width, 4 * width, width, activation=nn.GELU))

    def forward(self, states):
        heads = [part.unflatten(2, (4, -1)).transpose(1, 2) for part in self.projection(states).chunk(3, 2)]
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        states = states + self.output(attended.transpose(1, 2).flatten(2))
        return states + self.feed_forward(states)


def gpt(data, layers, width, **options):
    """On letters, with 12 sequences of 64."""
    text = samples.sentences(data).text
    alphabet = {letter: number for number, letter in enumerate(sorted(set(text)))}
    ids = torch.tensor([alphabet[letter] for letter in text[: 4092 * 65]]).view(-1, 65)

    def loss(model, batch):
        inputs, targets = batch
        states = model.letters(inputs) + model.positions(torch.arange(inputs.size(1)))
        return F.cross_entropy(model.head(model.blocks(states)).flatten(0, 1), targets.flatten())

    model = nn.Module()
    model.letters = nn.Embedding(len(alphabet), width)
    model.positions = nn.Embedding(64, width)
    model.blocks = nn.Sequential(*(DecoderBlock(width) for _ in range(layers)))
    model.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, len(alphabet), bias=False))
    return Job(model, (ids[:, :-1].clone(), ids[:, 1:].clone()), loss, 12, adamw(betas=(0.9, 0.95)), **options)


def nanogpt(data):
    return gpt(data, layers=2, width=64, clip_grad_norm=1.0)


def _encoder(width, heads, layers):
    model = nn.Module()
    model.words = nn.Embedding(VOCABULARY, width, padding_idx=0)
    model.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(width, heads, 2 * width, batch_first=True), layers)
    model.head = nn.Linear(width, 5)
    return model


def transformer_encoder(data):
    def loss(model, batch):
        ids, labels = batch
        states = model.encoder(model.words(ids) + model.positions, src_key_padding_mask=ids == 0)
        is_word = (ids != 0)[..., None]
        return F.cross_entropy(model.head((states * is_word).sum(1) / is_word.sum(1)), labels)

    model = _encoder(64, heads=4, layers=2)
    model.positions = nn.Parameter(0.02 * torch.randn(32, 64))
    sentences = samples.sentences(data)
    return Job(model, (sentences.padded(), sentences.labels), loss, 32)


def padded_transformer(data):
    """Each batch is padded to its own longest sentence."""

    def collate(pairs):
        ids, labels = zip(*pairs, strict=True)
        return rnn.pad_sequence(ids, batch_first=True), torch.stack(labels)

    def loss(model, batch):
        ids, labels = batch
        states = model.encoder(model.words(ids), src_key_padding_mask=ids == 0)
        return F.cross_entropy(model.head(states[:, 0]), labels)

    sentences = samples.sentences(data)
    pairs = list(zip(sentences.ids, sentences.labels, strict=True))
    return Job(_encoder(32, heads=2, layers=1), pairs, loss, 16, collate=collate)


def packed_lstm_tagger(data):
    def collate(pairs):
        ids, tags = zip(*pairs, strict=True)
        return rnn.pad_sequence(ids, True), rnn.pad_sequence(tags, True, -100), torch.tensor(list(map(len, ids)))

    def loss(model, batch):
        ids, tags, lengths = batch
        packed = rnn.pack_padded_sequence(model.words(ids), lengths, batch_first=True, enforce_sorted=False)
        states, _ = rnn.pad_packed_sequence(model.lstm(packed)[0], batch_first=True)
        return F.cross_entropy(model.head(states).flatten(0, 1), tags.flatten())

    model = nn.Module()
    model.words = nn.Embedding(VOCABULARY, 50)
    model.lstm = nn.LSTM(50, 64, batch_first=True, bidirectional=True)
    model.head = nn.Linear(128, 5)
    sentences = samples.sentences(data)
    return Job(model, list(zip(sentences.ids, sentences.tags, strict=True)), loss, 32, collate=collate)


class CausalBlock(nn.Module):
    def __init__(self, channels, dilation):
        super().__init__()
        self.padding = 2 * dilation
        convolutions = (nn.Conv1d(inputs, 25, 3, padding=self.padding, dilation=dilation) for inputs in (channels, 25))
        self.convolutions = nn.ModuleList(map(parametrizations.weight_norm, convolutions))
        self.shortcut = nn.Identity() if channels == 25 else nn.Conv1d(channels, 25, 1)

    def forward(self, inputs):
        hidden = inputs
        for convolution in self.convolutions:
            causal = convolution(hidden)[..., : -self.padding].contiguous()
            hidden = F.dropout(causal.relu(), 0.1, self.training)
        return F.relu(hidden + self.shortcut(inputs))


def tcn(data):
    def loss(model, batch):
        past, future = batch
        return F.mse_loss(model.head(model.blocks(past.unsqueeze(1))[..., -1]), future)

    blocks = nn.Sequential(CausalBlock(1, 1), CausalBlock(25, 2), CausalBlock(25, 4), CausalBlock(25, 8))
    return Job(nn.ModuleDict({"blocks": blocks, "head": nn.Linear(25, 12)}), samples.forecasts(), loss, 32)


def nbeats(data):
    def loss(blocks, batch):
        residual, future = batch
        forecast = 0
        for block in blocks:
            explained, predicted = block(residual).split([48, 12], 1)
            residual = residual - explained
            forecast = forecast + predicted
        return F.l1_loss(forecast, future)

    return Job(nn.ModuleList(mlp(48, *[128] * 4, 60) for _ in range(4)), samples.forecasts(), loss, 64)


JOBS = [word_lm_lstm, sine_lstm_f64, nanogpt, transformer_encoder, padded_transformer, packed_lstm_tagger, tcn, nbeats]
