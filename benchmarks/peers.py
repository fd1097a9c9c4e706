"""python -m benchmarks.peers {sklearn,jax} STEPS: the small MLP in a process that never imports torch."""

import itertools
import sys

import numpy as np

SIZES = (20, 64, 64, 2)


def samples():
    """Made as `workloads.generated` makes them."""
    draws = np.random.default_rng(0)
    x = draws.standard_normal((64_000, 20), np.float32)
    y = x[:, -1] * x[:, -2] + x[:, -3] + 0.3 * draws.standard_normal(len(x)) > 0
    return x, y.astype(np.int32)


def with_sklearn(steps):
    from sklearn.neural_network import MLPClassifier

    epochs = steps // 1000
    MLPClassifier(SIZES[1:-1], alpha=0, batch_size=64, max_iter=epochs, n_iter_no_change=epochs).fit(*samples())


def jax_step():
    """One `jit` of gathering the batch, the gradient and Adam, with the data on the device and the state donated."""
    import jax
    import jax.numpy as jnp

    def loss(params, inputs, labels):
        for place, (weight, bias) in enumerate(params):
            inputs = (jax.nn.relu(inputs) if place else inputs) @ weight + bias
        return -jnp.take_along_axis(jax.nn.log_softmax(inputs), labels[:, None], 1).mean()

    def step(state, x, y, rows):
        (params, means, squares, count), gradients = state, jax.grad(loss)(state[0], x[rows], y[rows])
        means = jax.tree.map(lambda old, new: 0.9 * old + 0.1 * new, means, gradients)
        squares = jax.tree.map(lambda old, new: 0.999 * old + 0.001 * new * new, squares, gradients)
        rate = 1e-3 * jnp.sqrt(1 - 0.999 ** (count + 1)) / (1 - 0.9 ** (count + 1))
        params = jax.tree.map(lambda w, m, v: w - rate * m / (jnp.sqrt(v) + 1e-8), params, means, squares)
        return params, means, squares, count + 1

    return jax.jit(step, donate_argnums=0)


def with_jax(steps):
    import jax
    import jax.numpy as jnp

    draws = np.random.default_rng(0)
    x, y = map(jnp.asarray, samples())
    params = [
        (jnp.asarray(draws.uniform(-1, 1, (inputs, outputs)) / inputs**0.5, jnp.float32), jnp.zeros(outputs))
        for inputs, outputs in itertools.pairwise(SIZES)
    ]
    state = (params, jax.tree.map(jnp.zeros_like, params), jax.tree.map(jnp.zeros_like, params), jnp.zeros(()))
    step = jax_step()
    for _ in range(steps // 1000):
        for rows in draws.permutation(len(x)).astype(np.int32).reshape(-1, 64):
            state = step(state, x, y, rows)
    jax.block_until_ready(state)


if __name__ == "__main__":
    {"sklearn": with_sklearn, "jax": with_jax}[sys.argv[1]](int(sys.argv[2]))
