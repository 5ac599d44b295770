"""Stores the gradients that would wait inside autograd.

A weight that is used twice gets no gradient until both terms are there. With two forward passes, or
a penalty on the weights, the first terms are as large as the model.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from ._buffer import Buffer, put
from ._pool import Pool
from ._tensor import Stored, never_compiled, wrap

Node = Any  # torch.autograd.graph.Node

_PASSERS = {"TBackward0", "ToCopyBackward0"}  # What may lie between a weight and its use.
# PyTorch frees the nodes that Python has seen by recursion, which a longer chain might not survive.
LONGEST_CHAIN = 10_000


def can_store_gradient(pool: Pool, gradient: torch.Tensor) -> bool:
    """A copy would lose any derivative of its own."""
    return (
        pool.can_take(gradient)
        and not gradient.requires_grad
        and forward_ad.unpack_dual(gradient).tangent is None  # type: ignore[no-untyped-call]
    )


def weight_behind(node: Node) -> Buffer | None:
    """The weight whose gradient goes through a node, if that is worth storing."""
    while type(node).__name__ in _PASSERS:
        node = node.next_functions[0][0]
    if type(node).__name__ != "AccumulateGrad" or not isinstance(weight := node.variable, Stored):
        return None
    buffer = weight._place.buffer
    worth_it = buffer.pool.can_swap and weight.nbytes >= buffer.pool.least_kept_bytes
    return buffer if worth_it else None


@never_compiled
def _store_term(weight: Buffer, position: int, terms: tuple[Any, ...], _: Any) -> Any:
    term = terms[position]
    if not can_store_gradient(weight.pool, term):
        return None
    stored = wrap(put(weight.pool, f"{weight.name}.term", term))
    return *terms[:position], stored, *terms[position + 1 :]


def _sources(roots: Sequence[Any]) -> dict[Node, list[tuple[Node, int]]]:
    """For each node of a graph, the nodes and results that it gets its terms from."""
    nodes = (each.grad_fn if isinstance(each, torch.Tensor) else each.node for each in roots)
    sources: dict[Node, list[tuple[Node, int]]] = {node: [] for node in nodes if node is not None}
    left = deque((node, 0) for node in sources)
    while left and left[0][1] < LONGEST_CHAIN:
        node, depth = left.popleft()
        for position, (target, _) in enumerate(node.next_functions):
            if target in sources:
                sources[target].append((node, position))
            elif target is not None:
                sources[target] = [(node, position)]
                left.append((target, depth + 1))
    return sources


@never_compiled
def store_waiting_terms(roots: Sequence[Any], accumulates: bool) -> None:
    """Before a backward pass. If it returns its gradients, even a single term waits."""
    if not any(pool.can_swap for pool in Pool.all):
        return
    for target, terms in _sources(roots).items():
        if (len(terms) > 1 or not accumulates) and (weight := weight_behind(target)):
            for node, position in terms:
                store = functools.partial(_store_term, weight, position)
                if node.metadata.setdefault((__name__, position), store) is store:
                    node.register_hook(store)
