"""How the nodes' moves of one row are combined."""

from torch import Tensor


def combined(total: Tensor, squares: Tensor, nodes: int, momentum: Tensor | None) -> Tensor:
    """The mean where all nodes moved a row the same way; the sum where one moved it, or each its own way.

    `total` is the sum of the moves, `squares` that of their squared lengths, and `momentum` the last result.
    """
    total_squares = total.square().sum(1)
    weights = (squares / total_squares).nan_to_num_(1.0).clamp_(1 / nodes, 1).unsqueeze(1)
    merged = total * weights
    # The mean alone learns at the pace of one node. Momentum lets a lasting direction add up to the sum.
    if momentum is not None:
        at_most_total = (total_squares / momentum.square().sum(1)).nan_to_num_(0.0).clamp_(max=1).sqrt_()
        merged += (1 - weights) * at_most_total.unsqueeze(1) * momentum
    return merged
