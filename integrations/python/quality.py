"""Prints what each format costs a model: the KL divergence of its predictions from stock's."""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from kvrope.transformers import StaticCache, enable

STORY = Path(__file__).parents[2] / "examples/smollm/src/bin/smollm/text.txt"
FORMATS = ["q8_0", "fp8_per_head", "q5_0", "q4_0", "iq4_nl", "nvfp4", "mxfp4"]
TOKENS, PROMPT = 512, 64


def add_outliers(model: Any) -> None:
    """Imitates Qwen2.5's keys: a pair is 16 times as large, and three slow channels have a bias."""
    half = model.config.head_dim // 2
    factor, bias = (
        torch.ones(2, half, device=model.device),
        torch.zeros(2, half, device=model.device),
    )
    factor[:, half * 5 // 8], bias[0, -2], bias[0, -1], bias[1, -1] = 16, 90, -150, 60
    for layer in model.model.layers:
        q, k = layer.self_attn.q_proj, layer.self_attn.k_proj
        q.weight /= factor.flatten().repeat(q.out_features // (2 * half))[:, None]
        k.weight *= factor.flatten().repeat(k.out_features // (2 * half))[:, None]
        k.bias = torch.nn.Parameter(
            bias.flatten().repeat(k.out_features // (2 * half)), requires_grad=False
        )


def predictions(model: Any, cache: Any, ids: Tensor, prompt: int, step: int) -> Tensor:
    """Log-probabilities after each token that follows the prompt."""
    model(ids[:, :prompt], past_key_values=cache, logits_to_keep=1)
    logits = [model(part, past_key_values=cache).logits for part in ids[:, prompt:].split(step, 1)]
    return torch.cat(logits, 1).log_softmax(-1)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "formats", nargs="*", default=[f + p for f in FORMATS for p in ("+plain", "")]
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--outliers", action="store_true")
    parser.add_argument("--step", type=int, default=1, help="tokens in a call")
    parser.add_argument("--behind", type=int, default=0, help="tokens of other text in front")
    given = parser.parse_args()
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32)
    if given.outliers:
        add_outliers(model)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(given.model)
    text = tokenizer(STORY.read_text(), return_tensors="pt").input_ids
    story, other = text[:, :TOKENS], text[:, TOKENS:].repeat(1, given.behind // TOKENS + 1)
    # To repeat random tokens, the model must find each in the cache.
    noise = torch.randint(100, 49_000, (1, TOKENS // 2), generator=torch.Generator().manual_seed(1))
    ids = torch.cat([story, noise.repeat(1, 2)])
    ids, prompt = torch.cat([other[:, : given.behind].expand(2, -1), ids], 1), given.behind + PROMPT
    exact = predictions(model, transformers.DynamicCache(), ids, prompt, TOKENS)
    enable(model)
    for name in given.formats:
        found = predictions(model, StaticCache(model, name), ids, prompt, given.step)
        story, recall = (exact.exp() * (exact - found)).sum(-1)
        recall = recall[TOKENS // 2 + 8 - PROMPT :]
        print(f"{name:20} story {story.mean():.4f}, recall {recall.mean():.4f}", flush=True)


if __name__ == "__main__":
    main()
