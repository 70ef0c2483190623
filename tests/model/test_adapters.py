"""Every way in for a LoRA adapter gives the merged model's numbers, or is refused."""

import json
import shutil
import sys
from dataclasses import replace

import peft
import pytest
import safetensors.torch
import tiny
import torch
import transformers
from transformer_lens.model_bridge import TransformerBridge

import mindcraft_tl as mc
from mindcraft_tl.model.identity import provenance, weights_checksum
from mindcraft_tl.model.weights import head_weights

pytestmark = [pytest.mark.model, pytest.mark.filterwarnings("ignore::UserWarning:peft")]
TEXT, PAIRS = "The old pilot flew north at six.", "old/shy pilot/goose north/south"
TOKENS = torch.arange(2, 40)[None]


def tuned(hf, **settings):
    """`hf` with a random adapter, in which everything trainable has moved."""
    torch.manual_seed(1)
    model = peft.get_peft_model(hf, peft.LoraConfig(**{"r": 4, "target_modules": ["v_proj", "o_proj"]} | settings))
    for weights in model.parameters():
        if weights.requires_grad:
            weights.data += torch.randn_like(weights) * 0.1
    return model.eval()


@torch.no_grad()
def numbers(model):
    weights = [head_weights(model, layer, which) for layer in range(4) for which in "VO"]
    lens = mc.lens(model, [(1, 0), (2, 3)]).matrix
    return model(TOKENS), mc.concept_tree(model, TEXT, PAIRS, "stable").scores, lens, weights


def assert_same(model, expected):
    torch.testing.assert_close(numbers(model), numbers(expected), atol=2e-4, rtol=1e-4)


def boot(hf):
    return TransformerBridge.boot_transformers(hf.name_or_path, hf_model=hf)


def edit_config(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture
def llama(tiny_folder):
    return lambda: tiny.plain_model(tiny_folder("llama"))


@pytest.fixture
def adapter(llama, tmp_path):
    tuned(llama()).save_pretrained(tmp_path / "tuned")
    return tmp_path / "tuned"


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {}),
        ("llama", {"target_modules": "all-linear", "use_dora": True, "use_rslora": True}),
        ("qwen2", {"modules_to_save": ["lm_head", "norm"], "bias": "all"}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
        ("neox", {"target_modules": ["query_key_value", "dense"]}),
    ],
)
def test_every_way_in(name, settings, tiny_folder, tmp_path):
    theirs = tuned(tiny.plain_model(tiny_folder(name)), **settings)
    theirs.save_pretrained(tmp_path / "alone")
    shutil.copytree(tiny_folder(name), shutil.copytree(tmp_path / "alone", tmp_path / "beside"), dirs_exist_ok=True)
    edit_config(tmp_path / "beside", base_model_name_or_path="./gone")
    before = tiny.state_of(theirs)
    ways = {"default": mc.load(theirs), "alone": mc.load(tmp_path / "alone"), "beside": mc.load(tmp_path / "beside")}
    assert tiny.state_of(theirs) == before
    merged = mc.load(theirs.merge_and_unload())
    assert provenance(merged).adapter is None
    assert provenance(merged).weights != provenance(mc.load(tiny_folder(name))).weights
    assert_same(ways["default"], merged)
    for label, model in ways.items():
        assert weights_checksum(model) == weights_checksum(ways["default"])
        assert (provenance(model).adapter, provenance(model).weights) == (label, provenance(merged).weights)


@pytest.mark.parametrize(
    "settings",
    [{"target_modules": ["lm_head"]}, {"target_modules": ["embed_tokens"]}, {"trainable_token_indices": [3, 5]}],
)
@torch.no_grad()
def test_an_adapter_on_tied_embeddings(settings, tiny_folder, tmp_path):
    theirs = tuned(tiny.plain_model(tiny_folder("gemma")), **settings)
    theirs.save_pretrained(tmp_path)
    for model in (mc.load(theirs), mc.load(tmp_path)):
        torch.testing.assert_close(model(TOKENS), theirs(TOKENS).logits, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gemma", {}),
        ("llama", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    ],
)
@torch.no_grad()
def test_an_adapter_with_added_tokens(name, settings, tiny_folder, tmp_path):
    hf, tokenizer = tiny.plain_model(tiny_folder(name)), tiny.tokenizer()
    tokenizer.add_tokens([f"<tool{index}>" for index in range(12)])
    hf.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    theirs = tuned(hf, **settings)
    theirs.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    model = mc.load(tmp_path)
    tokens = torch.tensor(mc.concept_tree(model, TEXT + "<tool11>", PAIRS).tokens[:1])
    assert tokens[0, -1] == 269
    torch.testing.assert_close(model(tokens), theirs(tokens).logits, atol=2e-4, rtol=1e-4)


def test_an_adapter_by_its_hub_name(llama, adapter, tmp_path, monkeypatch):
    """The repository also holds the merged weights, which must not get the adapter a second time."""
    merged, commit, repository = tuned(llama()).merge_and_unload(), "1a" * 20, tmp_path / "hub/models--lab--formal"
    merged.save_pretrained(shutil.copytree(adapter, repository / "snapshots" / commit))
    (repository / "refs").mkdir()
    (repository / "refs/v2").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    model = mc.load("lab/formal", revision="v2")
    assert_same(model, mc.load(merged))
    assert provenance(model).adapter == "lab/formal@1a1a1a1a"


def test_an_adapter_whose_base_has_one_too(adapter, tiny_folder, tmp_path):
    base = shutil.copytree(tiny_folder("llama"), shutil.copytree(adapter, tmp_path / "base"), dirs_exist_ok=True)
    edit_config(adapter, base_model_name_or_path=str(base))
    with pytest.raises(ValueError, match="holds an adapter too"):
        mc.load(adapter)


def small(model):
    """With an update of about a hundredth of the weights, as a fine-tune's is."""
    for name, weights in model.named_parameters():
        if "lora_B" in name:
            weights.data *= 0.02
    return model


@torch.no_grad()
def test_a_small_update_is_kept_in_bfloat16(llama, tmp_path):
    theirs = small(tuned(llama().bfloat16(), target_modules="all-linear", modules_to_save=["norm"]))
    theirs.save_pretrained(tmp_path)
    layer = theirs.get_base_model().model.layers[1].self_attn.v_proj
    update = (layer.scaling["default"] * layer.lora_B.default.weight @ layer.lora_A.default.weight).T

    def error(model):
        return (
            torch.cat(list(head_weights(model, 1, "V")), 1).float() - layer.weight.T - update
        ).norm() / update.norm()

    ours, wide = [mc.load(theirs), mc.load(tmp_path, "bfloat16")], mc.load(theirs, "float32")
    assert error(wide) < 1e-4 and all(error(model) < 0.01 for model in ours)
    assert provenance(ours[0]).same_weights(replace(provenance(ours[1]), adapter="default"))
    assert not provenance(wide).differences(provenance(ours[0]))
    flows = [mc.concept_flow(model, "An ox ran by", "ox/hen", components=True) for model in (ours[0], wide)]
    torch.testing.assert_close(flows[0].heads, flows[1].heads, atol=0.05, rtol=0)
    assert error(mc.load(theirs.merge_and_unload())) > 0.1


def test_an_update_that_must_be_merged_is_refused_where_bfloat16_would_lose_it(tiny_folder):
    def pythia():
        return tuned(tiny.plain_model(tiny_folder("neox")).bfloat16(), target_modules=["query_key_value", "dense"])

    with pytest.raises(ValueError, match=r"rounding to bfloat16 would put an error of \d\d% .* Load it in float32"):
        mc.load(small(pythia()))
    assert weights_checksum(mc.load(pythia())) == weights_checksum(mc.load(pythia().merge_and_unload()))


@pytest.mark.parametrize("edited", ["v_proj.base_layer", "lora_B", "embed_tokens", "."])
def test_every_edit_of_a_peft_model_is_followed(edited, llama):
    theirs = tuned(llama())
    model = mc.load(theirs)
    for name, weights in theirs.named_parameters():
        if edited in name:
            weights.data *= 1.1
    scores = mc.concept_tree(model, TEXT, PAIRS, "stable").scores
    assert scores.equal(mc.concept_tree(mc.load(theirs), TEXT, PAIRS, "stable").scores)
    with torch.no_grad():
        torch.testing.assert_close(model(TOKENS), theirs(TOKENS).logits, atol=2e-4, rtol=1e-4)


def test_an_edit_that_cannot_be_followed_is_refused(llama):
    theirs = tuned(llama())
    with theirs.disable_adapter():
        base = mc.load(theirs)
    layer, expected = theirs.get_base_model().model.layers[1].self_attn.v_proj, provenance(mc.load(llama()))
    layer.lora_B.default.weight.data *= 2
    assert mc.concept_tree(base, TEXT, PAIRS).provenance.same_weights(expected)
    layer.base_layer.weight.data *= 2
    half = tuned(llama().bfloat16())
    unmerged = mc.load(half)
    half.merge_adapter()
    for model in (base, unmerged):
        with pytest.raises(ValueError, match="adapters switched or merged. Pass it to mindcraft_tl.load again"):
            mc.concept_tree(model, TEXT, PAIRS)


def test_the_state_of_the_adapter_is_followed(llama, adapter):
    base, merged, theirs = mc.load(llama()), mc.load(tuned(llama()).merge_and_unload()), tuned(llama())
    with theirs.disable_adapter():
        disabled = mc.load(theirs)
    assert_same(disabled, base)
    assert provenance(disabled).adapter is None
    theirs.merge_adapter()
    assert_same(mc.load(theirs), merged)

    hf = llama()
    hf.add_adapter(peft.LoraConfig(target_modules=["v_proj", "q_proj"], init_lora_weights=False), "other")
    hf.load_adapter(str(adapter), "formal")
    hf.set_adapter("formal")
    assert_same(mc.load(hf), merged)
    assert provenance(mc.load(hf)).adapter == "formal"


def test_a_users_own_bridge_around_unmerged_layers(llama):
    theirs = tuned(llama(), target_modules="all-linear")
    bridge = boot(theirs.get_base_model())
    before = tiny.state_of(bridge.original_model)
    assert_same(bridge, mc.load(tuned(llama(), target_modules="all-linear").merge_and_unload()))
    assert provenance(bridge).adapter == "default" and tiny.state_of(bridge.original_model) == before
    with theirs.disable_adapter():
        assert_same(bridge, mc.load(llama()))
        assert provenance(bridge).adapter is None


@pytest.mark.parametrize(
    ("name", "settings", "where"),
    [
        ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True}, "attn.qkv"),
        ("phi3", {"target_modules": ["gate_up_proj"]}, "gate_up_proj"),
        ("llama", {"target_modules": ["lm_head"]}, "lm_head"),
        ("llama", {"use_dora": True}, "v_proj"),
    ],
)
def test_a_users_own_bridge_that_would_lose_the_adapter(name, settings, where, tiny_folder):
    bridge = boot(tuned(tiny.plain_model(tiny_folder(name)), **settings).get_base_model())
    with pytest.raises(ValueError, match=f"unmerged adapter on .*{where} cannot be read"):
        mc.concept_tree(bridge, TEXT, PAIRS)


def test_an_adapter_with_a_bias_that_the_base_has_no_place_for(llama):
    with pytest.raises(ValueError, match="adapter on .*v_proj cannot be merged"):
        mc.load(tuned(llama(), lora_bias=True))


def test_an_adapter_that_is_not_pefts(llama):
    hf = llama()
    hf.model.layers[2].self_attn.v_proj.lora_A = torch.nn.Parameter(torch.ones(4, 48))
    with pytest.raises(ValueError, match="W_V of layer 2 .* also has lora_A"):
        mc.concept_tree(mc.load(hf), TEXT, PAIRS)


def test_an_adapter_on_quantised_weights(tmp_path):
    folder, settings = tiny.save_model("llama", tmp_path, width=64), transformers.BitsAndBytesConfig(load_in_4bit=True)
    options = {"quantization_config": settings, "dtype": torch.float32, "device_map": "cpu"}
    theirs = tuned(transformers.AutoModelForCausalLM.from_pretrained(folder, **options))
    model = mc.load(theirs)
    assert mc.concept_tree(model, TEXT, PAIRS).provenance.adapter == "default"
    with torch.no_grad():  # a layer applied to the identity gives the matrix that it really uses
        expected = theirs.get_base_model().model.layers[1].self_attn.v_proj(torch.eye(64))
        torch.testing.assert_close(torch.cat(list(head_weights(model, 1, "V")), 1), expected, atol=5e-3, rtol=0)


def test_adapters_that_are_no_change_of_weights(llama, tmp_path):
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    for theirs, message in [
        (peft.get_peft_model(llama(), prompt), "PROMPT_TUNING, and only LoRA"),
        (tuned(llama(), task_type="CAUSAL_LM", alora_invocation_tokens=[5]), "uses alora_invocation_tokens"),
    ]:
        theirs.save_pretrained(tmp_path)
        for way in (theirs, tmp_path):
            with pytest.raises(ValueError, match=message):
                mc.load(way)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base_model_name_or_path": "./gone"}, r"adapter for the base model './gone'"),
        ({"base_model_name_or_path": None}, "adapter for the base model"),
        ({"r": 8}, "does not fit"),
        ({"target_modules": ["v_proj"]}, "left over, such as .*o_proj"),
        ({"target_modules": ["v_proj", "o_proj", "q_proj"]}, "missing or left over, such as .*q_proj"),
        ({"target_modules": ["c_attn"]}, "does not fit"),
        ({"peft_type": "NEW"}, "Cannot read adapter_config.json"),
    ],
)
def test_a_wrong_adapter_configuration(changes, message, adapter):
    edit_config(adapter, **changes)
    with pytest.raises(ValueError, match=message):
        mc.load(adapter)


def test_what_an_adapter_needs(adapter, tiny_folder, monkeypatch):
    with pytest.raises(ValueError, match="weights that are offloaded|Offloading needs"):
        mc.load(adapter, max_memory="200KB")

    file = shutil.copytree(tiny_folder("llama"), adapter, dirs_exist_ok=True) / "model.safetensors"
    weights = safetensors.torch.load(file.read_bytes())
    safetensors.torch.save_file({name: each for name, each in weights.items() if name != "model.norm.weight"}, file)
    with pytest.raises(ValueError, match="lacks 1 of its weights"):
        mc.load(adapter)

    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(ValueError, match="pickled weights are not loaded"):
        mc.load(adapter)
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(ValueError, match="needs peft"):
        mc.load(adapter)
