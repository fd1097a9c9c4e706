"""The models of `large.py` in JAX, each with its whole step under one `jit`."""

import jax
import numpy as np
import optax
from jax import numpy as jnp


def _linear(inputs, layer):
    return inputs @ layer["weight"].T + layer.get("bias", 0)


def _normalized(inputs, layer):
    return jax.nn.standardize(inputs) * layer["weight"] + layer["bias"]


def _dropped(inputs, share, key):
    return inputs * jax.random.bernoulli(key, 1 - share, inputs.shape) / (1 - share)


def gpt(layers, ids, key):
    states = layers["letters"]["weight"][ids] + layers["positions"]["weight"]
    for block in (f"blocks.{number}" for number in range(4)):
        projected = _linear(_normalized(states, layers[f"{block}.projection.0"]), layers[f"{block}.projection.1"])
        heads = [part.reshape(*ids.shape, 4, -1) for part in jnp.split(projected, 3, -1)]
        attended = jax.nn.dot_product_attention(*heads, is_causal=True)
        states += _linear(attended.reshape(states.shape), layers[f"{block}.output"])
        hidden = _linear(_normalized(states, layers[f"{block}.feed_forward.0"]), layers[f"{block}.feed_forward.1.0"])
        states += _linear(jax.nn.gelu(hidden, approximate=False), layers[f"{block}.feed_forward.1.2"])
    return _linear(_normalized(states, layers["head.0"]), layers["head.1"])


def cnn(layers, images, key):
    maps = images.transpose(0, 2, 3, 1)
    for layer in (layers["0"], layers["2"]):
        weight = layer["weight"].transpose(2, 3, 1, 0)
        maps = jax.lax.conv_general_dilated(maps, weight, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        maps = jax.nn.relu(maps + layer["bias"])
    pooled = maps.reshape(len(maps), 12, 2, 12, 2, -1).max((2, 4)).reshape(len(maps), -1)
    first_key, second_key = jax.random.split(key)
    hidden = jax.nn.relu(_linear(_dropped(pooled, 0.25, first_key), layers["7"]))
    return _linear(_dropped(hidden, 0.5, second_key), layers["10"])


def lstm(layers, sequences, key):
    weights = layers["lstm"]

    def advance(state, from_inputs):
        hidden, cell = state
        admit, forget, new, emit = jnp.split(from_inputs + hidden @ weights["weight_hh_l0"].T, 4, -1)
        cell = jax.nn.sigmoid(forget) * cell + jax.nn.sigmoid(admit) * jnp.tanh(new)
        return (jax.nn.sigmoid(emit) * jnp.tanh(cell), cell), None

    from_inputs = sequences.swapaxes(0, 1) @ weights["weight_ih_l0"].T + weights["bias_ih_l0"] + weights["bias_hh_l0"]
    zeros = jnp.zeros((len(sequences), 128))
    (hidden, _), _ = jax.lax.scan(advance, (zeros, zeros), from_inputs)
    return _linear(hidden, layers["head"])


TWINS = {"GPT": (gpt, optax.adamw(1e-3)), "CNN": (cnn, optax.adadelta(1.0)), "LSTM": (lstm, optax.adam(1e-3))}


def loop(name, job):
    """A function that takes so many steps, from the job's weights and on its batches."""
    forward, optimizer = TWINS[name]
    layers = {}
    for path, parameter in job.model.named_parameters():
        layer, _, kind = path.rpartition(".")
        layers.setdefault(layer, {})[kind] = jnp.array(parameter.detach().numpy())

    def loss(layers, inputs, labels, key):
        return optax.softmax_cross_entropy_with_integer_labels(forward(layers, inputs, key), labels).mean()

    def step(state, inputs, labels):
        layers, moments, key = state
        key, step_key = jax.random.split(key)
        updates, moments = optimizer.update(jax.grad(loss)(layers, inputs, labels, step_key), moments, layers)
        return optax.apply_updates(layers, updates), moments, key

    compiled = jax.jit(step, donate_argnums=0)
    state = layers, optimizer.init(layers), jax.random.key(0)
    batches = job.batches()

    def advance(steps):
        nonlocal state
        for _ in range(steps):
            state = compiled(state, *map(np.asarray, next(batches)))
        jax.block_until_ready(state)

    return advance
