"""Run GPT-2 in PyTorch with most of its weights offloaded, and check that the logits do not change.

Needs `pip install torch huggingface_hub safetensors`, and downloads about 550 MB once. It runs on
the default device, which PyTorch must have too, and reads resident memory from Linux's /proc.
"""

import mmap
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch.nn import functional

import devaddr

TOKENS = [15496, 11, 616, 3290, 318, 13779]
LAYERS, HEADS, MIB = 12, 12, 1 << 20


def normalize(x, w, name):
    return functional.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"])


def linear(x, w, name):
    return torch.addmm(w[f"{name}.bias"], x, w[f"{name}.weight"])


def embed(tokens, w):
    return w["weight"][tokens]


def add_positions(x, w):
    return x + w["weight"][: len(x)]


def layer(x, w):
    qkv = linear(normalize(x, w, "ln_1"), w, "attn.c_attn").view(len(x), 3, HEADS, -1).permute(1, 2, 0, 3)
    attended = functional.scaled_dot_product_attention(*qkv, is_causal=True)
    x = x + linear(attended.transpose(0, 1).reshape(x.shape), w, "attn.c_proj")
    hidden = functional.gelu(linear(normalize(x, w, "ln_2"), w, "mlp.c_fc"), approximate="tanh")
    return x + linear(hidden, w, "mlp.c_proj")


def final_norm(x, w):
    return functional.layer_norm(x, x.shape[-1:], w["weight"], w["bias"])


def head(x, w):
    return x @ w["weight"].T


def stages(weights):
    """Each step of the model, with the weights that it reads."""
    layers = [(layer, f"h.{n}.") for n in range(LAYERS)]
    for step, prefix in [(embed, "wte."), (add_positions, "wpe."), *layers, (final_norm, "ln_f."), (head, "wte.")]:
        yield step, {name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)}


def run_plain(path, x):
    # Copied out of the mapped file, so that they are aligned as in a loaded model.
    weights = {name: tensor.to(x.device, copy=True) for name, tensor in load_file(path).items()}
    for step, tensors in stages(weights):
        x = step(x, tensors)
    return x, resident()


def run_offloaded(weights, x):
    """Nothing is offloaded by hand: the limit evicts the layers that have run, but never an exported one."""
    steps, most = list(stages(weights)), 0
    for (step, addresses), (_, upcoming) in zip(steps, [*steps[1:], (None, {})]):
        tensors = {name: torch.from_dlpack(address) for name, address in addresses.items()}
        for address in upcoming.values():
            address.prefetch()
        x = step(x, tensors)
        most = max(most, resident())
        del tensors
    return x, most


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def main():
    path = hf_hub_download("openai-community/gpt2", "model.safetensors")
    device, total = devaddr.device(), Path(path).stat().st_size
    tokens, start = torch.tensor(TOKENS, device=str(device)), resident()

    # A quarter of the weights; or the largest tensor and one layer, if that is more.
    sizes = {step: sum(tensor.nbytes for tensor in tensors.values()) for step, tensors in stages(load_file(path))}
    limit = max(total // 4, sizes[embed] + sizes[layer])
    device.set_memory_limit(limit, host=0)
    logits, memory = run_offloaded(devaddr.load_weights(path), tokens)
    peak = device.memory_stats().peak
    device.empty_cache()
    expected, plain_memory = run_plain(path, tokens)

    print(f"{total / MIB:.0f} MiB of weights on {device}: limit {limit / MIB:.1f} MiB, peak {peak / MIB:.1f} MiB.")
    print(f"Resident memory grew by {(memory - start) // MIB} MiB, against {(plain_memory - start) // MIB} MiB plain.")
    assert peak <= limit
    assert device != "cpu" or memory - start < (plain_memory - start) / 2
    assert torch.equal(logits.view(torch.int32), expected.view(torch.int32))
    print(f"All {logits.numel()} logits are bit-equal; the next token is {logits[-1].argmax()}.")


if __name__ == "__main__":
    main()
