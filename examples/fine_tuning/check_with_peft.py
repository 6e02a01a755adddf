"""Checks that the adapter from teach.py gives the same answers in PEFT as it did in nibble.

    pip install torch transformers peft compressed-tensors
    nibble quantize HuggingFaceTB/SmolLM2-360M-Instruct -o int4
    python examples/fine_tuning/check_with_peft.py FOLDER --model int4

Without --model, the adapter goes on the 16-bit weights that its configuration names.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftModel


def load(name: str, adapter: Path) -> Any:
    library: Any = transformers
    options = {}
    if hasattr(library.AutoConfig.from_pretrained(name), "quantization_config"):
        # Expands the 4-bit weights, so that PEFT finds plain linear layers.
        options["quantization_config"] = library.CompressedTensorsConfig(dequantize=True)
    base = library.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options)
    return PeftModel.from_pretrained(base, adapter).eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="as given to teach.py")
    parser.add_argument("--model", help="the base model's folder, or its name on the hub")
    options = parser.parse_args()
    adapter = options.folder / "adapter"
    config = json.loads((adapter / "adapter_config.json").read_text())
    name = options.model or config["base_model_name_or_path"]
    cases = json.loads((options.folder / "answers.json").read_text())

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    prompts = tokenizer.apply_chat_template(
        [case["messages"] for case in cases],
        add_generation_prompt=True,
        padding=True,
        return_tensors="pt",
        return_dict=True,
    )
    max_tokens = cases[0]["max_tokens"]
    output = load(name, adapter).generate(**prompts, max_new_tokens=max_tokens, do_sample=False)
    replies = output[:, prompts["input_ids"].shape[1] :]
    answers = tokenizer.batch_decode(replies, skip_special_tokens=True)

    num_same = 0
    for case, answer in zip(cases, answers, strict=True):
        num_same += answer == case["answer"]
        if answer != case["answer"]:
            print(f"{case['messages'][-1]['content']} nibble: {case['answer']!r}, PEFT: {answer!r}")
    print(f"{num_same} of {len(cases)} answers are the same")
    sys.exit(num_same != len(cases))


if __name__ == "__main__":
    main()
