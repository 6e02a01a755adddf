"""Times transformers with PEFT in bf16 on a model's shape, with random weights, for a table.

The adapters are bf16 too, which is faster than PEFT's default of float32.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

WARM_UP_STEPS = 2
TIMED_STEPS = 6


def make_model(folder: Path, rank: int) -> Any:
    settings = json.loads((folder / "config.json").read_text())
    settings.pop("quantization_config", None)
    with torch.device("cuda"):
        base = AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
            AutoConfig.for_model(**settings), dtype=torch.bfloat16, attn_implementation="sdpa"
        )
    lora = LoraConfig(r=rank, target_modules="all-linear", task_type="CAUSAL_LM")
    return get_peft_model(base, lora, autocast_adapter_dtype=False).train()


def tokens_per_second(model: Any, batch: int, length: int) -> float:
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)
    tokens = torch.randint(model.config.vocab_size, (batch, length), device="cuda")

    def run(steps: int) -> float:
        start = time.monotonic()
        for _ in range(steps):
            model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()
        return time.monotonic() - start

    run(WARM_UP_STEPS)
    return TIMED_STEPS * batch * length / run(TIMED_STEPS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder with a config.json")
    for name in ("rank", "batch", "length"):
        parser.add_argument(name, type=int)
    args = parser.parse_args()
    model = make_model(args.model, args.rank)
    print(f"| PEFT, tokens/s | {tokens_per_second(model, args.batch, args.length):,.0f} |")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    rate = tokens_per_second(model, args.batch, args.length)
    print(f"| PEFT with recomputation, tokens/s | {rate:,.0f} |")


if __name__ == "__main__":
    main()
