"""One attention layer of a paged engine, which decodes sequences of different lengths together."""

import torch
from torch import Tensor

import kvrope

PAGES, PAGE_SIZE, QUERY_HEADS, KV_HEADS, HEAD_SIZE = 32, 16, 8, 2, 64
ROPE = kvrope.Rope(HEAD_SIZE)


class Engine:
    def __init__(self, sequences: int, device: str) -> None:
        self.cache = kvrope.Cache.zeros(
            (PAGES, PAGE_SIZE, KV_HEADS, HEAD_SIZE), "q8_0", device=device
        )
        self.free_pages = list(range(PAGES))
        self.pages = torch.full((sequences, PAGES), -1)
        self.lengths = torch.zeros(sequences, dtype=torch.int64)

    def next_slot(self, sequence: int) -> int:
        page, offset = divmod(int(self.lengths[sequence]), PAGE_SIZE)
        if offset == 0:
            self.pages[sequence, page] = self.free_pages.pop()
        self.lengths[sequence] += 1
        return int(self.pages[sequence, page]) * PAGE_SIZE + offset

    def step(self, sequences: list[int], qkv: Tensor) -> Tensor:
        """Adds `[B, T, heads, D]` to these sequences, and gives the attention of those tokens."""
        q, k, v = qkv.split([QUERY_HEADS, KV_HEADS, KV_HEADS], dim=2)
        tokens, device = qkv.shape[1], qkv.device
        positions = (self.lengths[sequences, None] + torch.arange(tokens)).to(device)
        slots = torch.tensor([[self.next_slot(s) for _ in range(tokens)] for s in sequences])
        self.cache.append(k, v, slots.to(device), q=q, positions=positions, rope=ROPE)
        pages, lengths = self.pages[sequences].to(device), self.lengths[sequences].to(device)
        return self.cache.attend(q, pages=pages, lengths=lengths)


def last_token_by_pytorch(qkv: Tensor) -> Tensor:
    q, k, v = qkv.clone().split([QUERY_HEADS, KV_HEADS, KV_HEADS], dim=1)
    kvrope.rope(q, torch.arange(len(q), device=q.device), ROPE, k=k)
    heads_first = (x.transpose(0, 1) for x in (q[-1:], k, v))
    return torch.nn.functional.scaled_dot_product_attention(*heads_first, enable_gqa=True)[:, 0]


def largest_error(device: str) -> float:
    """Takes three prompts one by one, and then decodes 20 tokens of each in one batch."""
    engine, heads = Engine(3, device), (QUERY_HEADS + 2 * KV_HEADS, HEAD_SIZE)
    texts = [torch.randn(prompt + 20, *heads, device=device) for prompt in (5, 40, 17)]
    for sequence, text in enumerate(texts):
        engine.step([sequence], text[None, :-20].clone())
    for token in range(-20, 0):
        out = engine.step([0, 1, 2], torch.stack([text[token, None] for text in texts]))
    expected = torch.stack([last_token_by_pytorch(text) for text in texts])
    return float((out[:, 0] - expected).abs().max())


if __name__ == "__main__":
    error = largest_error("cuda" if torch.cuda.is_available() else "cpu")
    print(f"q8_0 pages differ from PyTorch's attention over floats by at most {error:.4f}")
