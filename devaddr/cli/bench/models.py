"""A language model under a memory limit, beside accelerate; and a third of its weights, beside safetensors."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from devaddr import DeviceAddress, device, open_weights, save_weights
from devaddr.cli.bench.measure import Case, Options, Result, best_times, bytes_of, check, release_memory
from devaddr.errors import Error
from devaddr.files.checkpoints import CONFIG

_SIZES = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
_SMOLLM2, _TINY = (49152, 576, 1536, 30, 9), (96, 48, 96, 8, 3)


def why_not(options: Options) -> str | None:
    missing = [name for name in ("torch", "transformers", "accelerate") if not importlib.util.find_spec(name)]
    return f"it needs {' and '.join(missing)}" if missing else None


def cases(options: Options) -> dict[str, Case]:
    runs = {f"limit_{share}%": partial(under_limit, share / 100) for share in (50, 95)}
    return {**runs, "third_by_rows": partial(third, 0), "third_by_columns": partial(third, -1)}


@contextlib.contextmanager
def _model_folder(options: Options) -> Iterator[str]:
    """That of the first of `--weights` with a config.json; or one with the sizes of SmolLM2-135M and random values."""
    import torch
    import transformers

    torch.set_num_threads(options.threads)
    transformers.utils.logging.disable_progress_bar()
    for folder in map(os.path.dirname, options.weights):
        if os.path.exists(os.path.join(folder, CONFIG)):
            yield folder or "."
            return
    sizes = dict(zip(_SIZES, _TINY if options.quick else _SMOLLM2))
    config = transformers.LlamaConfig(**sizes, num_key_value_heads=3, tie_word_embeddings=True, dtype="bfloat16")
    state = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    del state["lm_head.weight"]
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        save_weights(folder + os.sep, state)
        del state
        yield folder


def under_limit(share: float, options: Options) -> Result:
    """The time is that of one token."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from devaddr.torch import load_model

    def logits(model: Any) -> Any:
        with torch.no_grad():
            return model(prompt).logits.float().cpu().numpy()

    target = device(options.device)
    prompt = torch.tensor([[1]], device=str(target))
    with _model_folder(options) as folder, tempfile.TemporaryDirectory() as offloaded:
        plain = AutoModelForCausalLM.from_pretrained(folder, dtype="auto").to(str(target))
        limit = int(share * sum(parameter.nbytes for parameter in plain.parameters()))
        room = {"cpu": limit} if target == "cpu" else {prompt.device.index: limit, "cpu": 0}
        theirs = AutoModelForCausalLM.from_pretrained(
            folder, dtype="auto", device_map="auto", max_memory=room, offload_folder=offloaded
        )
        with torch.device("meta"):
            ours = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).eval()
        target.set_memory_limit(limit)
        try:
            models = {"devaddr": load_model(ours, folder, device=target), "accelerate": theirs, "no limit": plain}
            expected = logits(plain)
            for who in ("devaddr", "accelerate") * 2:  # the first two passes show the loop
                check(who, logits(models[who]), expected)
            times = best_times({who: partial(logits, model) for who, model in models.items()}, options)
            peak = target.memory_stats().peak
        finally:
            target.set_memory_limit()
    if peak > limit:
        raise Error(f"the peak of {peak} bytes is over the limit of {limit}")
    seconds, accelerate, unlimited = times.values()
    return Result(seconds, {"accelerate": accelerate}, {"no limit": unlimited}, {"peak_MiB": peak / 2**20})


def third(axis: int, options: Options) -> Result:
    """One rank's share of each matrix, as in tensor parallelism. Vectors are taken whole."""
    import torch
    from safetensors import safe_open

    def share(shape: tuple[int, ...]) -> tuple[slice, ...]:
        index = [slice(None)] * len(shape)
        if len(shape) > 1:
            index[axis] = slice(shape[axis] // 3, 2 * shape[axis] // 3)
        return tuple(index)

    def ours() -> dict[str, DeviceAddress]:
        return {name: each[share(each.shape)].copy() for name, each in open_weights(folder, device=target).items()}

    def theirs() -> dict[str, Any]:
        loaded = {}
        for shard in sorted(name for name in os.listdir(folder) if name.endswith(".safetensors")):
            with safe_open(os.path.join(folder, shard), "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    lazy = file.get_slice(name)
                    part = lazy[share(lazy.get_shape())]  # which is still a view of the mapped file
                    loaded[name] = torch.empty(part.shape, dtype=part.dtype, device=str(target)).copy_(part)
        return loaded

    target = device(options.device)
    with _model_folder(options) as folder:
        target.set_memory_limit()
        before, loaded = target.memory_stats().allocated, ours()
        peak = target.memory_stats().peak - before
        for name, tensor in theirs().items():
            check("devaddr", bytes_of(np.asarray(loaded.pop(name))), tensor.cpu().reshape(-1).view(torch.uint8).numpy())
        total = sum(each.nbytes for each in open_weights(folder, device=target).values())
        seconds, peer = best_times(
            {"devaddr": ours, "safetensors": theirs}, options, partial(release_memory, target)
        ).values()
    return Result(seconds, {"safetensors": peer}, {}, {"peak_percent_of_model": 100 * peak / total})
