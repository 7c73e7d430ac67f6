"""Real models, their inputs, and the bugs that are planted in them."""

import contextlib
import inspect
import re
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
import transformers
from skimage import data

TEXTS = [
    "The ferry left the harbour an hour late, because fog had closed the narrow channel since dawn.",
    "Mix the flour with cold butter, then rest the dough.",
    "In 1969 two engineers wrote a small operating system for a machine that nobody else wanted to use.",
    "Why does ice float on water?",
]


def text(repository, seed):
    """Two sentences, of which the shorter is padded."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(TEXTS[2 * seed : 2 * seed + 2], padding=True, return_tensors="pt"))


def translation(repository, seed):
    inputs = text(repository, seed)
    return inputs | {"decoder_input_ids": F.pad(inputs["input_ids"][:, :7], (1, 0))}


def photo(size, repository, seed):
    pixels = torch.tensor((data.astronaut, data.chelsea)[seed]()).permute(2, 0, 1)[None] / 255
    return {"pixel_values": (F.interpolate(pixels, size, mode="area") - 0.45) / 0.225}


def sound(repository, seed):
    """Half a second of a rising tone with noise."""
    time = torch.arange(8000) / 16000
    noise = torch.randn(8000, generator=torch.Generator().manual_seed(seed))
    return {"input_values": (torch.sin(2 * torch.pi * (150 + 400 * time) * time * (1 + seed)) + 0.3 * noise)[None]}


class Model(NamedTuple):
    repository: str
    inputs: object
    attention: str = ""  # a pattern for the modules that take a mask
    activation: str = ""  # and for the activation functions
    options: tuple = ()  # for each call

    def load(self, dtype, attention="eager"):
        model = transformers.AutoModel.from_pretrained(self.repository, dtype=dtype, attn_implementation=attention)
        if hasattr(getattr(model, "pooler", None), "dense"):  # many checkpoints lack its weights
            model.pooler = None
        for parameter in model.parameters():  # to save time: the gradients of the largest are left out
            parameter.requires_grad_(parameter.numel() < 200_000)
        return model.eval()


NO_CACHE = (("use_cache", False),)
# The constants of devaddr/debug/noise.py were chosen with the first group in view, and without the second.
TUNED = {
    "smollm2": Model("HuggingFaceTB/SmolLM2-135M-Instruct", text, r"self_attn$", r"act_fn$", NO_CACHE),
    "minilm": Model("sentence-transformers/all-MiniLM-L6-v2", text, r"attention\.self$", r"act_fn$"),
    "resnet50": Model("microsoft/resnet-50", partial(photo, 64), "", r"layer\.0\.activation$"),
    "distilgpt2": Model("distilbert/distilgpt2", text, r"\.attn$", r"\.act$", NO_CACHE),
    "dinov2": Model("facebook/dinov2-small", partial(photo, 70), "", r"activation(_fn)?$"),
    "t5": Model("google-t5/t5-small", translation, r"encoder.*SelfAttention$", r"\.act$", NO_CACHE),
    "wav2vec2": Model("facebook/wav2vec2-base-960h", sound, "", r"act_fn$"),
}
HELD_OUT = {
    "distilbert": Model("distilbert/distilbert-base-uncased", text, r"\.attention$", r"activation$"),
    "roberta": Model("FacebookAI/roberta-base", text, r"attention\.self$", r"act_fn$"),
    "vit": Model(
        "google/vit-base-patch16-224", partial(photo, 80), "", r"act_fn$|activation_fn$",
        (("interpolate_pos_encoding", True),),
    ),
    "flan-t5": Model("google/flan-t5-small", translation, r"encoder.*SelfAttention$", r"\.act$", NO_CACHE),
    "mpnet": Model("sentence-transformers/all-mpnet-base-v2", text, r"attention\.attn$", r"act_fn$"),
}  # fmt: skip
# Held out too. Its attention scores are so large that rounding ruins them, so the verdict cannot meet its targets.
UNSTABLE = {
    "pythia": Model("EleutherAI/pythia-160m", text, r"\.attention$", r"mlp\.act$", NO_CACHE),
}


@contextlib.contextmanager
def changed_weight(module, change):
    original = module.weight.data
    module.weight.data = change(original.clone()).contiguous()
    yield
    module.weight.data = original


def transposed(module):
    return changed_weight(module, lambda weight: weight.transpose(-1, -2))


def wrong_channel(module):
    """One output channel has the weights of its neighbour."""
    axis = 1 if type(module).__name__ == "Conv1D" else 0

    def change(weight):
        weight.select(axis, 5).copy_(weight.select(axis, 6))
        return weight

    return changed_weight(module, change)


def wrapped(module, wrapper):
    return mock.patch.object(module, "forward", partial(wrapper, module.forward))


def swapped_rotary_halves(module):
    def swapped(x):
        first, second = x.chunk(2, -1)
        return torch.cat((second, -first), -1)

    def forward(original, *args, **kwargs):
        with mock.patch(f"{type(module).__module__}.rotate_half", swapped):
            return original(*args, **kwargs)

    return wrapped(module, forward)


def wrong_mask(module):
    """Attention sees the padding, and in a decoder the future."""

    def forward(original, *args, **kwargs):
        call = inspect.signature(original).bind(*args, **kwargs)
        for key, value in call.arguments.items():
            if key.endswith("mask") and value is not None:
                call.arguments[key] = 0 * value
        return original(*call.args, **call.kwargs)

    return wrapped(module, forward)


def wrong_activation(module):
    """GELU for ReLU, and ReLU for the others."""
    return wrapped(module, lambda original, x: F.gelu(x) if isinstance(module, torch.nn.ReLU) else F.relu(x))


def wrong_padding(module):
    return mock.patch.object(module, "padding_mode", "reflect")


def wrong_backward(module):
    """The values are right, and the derivative is taken to be 1."""
    return wrapped(module, lambda original, x: original(x).detach() + (x - x.detach()))


def bugs(spec, model, quick):
    """The kind of each bug that the model can have, the name of its module, and the function that plants it."""
    modules = dict(model.named_modules())

    def matching(pattern):
        return [name for name in modules if pattern and re.search(pattern, name)]

    kernels = {
        name: module.weight.shape
        for name, module in modules.items()
        if type(module).__name__ in ("Linear", "Conv1D", "Conv2d")
    }
    square = [name for name, shape in kernels.items() if shape[-1] == shape[-2] > 1]
    padded = [name for name, module in modules.items() if isinstance(module, torch.nn.Conv2d) and any(module.padding)]
    attention, activation = matching(spec.attention), matching(spec.activation)
    for plant, names, depths in (
        (transposed, square, (0.1, 0.7, 0.9)),
        (wrong_channel, list(kernels), (0.2, 0.8)),
        (swapped_rotary_halves, attention if "rotary_emb" in modules else [], (0, 0.7)),
        (wrong_mask, attention, (0, 0.7)),
        (wrong_activation, activation, (0.1, 0.8)),
        (wrong_padding, padded, (0, 0.7)),
        (wrong_backward, activation, (0.5,)),
    ):
        for depth in depths[: 1 if quick else None] if names else ():
            name = names[int(depth * len(names))]
            yield plant.__name__, name, partial(plant, modules[name])
