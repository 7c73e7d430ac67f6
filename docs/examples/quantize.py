"""Quantize SmolLM2 to FP8 blocks and to MXFP4, save it, load it back and run it, and report each weight's error.

Needs `pip install torch transformers`, and downloads about 270 MB once.
"""

import csv
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import devaddr.torch
from devaddr import Scaling

MODEL, PROMPT = "HuggingFaceTB/SmolLM2-135M-Instruct", "The capital of France is"
SCHEMES = {  # the dtype of the values, their scaling, and the relative error that a weight may have
    "FP8 blocks": ("float8_e4m3fn", Scaling((128, 128)), 0.03),
    "MXFP4": ("float4_e2m1fn", Scaling((32,), "float8_e8m0fnu", "floor"), 0.15),
}


def quantize(source, target, dtype, scaling):
    """The embedding is also the output layer, and stays as it is."""
    weights = devaddr.load_weights(source, dtype=dtype, scaling=lambda name, *_: scaling if "_proj" in name else None)
    devaddr.save_weights(target, weights)


def generate(path, tokenizer):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL)).eval()
    devaddr.torch.load_model(model, path)  # which dequantizes to the model's bfloat16
    tokens = tokenizer(PROMPT, return_tensors="pt").to(model.device)
    return tokenizer.decode(model.generate(**tokens, max_new_tokens=8, do_sample=False)[0])


def errors(quantized, original):
    command = [sys.executable, "-m", "devaddr", "diff", quantized, original, "--csv"]
    table = subprocess.run(command, capture_output=True, text=True).stdout
    return {row["name"]: float(row["relative_l2"]) for row in csv.DictReader(table.splitlines())}


def main():
    original, tokenizer = Path(hf_hub_download(MODEL, "model.safetensors")), AutoTokenizer.from_pretrained(MODEL)
    print(f"bfloat16, {original.stat().st_size >> 20} MiB: {generate(original, tokenizer)!r}")
    for name, (dtype, scaling, most) in SCHEMES.items():
        with tempfile.TemporaryDirectory() as folder:
            quantize(original, path := Path(folder, "model.safetensors"), dtype, scaling)
            print(f"{name}, {path.stat().st_size >> 20} MiB: {(text := generate(path, tokenizer))!r}")
            changed = {weight: error for weight, error in errors(path, original).items() if error}
        worst = max(changed, key=changed.get)
        print(f"  {len(changed)} weights differ, by {min(changed.values()):.1%} to {changed[worst]:.1%} in {worst}")
        assert len(changed) == 210 and changed[worst] < most and "Paris" in text


if __name__ == "__main__":
    main()
