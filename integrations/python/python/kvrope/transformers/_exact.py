"""The first and the latest tokens of each sequence, kept unquantised beside a layer's cache.

Most of attention's weight falls on these, so their rounding does the most harm. They are only
copies: the layer's cache holds every token, and serves any that is missing here.
"""

from typing import Any

import torch
from torch import Tensor

import kvrope

FIRST, LATEST = 4, 44
SIZE = FIRST + LATEST


class Exact:
    """`SIZE` slots a sequence, of which the last `LATEST` are a ring.

    `positions` says which token each slot holds, and is -1 where it holds none.
    """

    def __init__(self, store: kvrope.Cache) -> None:
        codes = store.tensors["k_cache"]
        self.store = store
        self.positions = torch.full(codes.shape[:2], -1, device=codes.device)

    def place(self, positions: Tensor, starts: Any) -> tuple[Tensor, Tensor]:
        """The slots of a step's tokens, and what `self.positions` is once they are written.

        `starts` is the position at which each sequence's padding ends.
        """
        in_ring = (FIRST + positions % LATEST).where(positions > positions[-1] - LATEST, -1)
        order = positions - starts
        places = order.where((order >= 0) & (order < FIRST), in_ring)
        is_taken = places[..., None] == torch.arange(SIZE, device=places.device)
        written = positions[:, None].where(is_taken, -1).amax(-2)
        return _slots(places, len(self.positions), SIZE), self.positions.maximum(written)

    def write(self, keys: Tensor, values: Tensor, slots: Tensor, positions: Tensor) -> None:
        """Stores `[B, T, H, D]` as `place` has said."""
        self.store.append(keys, values, slots)
        self.positions.copy_(positions)

    def split(self, mask: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        """Parts a mask of the layer's slots into one without these tokens, and one of these."""
        capacity, positions = mask.shape[-1], self.positions[:, None, None]
        # A sliding layer has given the slots of older tokens to newer ones.
        is_held = positions >= (length - capacity).clamp(min=0)
        mask = mask.expand(len(positions), -1, -1, -1)
        columns = (positions % capacity).expand(*mask.shape[:-1], -1)
        own = mask.gather(-1, columns).where(is_held, -torch.inf)
        return mask.scatter_add(-1, columns, torch.zeros_like(own).where(~is_held, -torch.inf)), own

    def crop(self, length: int) -> None:
        self.positions.masked_fill_(self.positions >= length, -1)

    def take_sequences(self, sequences: Tensor, indices: Tensor, source: "Exact") -> None:
        self.store.move(sequences, indices, src=source.store, by_pages=True)
        # The move reports a wrong index, where PyTorch would end the process.
        self.positions.copy_(source.positions[indices.clamp(0, len(source.positions) - 1)])


def put(decoded: tuple[Tensor, Tensor], places: Tensor, keys: Tensor, values: Tensor) -> None:
    """Writes `[B, T, H, D]` to those `places` that lie within decoded `[B, N, H, D]`."""
    kvrope.Cache(*decoded).append(keys, values, _slots(places, *decoded[0].shape[:2]))


def _slots(places: Tensor, batch_size: int, size: int) -> Tensor:
    """Numbers places within sequences of `size` through the batch. Any outside is skipped."""
    first_slots = torch.arange(batch_size, device=places.device)[:, None] * size
    return (first_slots + places).where((places >= 0) & (places < size), -1)
