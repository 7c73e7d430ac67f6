"""Decode with SmolLM2 and a paged KV cache in addresses, and check that the tokens equal those of the plain run.

Two sequences take turns, a token each, in a pool that has room for one. The pages of the other wait on the host or
on disk. Needs `pip install torch transformers`, and downloads about 270 MB once.
"""

import random

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import devaddr
from devaddr import DeviceAddress

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = "The three largest planets of the solar system are", "def fibonacci(n):"
NEW_TOKENS = 24
PAGE, POOL = 4, 10  # tokens in a page, and pages on the device


class Sequence:
    """Its keys and values lie in the `pages` of the pool while it runs, and else in one of its swap areas."""

    def __init__(self, tokens, pool):
        self.tokens, self.pool, self.cached, self.pages = tokens, pool, 0, []
        self.areas = [DeviceAddress(pool.shape, pool.dtype, location=tier) for tier in ("host", "file")]

    def swap_in(self):
        """Any pages will do, so they are others each time."""
        self.pages = random.sample(range(POOL), -(-len(self.tokens) // PAGE))
        used = -(-self.cached // PAGE)
        self.pool.index_copy(self.areas[0][:used], dst_index=self.pages[:used])

    def swap_out(self):
        self.areas.reverse()
        self.areas[0][: len(self.pages)].index_copy(self.pool, src_index=self.pages)
        self.pool.fill(float("nan"))  # so that a page that fails to come back shows

    def attend(self, layer, query, key, value, scale):
        """Each tensor is (heads, new tokens, width)."""
        for new, position in enumerate(range(self.cached, len(self.tokens))):
            page, slot = divmod(position, PAGE)
            self.pool[self.pages[page], layer, 0, :, slot] = DeviceAddress.from_dlpack(key[:, new])
            self.pool[self.pages[page], layer, 1, :, slot] = DeviceAddress.from_dlpack(value[:, new])
        heads, _, width = key.shape
        gathered = DeviceAddress.empty((2, heads, len(self.pages) * PAGE, width), self.pool.dtype)
        by_page = gathered.reshape(2, heads, -1, PAGE, width).permute(2, 0, 1, 3, 4)
        by_page.index_copy(self.pool[:, layer], src_index=self.pages)
        keys, values = torch.from_dlpack(gathered[:, None, :, : len(self.tokens)])
        attention = torch.nn.functional.scaled_dot_product_attention
        return attention(query[None], keys, values, is_causal=not self.cached, scale=scale, enable_gqa=True)


def paged_attention(module, query, key, value, mask, *, scaling, sequence, **_):
    return sequence.attend(module.layer_idx, query[0], key[0], value[0], scaling).transpose(1, 2), None


def decode_paged(model, prompts):
    config = model.config
    shape = POOL, config.num_hidden_layers, 2, config.num_key_value_heads, PAGE, config.head_dim
    pool = DeviceAddress.empty(shape, "float32")
    sequences = [Sequence(list(prompt), pool) for prompt in prompts]
    for sequence in sequences * NEW_TOKENS:
        sequence.swap_in()
        new = torch.tensor([sequence.tokens[sequence.cached :]], device=model.device)
        positions = torch.arange(sequence.cached, len(sequence.tokens), device=model.device)[None]
        logits = model(new, position_ids=positions, use_cache=False, sequence=sequence).logits
        sequence.swap_out()
        sequence.cached = len(sequence.tokens)
        sequence.tokens.append(int(logits[0, -1].argmax()))
    return [sequence.tokens for sequence in sequences]


def decode_plain(model, prompt):
    tokens = torch.tensor([prompt], device=model.device)
    options = {"attention_mask": torch.ones_like(tokens), "do_sample": False, "eos_token_id": None}
    return model.generate(tokens, max_new_tokens=NEW_TOKENS, **options)[0].tolist()


@torch.no_grad()
def main():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(str(devaddr.device()))
    prompts = [tokenizer.encode(prompt) for prompt in PROMPTS]
    expected = [decode_plain(model, prompt) for prompt in prompts]
    AttentionInterface.register("devaddr", paged_attention)
    model.set_attn_implementation("devaddr")
    decoded = decode_paged(model, prompts)
    for tokens in decoded:
        print(repr(tokenizer.decode(tokens)))
    assert decoded == expected
    print(f"All {len(PROMPTS) * NEW_TOKENS} tokens equal those of the plain run.")


if __name__ == "__main__":
    main()
