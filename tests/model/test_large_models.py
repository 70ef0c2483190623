"""What large models need, on tiny ones: offloading, quantised weights, and a way out when memory ends."""

import json
import shutil

import numpy as np
import pandas as pd
import plain
import pytest
import safetensors.torch
import tiny
import torch
import transformers

import mindcraft_tl as mc
from mindcraft_tl.cli.main import main
from mindcraft_tl.model.fast import twin as layouts
from mindcraft_tl.model.identity import weights_checksum

pytestmark = pytest.mark.model
needs_offloading = pytest.mark.skipif(tiny.HAS_HOOKED, reason="offloading needs TransformerLens 4")
TEXT, PAIRS = "The old pilot flew north at six.", "old/shy pilot/goose north/south six/ten at/by"


@needs_offloading
@pytest.mark.parametrize(
    ("name", "dtype", "placement"),
    [
        ("qwen2", "float32", {"max_memory": "200KB"}),
        ("qwen2", "bfloat16", {"max_memory": {"cpu": "100KB"}, "device_map": "auto"}),
        ("llama", "float32", {"device_map": {"": "disk"}}),
        ("neox", "float32", {"max_memory": "200KB"}),
        ("gpt2", "float32", {"max_memory": "300KB"}),
    ],
)
def test_offloading_changes_nothing(name, dtype, placement, tiny_folder, tmp_path):
    whole = mc.load(tiny_folder(name), dtype, "cpu")
    folder = {"offload_folder": tmp_path} if "device_map" in placement else {}
    offloaded = mc.load(tiny_folder(name), dtype, **placement, **folder)
    on_disk = [each.is_meta for each in offloaded.original_model.parameters()]
    ours, theirs = (mc.concept_tree(model, TEXT, PAIRS) for model in (offloaded, whole))
    assert (ours.run, ours.provenance) == (theirs.run, theirs.provenance)
    torch.testing.assert_close(ours.head_scores, theirs.head_scores, atol=1e-4, rtol=0)
    torch.testing.assert_close(ours.scores, theirs.scores, atol=1e-4, rtol=0)
    assert mc.embedding_distance(offloaded, ours).values == mc.embedding_distance(whole, theirs).values
    carried = mc.causal_check(offloaded, ours).carried, mc.causal_check(whole, theirs).carried
    torch.testing.assert_close(*carried, atol=1e-2, rtol=0, equal_nan=True)
    assert any(on_disk) and on_disk == [each.is_meta for each in offloaded.original_model.parameters()]


@needs_offloading
@pytest.mark.parametrize("name", ["qwen3-next", "qwen3.5", "lfm2", "jamba", "llama"])
def test_a_model_that_is_all_on_disk_computes_and_writes_the_same(name, tiny_folder, tmp_path):
    whole = mc.load(tiny_folder(name), device="cpu")
    offloaded = mc.load(tiny_folder(name), device_map={"": "disk"}, offload_folder=tmp_path)
    tokens, direction = whole.to_tokens(TEXT), mc.concept_direction(offloaded, ["so sad"], ["so glad"])
    torch.testing.assert_close(offloaded(tokens), whole(tokens), atol=1e-4, rtol=0)
    ours, theirs = (mc.steer(model, direction, "a b", 1, [1], max_new_tokens=3) for model in (offloaded, whole))
    pd.testing.assert_frame_equal(ours.to_frame(), theirs.to_frame(), rtol=1e-3)


@needs_offloading
def test_your_own_bridge_with_a_convolution_on_disk_is_refused(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("mindcraft_tl.model.pretrained.fetch_mixers", lambda network: None)
    with pytest.raises(ValueError, match="convolutions .* are on disk"):
        mc.load(tiny_folder("qwen3.5"), device_map={"": "disk"}, offload_folder=tmp_path)


@needs_offloading
def test_offloading_from_the_command_line(tiny_folder, capsys):
    folder = tiny_folder("qwen2")
    with pytest.raises(SystemExit, match="0"):
        main(["tree", TEXT, PAIRS, "--model", str(folder), "--max-memory", "200KB", "--json"])
    scores = list(json.loads(capsys.readouterr().out)["scores"].values())
    np.testing.assert_allclose(scores, mc.concept_tree(mc.load(folder), TEXT, PAIRS).scores, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cpu", "max_memory": "1GB"}, "not both"),
        ({"offload_folder": "x"}, "does nothing alone"),
        ({"max_memory": "lots"}, "lots"),
        ({"device_map": "sideways"}, "sideways"),
    ],
)
def test_bad_placement(options, message, tiny_folder):
    with pytest.raises(ValueError, match=message):
        mc.load(tiny_folder("llama"), **options)


def test_quantised_weights_are_dequantised(tmp_path, tmp_path_factory):
    whole = tiny.save_model("llama", tmp_path_factory.mktemp("wide"), width=64)  # 4-bit kernels need whole blocks
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True)
    hf = transformers.AutoModelForCausalLM.from_pretrained(
        whole, quantization_config=settings, dtype=torch.float32, device_map="cpu"
    )
    hf.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    tree = mc.concept_tree(mc.load(tmp_path, device="cpu"), TEXT, PAIRS, method="stable")
    assert tree.provenance.quantisation == "bitsandbytes" and "quantised by bitsandbytes" in repr(tree)

    with torch.no_grad():  # a layer applied to the identity gives the matrix that it really uses
        matrices = [module(torch.eye(64)).T.double().numpy() for module, _ in plain.value_projections(hf)]
    original, *others = (plain.values(hf, tokens) for tokens in tree.tokens)
    expected = [plain.paper_scores(original, other, plain.bases(matrices), k=10**6) for other in others]
    np.testing.assert_allclose(tree.scores, expected, atol=2e-3)
    spectrum = mc.value_spectrum(mc.load(tmp_path, device="cpu"), 2, head=1)
    np.testing.assert_allclose(spectrum.values, np.linalg.svd(matrices[2][16:])[1], rtol=5e-3)


def test_a_tensor_class_that_can_dequantise_itself(tiny_folder):
    class Halved(torch.Tensor):
        def dequantize(self):
            return self.as_subclass(torch.Tensor) * 2

    model = mc.load(tiny_folder("llama"), device="cpu")
    expected, linear = mc.value_spectrum(model, 1, head=0), model.blocks[1].attn.v.original_component
    linear.weight = torch.nn.Parameter((linear.weight.detach() / 2).as_subclass(Halved))
    torch.testing.assert_close(vars(mc.value_spectrum(model, 1, head=0)), vars(expected))


def test_a_checkpoint_that_lacks_a_weight(tiny_folder, tmp_path):
    file = shutil.copytree(tiny_folder("llama"), tmp_path / "model") / "model.safetensors"
    weights = safetensors.torch.load(file.read_bytes())
    del weights["model.layers.2.self_attn.v_proj.weight"]
    safetensors.torch.save_file(weights, file)
    with pytest.raises(ValueError, match=r"lacks 1 of its weights, such as model\.layers\.2"):
        mc.load(file.parent)


def test_a_model_that_will_not_fit(tiny_folder, tmp_path):
    config = shutil.copytree(tiny_folder("llama"), tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"intermediate_size": 10**10}))
    with pytest.raises(ValueError, match=r"will not fit: it needs 23,040\.0 GB in float32.*bfloat16.*--max-memory"):
        mc.load(config.parent, device="cpu")


def with_room_for(model, tokens, monkeypatch, error=torch.OutOfMemoryError):
    """Make a middle layer fail on more than `tokens` tokens, and list the sizes that it is given."""
    mlp, sizes = model.blocks[1].mlp, []
    forward = mlp.forward

    def limited(x):
        sizes.append(x.shape[0] * x.shape[1])
        if sizes[-1] > tokens:
            raise error
        return forward(x)

    monkeypatch.setitem(vars(mlp), "forward", limited)
    monkeypatch.setattr("mindcraft_tl.model.setup.wrappers_among", lambda modules: {})  # or it would be a hook
    monkeypatch.setattr("gc.collect", lambda: 0)  # a second each time, late in a session
    return sizes


@pytest.mark.parametrize("name", ["llama", "mistral-window"])
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError("DefaultCPUAllocator: can't allocate memory")])
def test_a_chunk_that_runs_out_of_memory_is_retried_smaller(name, error, load_tiny, monkeypatch):
    model = load_tiny(name)
    expected = mc.concept_tree(model, TEXT, PAIRS, method="stable")
    sizes = with_room_for(model, 50, monkeypatch, error)
    torch.testing.assert_close(mc.concept_tree(model, TEXT, PAIRS, method="stable").scores, expected.scores)
    assert sizes[0] > 50 and layouts.TOKEN_BUDGET == 384


def test_no_room_for_one_prompt(model, monkeypatch):
    with_room_for(model, 5, monkeypatch)
    with pytest.raises(MemoryError, match=r"one prompt of 3\d tokens\. Shorten it"):
        mc.concept_tree(model, TEXT, PAIRS)


def test_other_errors_are_not_retried(model, monkeypatch):
    sizes = with_room_for(model, 5, monkeypatch, RuntimeError("broken"))
    with pytest.raises(RuntimeError, match="broken"):
        mc.concept_tree(model, TEXT, PAIRS)
    assert len(sizes) == 1


def test_reordering_gpt2_in_memory_changes_no_weight(tiny_folder):
    from transformer_lens.model_bridge import TransformerBridge

    ours = mc.load(tiny_folder("gpt2"), device="cpu")
    theirs = TransformerBridge.boot_transformers(str(tiny_folder("gpt2")), device="cpu")
    assert ours.blocks[0].attn.v.original_component.weight.is_contiguous()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=0, rtol=0)
    for name in ("W_V", "W_O", "W_in", "W_out"):
        assert getattr(ours, name).equal(getattr(theirs, name))
    assert weights_checksum(ours) == weights_checksum(theirs)  # so a study begun on one resumes on the other
    torch.testing.assert_close(*(mc.concept_tree(each, TEXT, PAIRS, "stable").scores for each in (ours, theirs)))
