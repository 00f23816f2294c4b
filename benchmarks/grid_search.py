"""Coordinate descent over a grid of hyperparameters."""

from collections.abc import Callable, Sequence

type GridPoint = tuple[int, ...]  # An index on each axis.


def descend_coordinates(
    compute_loss: Callable[[GridPoint], float],
    point: GridPoint,
    axis_lengths: Sequence[int],
    steps: Sequence[int],
) -> GridPoint:
    """Return the point after one pass over the axes. `compute_loss` should cache its results.

    On each axis, each of `steps` is repeated for as long as it lowers the loss.
    """
    for axis, length in enumerate(axis_lengths):
        for step in steps:
            while 0 <= point[axis] + step < length:
                neighbor = (*point[:axis], point[axis] + step, *point[axis + 1 :])
                if compute_loss(point) <= compute_loss(neighbor):
                    break
                point = neighbor
    return point
