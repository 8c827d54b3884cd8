"""One layer's keys and values, in a ring that grows.

A sequence has `capacity` slots, and position `p` lies in slot `p % capacity`. The ring grows before
it would overwrite a position that attention can still see, so only a sliding layer ever wraps.

The length lives on the device, so that one graph serves every step. The host keeps a copy, by which
it grows the ring and refuses mistakes without a wait. A traced step can't update that copy, so it
drops it, and the next eager use asks the device.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from transformers.cache_utils import CacheLayerMixin

import kvrope
from kvrope._cache import remedies_of
from kvrope._settings import amended
from kvrope.transformers._balance import Balance

# The most tokens in a step that `kvrope.attend` is fast for.
SHORT_STEP = 16
# The latest tokens that an exact format keeps.
LATEST = 44
# A growing ring gets at least this many free slots, since each new size costs a new CUDA graph.
HEADROOM = 256

# Keys and values.
Heads = tuple[Tensor, Tensor]
# Calls `next_slots` with a count, or takes its result from a layer that is alike.
SlotFinder = Callable[[Callable[[int], Tensor], int], Tensor]

_NAMES = {torch.float16: "f16", torch.bfloat16: "bf16"}


@dataclass(frozen=True)
class Settings:
    """What all layers of a cache share. `StaticCache` describes each."""

    format: str | None
    batch_size: int | None = None
    max_cache_len: int | None = None


def _mark_static(*tensors: Tensor) -> None:
    """Lets a compiled step's CUDA graph use these where they lie."""
    if not is_compiling():
        for tensor in tensors:
            torch._dynamo.mark_static_address(tensor)


class Layer(CacheLayerMixin):
    is_compileable = True
    is_croppable = True

    def __init__(
        self,
        settings: Settings,
        window: int | None,
        record_past: bool = False,
        balances: Sequence[Balance] = (),
    ) -> None:
        # The base class would only set `keys` and `values`, which are decoded on demand here.
        self.settings, self.window, self.is_sliding = settings, window, window is not None
        self.limit, self.batch_size = settings.max_cache_len, settings.batch_size or -1
        self.is_initialized = self.is_captured = False
        self.balances = balances
        self.balance = self.balance_for(self.limit or 0)
        self.host_length: int | None = 0
        self.first_capacity = 0
        # The tokens of the coming step that there is room for, and where `generate` will stop.
        self.reserved = self.final_length = 0
        # While recording, the ring keeps what is needed to go back to the length `mark`.
        self.record_past, self.mark = record_past, 0
        # Positions before this one may have been overwritten.
        self.oldest = 0

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.device, self.dtypes = key_states.device, (key_states.dtype, value_states.dtype)
        batch_size, self.heads, _, self.head_size = key_states.shape
        self.value_size = value_states.shape[-1]
        own_format = "/".join(_NAMES.get(dtype, "f32") for dtype in self.dtypes)
        changes = {"for_model": (self.head_size, self.value_size)}
        self.format = amended(self.settings.format or own_format, changes)
        is_balanced, self.is_exact = remedies_of(self.format)
        known = self.balances if is_balanced else ()
        self.balances = [Balance(numbers.to(self.device), span) for numbers, span in known]
        self.balance = None if self.balance is None else self.balance_for(self.balance.span)
        self.length = torch.zeros((), dtype=torch.int64, device=self.device)
        _mark_static(self.length, *(balance.numbers for balance in self.balances))
        self.batch_size = self.settings.batch_size or batch_size
        self.allocate(self.first_capacity)
        self.is_initialized = True

    def allocate(self, capacity: int) -> None:
        shape = (self.batch_size, capacity, self.heads, self.head_size)
        self.store = kvrope.Cache.zeros(
            shape, self.format, value_size=self.value_size, device=self.device
        )
        self.set_balance()
        self.first_slots = torch.arange(self.batch_size, device=self.device)[:, None] * capacity
        _mark_static(self.first_slots, *self.store.tensors.values())
        if self.limit is None and not is_compiling():
            for tensor in self.store.tensors.values():
                if tensor.ndim > 1:
                    torch._dynamo.maybe_mark_dynamic(tensor, 1)

    def set_balance(self) -> None:
        if self.balance is not None:
            self.store.set_balance(self.balance.numbers)

    @property
    def nbytes(self) -> int:
        return self.store.nbytes if self.is_initialized else 0

    @property
    def capacity(self) -> int:
        return self.store.tensors["k_cache"].size(1) if self.is_initialized else self.first_capacity

    @property
    def is_capturing(self) -> bool:
        """Whether a CUDA graph of the caller's is recording this step.

        Callers ask `is_compiling` themselves, since after a graph break it differs by function.
        """
        on_gpu = not is_compiling() and self.is_initialized and self.length.is_cuda
        return on_gpu and torch.cuda.is_current_stream_capturing()

    @property
    def held(self) -> int:
        """The length, on the host."""
        if self.host_length is None or self.is_captured:
            self.host_length = int(self.length)
        return self.host_length

    def get_seq_length(self) -> Any:
        if not self.is_initialized:
            return 0
        return self.length.clone() if is_compiling() or self.is_capturing else self.held

    def get_max_length(self) -> int:
        return self.window or self.limit or -1

    def first_visible(self, length: Any) -> Any:
        """The first position that the token after `length` others can see."""
        if self.window is None:
            return 0
        first = length - self.window + 1
        return first.clamp(min=0) if isinstance(first, Tensor) else max(first, 0)

    def mask_length(self, tokens: int) -> int:
        if self.window is None:
            return self.capacity
        return min(self.capacity, self.window - 1 + tokens)

    def get_mask_sizes(self, query_length: int) -> tuple[int, Any]:
        return self.mask_length(query_length), self.first_visible(self.get_seq_length())

    def slots(self, positions: Tensor) -> Tensor:
        return self.first_slots + (positions % self.capacity if self.is_sliding else positions)

    def positions(self, first: Any, count: int) -> Tensor:
        return first + torch.arange(count, device=self.device)

    def reserve(self, tokens: int) -> None:
        """Makes room for a step of so many tokens."""
        if not (is_compiling() or self.is_capturing):
            if self.reserved < tokens:
                self.reserve_on_host(tokens)
        elif self.limit is not None:
            needed = min(self.limit, (self.window or self.limit) - 1 + tokens)
            if needed > self.capacity:
                self.oldest = self.limit if self.is_initialized else 0
                self.resize(self.capacity_for(needed))
        elif not is_compiling():
            raise RuntimeError("a CUDA graph needs a cache with a `max_cache_len`")
        elif self.reserved < tokens:
            self.reserve_outside_graph(tokens)

    def reserve_on_host(self, tokens: int) -> None:
        held, capacity = self.held, self.capacity
        if self.limit is not None and held + tokens > self.limit:
            raise RuntimeError(f"the cache is full at {self.limit} tokens; raise `max_cache_len`")
        self.rebalance(self.limit or held + tokens)
        first = self.first_visible(self.mark if self.record_past else held)
        needed = held + tokens - first
        wanted = self.capacity_for(needed)
        if needed > capacity or capacity > 2 * wanted:
            self.oldest = max(self.oldest, held - min(capacity, wanted))
            self.resize(wanted)
        self.oldest, self.reserved = min(self.oldest, first), tokens

    reserve_outside_graph = torch.compiler.disable(
        reserve_on_host, reason="only a cache with a `max_cache_len` fits in one graph"
    )

    def balance_for(self, length: int) -> Balance | None:
        for balance in self.balances:
            if length <= balance.span:
                return balance
        return self.balances[-1] if self.balances else None

    def rebalance(self, length: int) -> None:
        """Each change rounds the keys again, so only an empty cache returns to a shorter span."""
        old = self.balance
        if old is None or (length <= old.span and self.held > 0):
            return
        self.balance = new = self.balance_for(length) or old
        if new.span == old.span or not self.is_initialized:
            return
        slots = self.first_slots + self.positions(0, min(self.held, self.capacity))
        keys = new.numbers.new_empty((*slots.shape, self.heads, self.head_size))
        self.store.read(keys, slots=slots)
        self.set_balance()
        self.store.append(keys, None, slots)

    def capacity_for(self, needed: int) -> int:
        capacity = self.limit or needed + max(needed // 5, HEADROOM)
        if self.window is not None:
            capacity = min(capacity, max(needed, self.window) + SHORT_STEP)
        if self.limit is None and needed <= self.final_length:
            capacity = min(capacity, self.final_length)
        return capacity

    def resize(self, capacity: int) -> None:
        if not self.is_initialized:
            self.first_capacity = capacity
            return
        count = min(capacity, self.capacity)
        latest = self.positions(self.length - count, count)
        old, sources = self.store, self.slots(latest).where(latest >= 0, -1)
        self.allocate(capacity)
        self.store.move(self.slots(latest).flatten(), sources.flatten(), src=old)
        if not self.is_exact:
            return
        # Exact copies go by their slots, which stay the same until a ring wraps.
        if not self.is_sliding or (not is_compiling() and self.held <= count):
            self.store.tensors["remedies"].copy_(old.tensors["remedies"])
            return
        sources, slots = sources[:, -LATEST:], self.slots(latest[-LATEST:])
        keys, values = (
            slots.new_empty((*slots.shape, self.heads, size), dtype=torch.float32)
            for size in (self.head_size, self.value_size)
        )
        old.read(keys, values, slots=sources)
        self.store.append(keys, values, slots.where(sources >= 0, -1))

    def extend(self, keys: Tensor, values: Tensor, find: SlotFinder) -> Tensor:
        """Counts a step's `[B, H, T, D]` in, and gives the slots to `write` them to."""
        batch_size, _, tokens, _ = keys.shape
        if self.batch_size not in (-1, batch_size):
            raise ValueError(f"the cache is for a batch of {self.batch_size}, not {batch_size}")
        self.reserve(tokens)
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        slots, is_traced = find(self.next_slots, tokens), is_compiling() or self.is_capturing
        self.host_length = None if is_traced else self.held + tokens
        self.length.add_(tokens)
        self.reserved = 0
        if is_traced and not is_compiling():
            self.is_captured = True
        return slots

    def next_slots(self, tokens: int) -> Tensor:
        positions = self.length if tokens == 1 else self.positions(self.length, tokens)
        slots = self.slots(positions)
        if self.limit is None or not (is_compiling() or self.is_capturing):
            return slots
        # A token that doesn't fit gets a slot past the end, and not one of another sequence.
        return slots.where(positions < self.limit, self.batch_size * self.capacity)

    def start_at(self, first_seen: Tensor, tokens: int) -> None:
        """Notes the first tokens among the latest step's, by their places in its mask."""
        before = self.length - tokens
        first, starts = self.first_visible(before) + first_seen, self.store.starts
        self.store.set_starts((first % self.capacity).where(first >= before, starts))

    def write(self, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        self.store.append(keys.transpose(1, 2), values.transpose(1, 2), slots)

    def read(self, tokens: int, count: int, given: Heads | None = None) -> Heads:
        """Decodes the first `count` entries of the latest step's mask, as `[B, H, count, D]`.

        A layer that keeps tokens exact takes that step's own as they were `given`.
        """
        first = self.first_visible(self.length - tokens)
        slots = self.slots(self.positions(first, count))
        keys, values = (
            slots.new_empty((self.batch_size, self.heads, count, size), dtype=dtype)
            for size, dtype in zip((self.head_size, self.value_size), self.dtypes, strict=True)
        )
        decoded = keys.transpose(1, 2), values.transpose(1, 2)
        self.store.read(*decoded, slots=slots)
        if self.is_exact and given is not None:
            places = self.positions(self.length - tokens - first, tokens)
            rows = self.positions(0, self.batch_size)[:, None] * count + places
            own_keys, own_values = (heads.transpose(1, 2) for heads in given)
            kvrope.Cache(*decoded).append(own_keys, own_values, rows.where(places < count, -1))
        return keys, values

    def read_written(self, tokens: int, given: Heads | None = None) -> Heads:
        """`read`, up to the latest token."""
        return self.read(tokens, self.held - self.first_visible(self.held - tokens), given)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Heads:
        slots = self.extend(key_states, value_states, lambda find, tokens: find(tokens))
        self.write(key_states, value_states, slots)
        return self.read(key_states.shape[2], self.mask_length(key_states.shape[2]))

    @property
    def keys(self) -> Tensor | None:
        """A decoded copy of those that the next token will see."""
        return self.read_written(0)[0] if self.is_initialized else None

    @property
    def values(self) -> Tensor | None:
        """As `keys`."""
        return self.read_written(0)[1] if self.is_initialized else None

    def activate_past_recording(self, **kwargs: Any) -> None:
        if not self.record_past:
            self.record_past, self.mark = True, self.held

    def check_crop(self, count: int) -> None:
        if count > self.held:
            raise ValueError(f"can't take back {count} tokens, since the cache holds {self.held}")
        self.oldest = max(self.oldest, self.held - self.capacity)
        if count > 0 and self.first_visible(self.held - count) < self.oldest:
            raise ValueError(
                f"can't take back {count} tokens, since a sliding window has moved past them; "
                "call `activate_past_recording` beforehand"
            )

    def crop(self, tokens_to_remove: int) -> None:
        count = abs(tokens_to_remove)
        self.check_crop(count)
        self.host_length = self.mark = self.held - count
        if count > 0:
            self.length.sub_(count)

    def reset(self) -> None:
        self.host_length = self.mark = self.oldest = self.reserved = 0
        if self.is_initialized:
            for tensor in [*self.store.tensors.values(), self.length]:
                tensor.zero_()
            self.set_balance()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.is_initialized:
            old, self.batch_size = self.store, len(beam_idx)
            self.allocate(self.capacity)
            moves = torch.arange(self.batch_size, device=self.device), beam_idx.to(self.device)
            self.store.move(*moves, src=old, by_pages=True)
