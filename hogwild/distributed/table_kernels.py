"""The passes of an averaging over a table's rows. A message's row is a move, its squared length, and 1 if it moved."""

from numpy import ndarray

from hogwild.runtime.native import compiled


@compiled
def report(
    table: ndarray, rows: ndarray, own: ndarray, anchors: ndarray, slots: ndarray, seen: ndarray, message: ndarray
) -> None:
    """Without an anchor a move is the row's whole value, and only a node that has moved the row reports it."""
    width = table.shape[1]
    for entry in range(len(rows)):
        live = table[rows[entry]]
        anchor = anchors[slots[entry]]
        copy = seen[entry]
        move = message[entry]
        square = table.dtype.type(0)
        for column in range(width):
            copy[column] = live[column]
        if own[entry] or slots[entry]:
            for column in range(width):
                move[column] = copy[column] - anchor[column]
                square += move[column] * move[column]
        else:
            move[:] = 0
        move[width] = square
        move[width + 1] = own[entry]


@compiled
def squared_lengths(matrix: ndarray, rows: ndarray, width: int, lengths: ndarray) -> None:
    for entry in range(len(rows)):
        row = matrix[rows[entry]]
        square = matrix.dtype.type(0)
        for column in range(width):
            square += row[column] * row[column]
        lengths[entry] = square


@compiled
def agree(
    message: ndarray, of_total: ndarray, of_momentum: ndarray, anchors: ndarray, momenta: ndarray, slots: ndarray
) -> None:
    """Turn the sums of the moves into the rows' agreed values."""
    width = anchors.shape[1]
    for entry in range(len(slots)):
        total = message[entry]
        anchor = anchors[slots[entry]]
        momentum = momenta[slots[entry]]
        if slots[entry]:
            share = of_total[entry]
            carried = of_momentum[entry]
            for column in range(width):
                momentum[column] = share * total[column] + carried * momentum[column]
            for column in range(width):
                total[column] = anchor[column] = anchor[column] + momentum[column]
        else:
            movers = total[width + 1]
            for column in range(width):
                total[column] /= movers


@compiled
def correct(table: ndarray, rows: ndarray, seen: ndarray, agreed: ndarray) -> None:
    """A correction, not a copy, keeps the updates that landed during the exchange. Without any, it is exact."""
    for entry in range(len(rows)):
        live = table[rows[entry]]
        old = seen[entry]
        new = agreed[entry]
        for column in range(len(live)):
            now = live[column]
            live[column] = new[column] if now == old[column] else now + (new[column] - old[column])
