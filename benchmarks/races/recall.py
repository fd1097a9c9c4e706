"""The score of both rankers."""

import numpy as np

USERS = 1000


def recall(users, items, pairs, part):
    """The held-out items among each user's ten best, as a share of the most that there could be.

    The parts `test` and `valid` have different users.
    """
    step = -(-len(users) // USERS)
    first = ("test", "valid").index(part)
    scores = users[first::step] @ items.T
    liked = np.zeros(scores.shape, bool)
    for name, table, value in (("train", scores, -np.inf), ("held", liked, True)):
        own = pairs[name]
        own = own[:, own[0] % step == first]
        table[own[0] // step, own[1]] = value
    best = np.argpartition(scores, -10)[:, -10:]
    return np.take_along_axis(liked, best, 1).sum() / liked.sum(1).clip(max=10).sum()
