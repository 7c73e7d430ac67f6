"""`devaddr.torch.load_model`, against the same model run by PyTorch alone."""

import copy
import os

import pytest
from support import is_opencl, is_simulated, run_script, settled

import devaddr

torch = pytest.importorskip("torch")
save_file = pytest.importorskip("safetensors.torch").save_file
nn, load_model = torch.nn, devaddr.torch.load_model

TOKENS = torch.arange(12).reshape(2, 6)


class Positions(nn.Module):
    """It returns a view of its weight, which is read after its call has ended."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(16, 64))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, count):
        self.calls += 1
        return self.table[:count]


class Model(nn.Module):
    """Attention reads the weights of a submodule that it never calls."""

    def __init__(self):
        super().__init__()
        self.embed, self.positions = nn.Embedding(100, 64), Positions()
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(6)) for _ in range(10)))
        self.attention, self.head = nn.MultiheadAttention(64, 2, batch_first=True), nn.Linear(64, 100, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        positions = self.positions(tokens.shape[1])
        x = self.blocks(self.embed(tokens)) + positions
        return self.head(self.attention(x, x, x)[0][:, -1:])


@pytest.fixture
def plain(device, tmp_path):
    """The model, which is also saved in the folder, with one name for its tied weights."""
    if is_opencl(device) or (device != "cpu" and is_simulated()):
        pytest.skip("needs a device that PyTorch has")
    assert settled(device).allocated == 0, "an earlier test left an address behind"
    torch.manual_seed(0)
    state = (model := Model().eval()).state_dict()
    save_file({name: state[name] for name in state if name != "embed.weight"}, tmp_path / "model.safetensors")
    yield model.to(str(device))
    device.set_memory_limit()


def on_meta():
    with torch.device("meta"):
        return Model().eval()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_model_under_a_limit_gives_the_bits_of_the_plain_run(device, tmp_path, plain, written, mode, dtype):
    limit, tokens = 60_000 if dtype else 120_000, TOKENS.to(str(device))
    device.set_memory_limit(limit)
    model = on_meta()
    assert load_model(model, tmp_path, device=device, dtype=dtype) is model
    assert model.head.weight is model.embed.weight and isinstance(model.head.weight, nn.Parameter)
    assert {(p.device, p.dtype) for p in model.parameters()} == {(tokens.device, dtype or torch.float32)}
    with mode():
        expected = plain.to(dtype)(tokens)
        for _ in range(4):
            assert torch.equal(model(tokens), expected)
        assert model.positions.calls.item() == 4
    assert limit / 2 < device.memory_stats().peak <= limit and set(written) <= {4096}  # the counter
    assert not any(record.held_by for record in settled(device) and device.memory_snapshot())


def test_a_model_with_values_is_bound_again_and_runs_with_gradients_enabled(device, tmp_path, plain):
    device.set_memory_limit(120_000)
    model = load_model(Model().eval(), tmp_path, device=device, dtype="float16")
    load_model(model, tmp_path / "model.safetensors", device=device)
    torch.testing.assert_close(model(TOKENS.to(str(device))), plain(TOKENS.to(str(device))))


def test_weights_can_be_read_between_calls_but_not_written(device, tmp_path, plain):
    device.set_memory_limit(120_000)
    model = load_model(on_meta(), tmp_path, device=device)
    expected = plain.state_dict()
    assert all(torch.equal(tensor, expected[name]) for name, tensor in model.state_dict().items())
    assert torch.equal(copy.deepcopy(model.head.weight), plain.head.weight)
    weight, theirs = model.to(str(device)).head.weight, plain.head.weight
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        with mode():
            for read in (
                lambda w: w.t()[3:, ::2],
                lambda w: w.T.reshape(-1),
                lambda w: w.chunk(2)[1],
                lambda w: w.double(),
            ):
                assert read(weight).tolist() == read(theirs).tolist()
    for write in (
        weight.zero_,
        lambda: weight.__setitem__(3, 0),
        lambda: torch.add(weight, 1, out=weight),
        model.double,
    ):
        with pytest.raises(devaddr.StateError, match=r"'head\.weight' is (read-only|bound)"), torch.no_grad():
            write()


class Recurrent(nn.Module):
    """It assigns a new buffer, and its layers keep lists of their weights."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.LSTM(32, 32) for _ in range(4))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls = self.calls + 1
        for layer in self.layers:
            x, _ = layer(x)
        return x


def test_a_recurrent_model_lets_go_of_its_weights_and_keeps_a_buffer_that_it_assigns(device, tmp_path, plain):
    if device != "cpu":
        pytest.skip("cuDNN wants a layer's weights in one block")
    save_file((reference := Recurrent()).state_dict(), tmp_path / "model.safetensors")
    device.set_memory_limit(150_000)
    model, x = load_model(Recurrent(), tmp_path, device=device, dtype="float64"), torch.ones(3, 32, dtype=torch.float64)
    with torch.no_grad():
        assert all(torch.equal(model(x), reference.double()(x)) for _ in range(3)) and model.calls.item() == 3


def test_a_module_that_writes_a_mapped_parameter_is_refused(tmp_path):
    save_file({"weight": torch.ones(4, 4)}, tmp_path / "model.safetensors")
    model = load_model(nn.Embedding(4, 4, max_norm=1), tmp_path, device="cpu")
    with pytest.raises(devaddr.StateError, match="its module cannot write it"):
        model(torch.tensor([1]))


def test_a_module_that_raises_lets_go_of_its_weights(device, tmp_path, plain):
    model = load_model(on_meta(), tmp_path, device=device)
    with pytest.raises(RuntimeError):
        model.head(torch.ones(3, device=str(device)))
    settled(device)
    device.set_memory_limit(0)
    assert device.memory_stats().allocated == 0


@pytest.mark.parametrize("size", [100, None], ids=["truncated", "overwritten"])
def test_a_checkpoint_that_changes_under_a_model_is_detected(device, tmp_path, plain, size):
    device.set_memory_limit(120_000)
    model, path = load_model(on_meta(), tmp_path, device=device), tmp_path / "model.safetensors"
    model(TOKENS.to(str(device)))
    path.write_bytes(bytes(size or os.path.getsize(path)))
    with pytest.raises(devaddr.FileFormatError, match=r"model\.safetensors.*(changed|truncated)"):
        model(TOKENS.to(str(device)))
    device.set_memory_limit(0)


def test_a_checkpoint_that_does_not_fit_the_model_is_refused_and_changes_nothing(device, tmp_path, plain):
    for change, error, message in [
        (lambda model: model.add_module("extra", nn.Linear(2, 2)), devaddr.FileFormatError, "lacks 2 .*extra.weight"),
        (
            lambda model: model.blocks[9].__setitem__(0, nn.Linear(3, 64)),
            devaddr.ShapeError,
            r"blocks.9.0.weight.*64, 3",
        ),
        (
            lambda model: model.head.register_buffer("mask", torch.ones(2, device="meta"), persistent=False),
            devaddr.StateError,
            "head.mask are on the meta device",
        ),
    ]:
        change(model := on_meta())
        with pytest.raises(error, match=message):
            load_model(model, tmp_path, device=device)
        assert model.embed.weight.is_meta


@pytest.mark.parametrize("is_tied", [True, False])
def test_tied_weights_are_untied_if_the_checkpoint_has_different_values_for_them(device, tmp_path, plain, is_tied):
    plain.head.weight = nn.Parameter(plain.head.weight.detach().clone())
    plain.head.weight.data[-1, -1] += not is_tied
    save_file(plain.state_dict(), tmp_path / "model.safetensors")
    model, tokens = load_model(on_meta(), tmp_path, device=device), TOKENS.to(str(device))
    with torch.no_grad():
        assert (model.head.weight is model.embed.weight) == is_tied and torch.equal(model(tokens), plain(tokens))


def test_a_shared_module_cannot_take_two_values(tmp_path):
    save_file({"0.weight": torch.ones(1, 1), "1.weight": torch.zeros(1, 1)}, tmp_path / "model.safetensors")
    with pytest.raises(devaddr.FileFormatError, match=r"different values for 0\.weight, 1\.weight"):
        load_model(nn.Sequential(*[nn.Linear(1, 1, bias=False)] * 2), tmp_path, device="cpu")


def test_tensors_that_the_model_has_no_place_for_are_a_warning_and_old_names_are_found(tmp_path):
    names = "LayerNorm.gamma", "LayerNorm.beta", "layer.inv_freq", "pooler.weight", "extra.weight"
    save_file({name: torch.full((2,), float(n)) for n, name in enumerate(names)}, tmp_path / "model.safetensors")
    model = nn.ModuleDict({"LayerNorm": nn.LayerNorm(2)})
    model.register_buffer("inv_freq", torch.ones(2), persistent=False)
    model._keys_to_ignore_on_load_unexpected = ["pooler"]
    with pytest.warns(RuntimeWarning, match=r"no place for 1 tensors .*: extra\.weight$"):
        load_model(model, tmp_path, device="cpu")
    assert [each.tolist() for each in model.parameters()] == [[0, 0], [1, 1]]


def test_a_model_of_transformers_is_built_on_meta_and_generates(device, tmp_path, plain):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=100, tie_word_embeddings=True, pad_token_id=0, **sizes)
    reference, tokens = transformers.LlamaForCausalLM(config).eval().to(str(device)), TOKENS.to(str(device)) + 1
    devaddr.save_weights(tmp_path, reference.cpu().model.state_dict(), max_shard_bytes=50_000)
    config.save_pretrained(tmp_path)
    reference = transformers.LlamaForCausalLM.from_pretrained(tmp_path).to(str(device))
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).eval()
    device.set_memory_limit(60_000)
    load_model(model, tmp_path, device=device)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    ours, theirs = (torch.stack(each.generate(tokens, **options).logits) for each in (model, reference))
    assert torch.equal(ours, theirs)


def test_a_quantized_checkpoint_is_dequantized_to_the_dtype_of_the_model(device, tmp_path, plain):
    values, scale = torch.randn(4, 8).to(torch.float8_e4m3fn), torch.tensor(0.25)
    save_file({"weight": values, "weight_scale": scale}, tmp_path / "model.safetensors")
    model = nn.Linear(8, 4, bias=False, device="meta")
    with pytest.raises(devaddr.FileFormatError, match="no config"):
        load_model(model, tmp_path, device=device)
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "fp8"}}')
    load_model(model, tmp_path, device=device)
    assert torch.equal(model(torch.eye(8, device=str(device))).cpu(), (values.float() * scale).T)

    takes_parts = nn.Module()
    takes_parts.register_buffer("weight", values), takes_parts.register_buffer("weight_scale", scale)
    save_file({"weight": values, "weight_scale": torch.tensor(2e-8)}, tmp_path / "model.safetensors")
    load_model(takes_parts, tmp_path, device=device, dtype="float16")
    assert (takes_parts.weight.dtype, takes_parts.weight_scale.cpu()) == (values.dtype, torch.tensor(2e-8))

    save_file({"weight": values}, tmp_path / "model.safetensors")
    with pytest.raises(devaddr.FileFormatError, match="a part is missing"):
        load_model(nn.Linear(8, 4, bias=False), tmp_path, device=device, dtype="bfloat16")


def test_only_its_own_module_imports_pytorch():
    script = (
        "import sys\nfrom devaddr import *\nprint('torch' in sys.modules, devaddr.torch and 'torch' in sys.modules)"
    )
    assert run_script(script, "cpu").stdout == "False True\n"
