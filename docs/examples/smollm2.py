"""Generate text with SmolLM2 in half of its memory, and check that the logits are those of the plain run.

Needs `pip install torch transformers`, and downloads about 270 MB once. It runs on the default device, which PyTorch
must have too.
"""

from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import devaddr.torch

MODEL, PROMPT, MIB = "HuggingFaceTB/SmolLM2-135M-Instruct", "The three largest planets are", 1 << 20


def generate(model, tokens):
    options = {"max_new_tokens": 16, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    result = model.generate(**tokens, **options)
    return result.sequences[0], torch.stack(result.logits)


def main():
    path, device = Path(hf_hub_download(MODEL, "model.safetensors")), devaddr.device()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(PROMPT, return_tensors="pt").to(str(device))

    device.set_memory_limit(limit := path.stat().st_size // 2)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL)).eval()
    devaddr.torch.load_model(model, path.parent)
    text, logits = generate(model, tokens)
    peak = device.memory_stats().peak

    _, expected = generate(AutoModelForCausalLM.from_pretrained(MODEL).to(str(device)), tokens)
    assert peak <= limit and torch.equal(logits.view(torch.int32), expected.view(torch.int32))
    print(tokenizer.decode(text))
    print(f"On {device}, the limit is {limit / MIB:.1f} MiB and the peak {peak / MIB:.1f} MiB.")
    print(f"All {logits.numel()} logits are bit-equal to those of the plain run. The largest storages:")
    print(*str(device.memory_snapshot()).splitlines()[:4], sep="\n")


if __name__ == "__main__":
    main()
