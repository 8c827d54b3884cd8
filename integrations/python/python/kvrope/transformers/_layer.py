"""One layer's keys and values, in a ring that grows.

A sequence has `capacity` slots, and position `p` lies in slot `p % capacity`. The ring grows before
it would overwrite a position that attention can still see, so only a sliding layer ever wraps.

The length lives on the device, so that one graph serves every step. The host keeps a copy, by which
it grows the ring and refuses mistakes without a wait. A traced step can't update that copy, so it
drops it, and the next eager use asks the device.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from transformers.cache_utils import CacheLayerMixin

import kvrope
from kvrope._settings import amended
from kvrope.transformers import _exact
from kvrope.transformers._balance import Balance

# The most tokens in a step that `kvrope.attend` is fast for.
SHORT_STEP = 16
# A growing ring gets at least this many free slots, since each new size costs a new CUDA graph.
HEADROOM = 256

# Keys and values.
Heads = tuple[Tensor, Tensor]

_NAMES = {torch.float16: "f16", torch.bfloat16: "bf16"}


@dataclass(frozen=True)
class Settings:
    """What all layers of a cache share. `StaticCache` describes each."""

    format: str | None
    batch_size: int | None = None
    max_cache_len: int | None = None
    keeps_exact: bool = False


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
        self.exact: _exact.Exact | None = None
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
        self.exact_format = "/".join(_NAMES.get(dtype, "f32") for dtype in self.dtypes)
        changes = {"for_model": (self.head_size, self.value_size)}
        self.format = amended(self.settings.format or self.exact_format, changes)
        self.balances = [balance.to(self.device) for balance in self.balances]
        self.balance = None if self.balance is None else self.balance_for(self.balance.span)
        self.length = torch.zeros((), dtype=torch.int64, device=self.device)
        _mark_static(self.length, *(t for each in self.balances for t in (each.factor, each.shift)))
        self.batch_size = self.settings.batch_size or batch_size
        self.allocate(self.first_capacity)
        self.allocate_exact()
        self.is_initialized = True

    def zeros(self, capacity: int, format: str) -> kvrope.Cache:
        shape = (self.batch_size, capacity, self.heads, self.head_size)
        store = kvrope.Cache.zeros(shape, format, value_size=self.value_size, device=self.device)
        _mark_static(*store.tensors.values())
        return store

    def allocate(self, capacity: int) -> None:
        self.store = self.zeros(capacity, self.format)
        self.first_slots = torch.arange(self.batch_size, device=self.device)[:, None] * capacity
        _mark_static(self.first_slots)
        if self.limit is None and not is_compiling():
            for tensor in self.store.tensors.values():
                torch._dynamo.maybe_mark_dynamic(tensor, 1)

    def allocate_exact(self) -> None:
        if self.settings.keeps_exact:
            self.exact = _exact.Exact(self.zeros(_exact.SIZE, self.exact_format))
            _mark_static(self.exact.positions)

    @property
    def nbytes(self) -> int:
        if not self.is_initialized:
            return 0
        return self.store.nbytes + (0 if self.exact is None else self.exact.store.nbytes)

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
        if new.span > old.span and self.held > 0:
            for store in [self.store] if self.exact is None else [self.store, self.exact.store]:
                new.replace(old, store)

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

    def append(self, keys: Tensor, values: Tensor) -> Heads:
        """Stores `[B, H, T, D]`, and gives the `[B, T, H, D]` that went into the cache."""
        batch_size, _, tokens, _ = keys.shape
        if self.batch_size not in (-1, batch_size):
            raise ValueError(f"the cache is for a batch of {self.batch_size}, not {batch_size}")
        self.reserve(tokens)
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        positions = self.length if tokens == 1 else self.positions(self.length, tokens)
        slots, is_traced = self.slots(positions), is_compiling() or self.is_capturing
        if is_traced and self.limit is not None:
            # A token that doesn't fit gets a slot past the end, and not one of another sequence.
            slots = slots.where(positions < self.limit, batch_size * self.capacity)
        if self.balance is not None:
            keys = self.balance.applied(keys)
        heads = keys.transpose(1, 2), values.transpose(1, 2)
        self.store.append(*heads, slots)
        self.host_length = None if is_traced else self.held + tokens
        self.length.add_(tokens)
        self.reserved = 0
        if is_traced and not is_compiling():
            self.is_captured = True
        return heads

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
        if self.exact is not None:
            own = self.exact.store.tensors
            _exact.put(decoded, self.exact.positions - first, own["k_cache"], own["v_cache"])
        if self.balance is not None:
            self.balance.undo(keys)
        if self.exact is not None and given is not None:
            places = self.positions(self.length - tokens - first, tokens)
            _exact.put(decoded, places, *(heads.transpose(1, 2) for heads in given))
        return keys, values

    def read_written(self, tokens: int, given: Heads | None = None) -> Heads:
        """`read`, up to the latest token."""
        return self.read(tokens, self.held - self.first_visible(self.held - tokens), given)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Heads:
        self.append(key_states, value_states)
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
            if self.exact is not None:
                self.exact.crop(self.mark)

    def reset(self) -> None:
        self.host_length = self.mark = self.oldest = 0
        if self.is_initialized:
            for tensor in [*self.store.tensors.values(), self.length]:
                tensor.zero_()
        if self.exact is not None:
            self.exact.crop(0)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.is_initialized:
            old, old_exact, self.batch_size = self.store, self.exact, len(beam_idx)
            self.allocate(self.capacity)
            self.allocate_exact()
            moves = torch.arange(self.batch_size, device=self.device), beam_idx.to(self.device)
            self.store.move(*moves, src=old, by_pages=True)
            if self.exact is not None and old_exact is not None:
                self.exact.take_sequences(*moves, old_exact)
