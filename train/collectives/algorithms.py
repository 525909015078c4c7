"""The classic all-reduce algorithms, for any number of ranks.

Each element is summed on one rank and then copied to the others, so all ranks get bit-identical results.
"""

import numpy as np

from pangu_dialogue.train.collectives.schedule import ADD, COPY, NOTHING, Round, Schedule, cuts, transfers


def ring(ranks: int, start: int, end: int) -> Schedule:
    edges, rank = cuts(start, end, ranks), np.arange(ranks)

    def round_at(number: int) -> Round:
        block = (rank - number) % ranks
        return transfers(rank, (rank + 1) % ranks, edges[block], edges[block + 1], number < ranks - 1)

    return Schedule(2 * (ranks - 1), round_at)


def direct(ranks: int, start: int, end: int) -> Schedule:
    if ranks == 1:
        return NOTHING
    edges, rank = cuts(start, end, ranks), np.arange(ranks)
    # Ordered by distance, so that the ranks do not all send to the same rank first.
    other = (rank + np.arange(1, ranks)[:, None]) % ranks
    gather = transfers(rank, other, edges[other], edges[other + 1], ADD)
    return Schedule.of([gather, transfers(rank, other, edges[rank], edges[rank + 1], COPY)])


def halving_doubling(ranks: int, start: int, end: int) -> Schedule:
    """Ranks beyond a power of two hand their vector to a partner first."""
    core = 1 << (ranks.bit_length() - 1)
    edges, rank, extra = cuts(start, end, core), np.arange(core), np.arange(core, ranks)
    rounds = [transfers(extra, extra - core, start, end, ADD)] if len(extra) else []
    for distance in (core >> shift for shift in range(1, core.bit_length())):
        first = (rank ^ distance) // distance * distance
        rounds.append(transfers(rank, rank ^ distance, edges[first], edges[first + distance], ADD))
    return _with_broadcast(rounds)


def tree(ranks: int, start: int, end: int) -> Schedule:
    """Two binary trees with half of the vector each. The leaves of one are the inner nodes of the other."""
    middle, rounds = (start + end) // 2, []
    for depth in reversed(range(1, ranks.bit_length())):
        child = np.arange(2**depth - 1, min(2 ** (depth + 1) - 1, ranks))
        parent = (child - 1) // 2
        mirrored = transfers(ranks - 1 - child, ranks - 1 - parent, middle, end, ADD)
        rounds.append(np.concatenate([transfers(child, parent, start, middle, ADD), mirrored]))
    return _with_broadcast(rounds)


def _with_broadcast(reduction: list[Round]) -> Schedule:
    """Append the rounds that send the sums back along the same paths."""
    back = (transfers(rows[:, 1], rows[:, 0], rows[:, 2], rows[:, 3], COPY) for rows in reversed(reduction))
    return Schedule.of([*reduction, *back])


ALGORITHMS = {"ring": ring, "direct": direct, "halving_doubling": halving_doubling, "tree": tree}
