"""How the nodes' moves of one row are combined."""

from torch import Tensor


def coefficients(total_squares: Tensor, squares: Tensor, momentum_squares: Tensor, nodes: int) -> tuple[Tensor, Tensor]:
    """For each row: what to multiply the sum of the moves by, and what the last result, which is the momentum.

    That gives the mean where all nodes moved a row the same way; the sum where one moved it, or each its own way.
    The arguments are squared lengths: of the sum, of each move added up, and of the momentum.
    """
    of_total = (squares / total_squares).nan_to_num_(1.0).clamp_(1 / nodes, 1)
    # The mean alone learns at the pace of one node. Momentum lets a lasting direction add up to the sum.
    at_most_total = (total_squares / momentum_squares).nan_to_num_(0.0).clamp_(max=1).sqrt_()
    return of_total, (1 - of_total) * at_most_total


def combined(total: Tensor, squares: Tensor, nodes: int, momentum: Tensor | None) -> Tensor:
    momentum_squares = squares * 0 if momentum is None else momentum.square().sum(1)
    of_total, of_momentum = coefficients(total.square().sum(1), squares, momentum_squares, nodes)
    merged = total * of_total[:, None]
    return merged if momentum is None else merged.add_(of_momentum[:, None] * momentum)
