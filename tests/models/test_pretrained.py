"""Tiny models of transformers and PEFT, read back by those libraries' own readers."""

import copy

import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import pillion
from pillion.models import adapters
from tests.cli.shell import call
from tests.harness import frozen

TOKENS = torch.tensor([[1, 5, 2, 7]])
PIXELS = torch.linspace(-1, 1, 48).reshape(1, 3, 4, 4)
SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def gpt2(kind=transformers.GPT2LMHeadModel, **options):
    sizes = {"vocab_size": 16, "n_positions": 16, "n_embd": 24, "n_layer": 1, "bos_token_id": 0, "eos_token_id": 0}
    return kind(transformers.GPT2Config(**sizes, n_head=2, activation_function="relu", **options))


def vit():
    labels = {0: "cat", 1: "dog", 2: "eel"}
    config = transformers.ViTConfig(**SMALL, image_size=4, patch_size=2, id2label=labels)
    return transformers.ViTForImageClassification(config)


def mixtral():
    config = transformers.MixtralConfig(**SMALL, vocab_size=16, num_key_value_heads=1, num_local_experts=11)
    return transformers.MixtralForCausalLM(config)


def llama(kind=transformers.LlamaForCausalLM):
    torch.manual_seed(0)
    return kind(transformers.LlamaConfig(**SMALL, vocab_size=16, tie_word_embeddings=True, pad_token_id=0))


def tied_by_hand():
    model = gpt2(tie_word_embeddings=False)
    model.lm_head.weight = model.transformer.wte.weight
    return model


class Scaled(transformers.GPT2LMHeadModel):
    def __init__(self, config):
        super().__init__(config)
        self.scale = nn.Parameter(torch.ones(1))


def logits(model):
    with torch.no_grad():
        return model.eval()(PIXELS if model.main_input_name == "pixel_values" else TOKENS).logits


def train(path, model, tracked=None, plugins=(), **options):
    """Moves every weight that trains, which gradients would not: an adapter starts with a factor at zero."""
    with pillion.Run(path, plugins=list(plugins), **options) as run:
        run.track(model=model if tracked is None else tracked)
        for _ in run.steps(2):
            for each in model.parameters():
                each.data += torch.randn_like(each) * 0.1 * each.requires_grad
    return model


def bundled(path, *options):
    result = call("bundle", path, "--format", "hf", "-o", folder := path.with_name("out"), *options)
    assert result.code == 0 and "Warning" not in result.err, result.err
    return folder


def refusal(path):
    result = call("bundle", path, "--format", "hf", "-o", path.with_name("out"))
    assert result.code == 2 and [each.name for each in path.parent.iterdir()] == [path.name]
    return " ".join(result.err.split())


def names_in(file):
    return safetensors.torch.load_file(file).keys()


@pytest.mark.parametrize("options", [[], ["--config-key", "model"]])
def test_a_bundle_has_the_models_own_config_and_not_the_flags(path, tmp_path, options):
    flags = {"vocab_size": 16, "n_positions": 16, "n_embd": 24, "n_layer": 1}
    model = train(path, gpt2(note="kept"), config={"lr": 0.1, **flags, "model": flags})
    assert call("bundle", path, "-o", tmp_path / "file", *options).code == 0
    loaded = pillion.load_model(tmp_path / "file", transformers.GPT2LMHeadModel)
    assert (loaded.config.n_head, loaded.config.note) == (2, "kept") and torch.equal(logits(loaded), logits(model))


def test_a_checkpoint_without_the_models_config_says_so(path, tmp_path, monkeypatch):
    monkeypatch.setattr("pillion.models.blueprints.Blueprints.of", lambda *_: {})  # as version 0.1
    train(path, gpt2(), config={"vocab_size": 16, "n_positions": 16, "n_embd": 24, "n_layer": 1})
    assert "version 0.1" in refusal(path) and call("bundle", path, "-o", tmp_path / "file").code == 0
    with pytest.warns(pillion.PillionWarning, match="config of its run"):
        pillion.load_model(tmp_path / "file", transformers.GPT2LMHeadModel)


@pytest.mark.parametrize("make", [gpt2, vit, mixtral, lambda: gpt2().bfloat16()])
def test_a_folder_is_what_save_pretrained_writes(path, tmp_path, make):
    model = train(path, make())
    folder = bundled(path)
    model.save_pretrained(tmp_path / "theirs")
    assert names_in(folder / "model.safetensors") == names_in(tmp_path / "theirs/model.safetensors")
    loaded = type(model).from_pretrained(folder)
    assert torch.equal(logits(loaded), logits(model)) and loaded.config.id2label == model.config.id2label
    assert call("bundle", path, "--format", "hf", "-o", folder).code == 2


@pytest.mark.parametrize("make", [tied_by_hand, lambda: gpt2(Scaled)])
def test_a_tie_or_a_class_of_the_scripts_own_comes_back(path, make):
    model = train(path, make())
    assert frozen(type(model).from_pretrained(bundled(path))) == frozen(model)


def test_the_average_comes_as_it_was_scored_and_configs_as_they_were_saved(path):
    model, ema = gpt2().bfloat16(), pillion.EMA(of="net", decay=0.5)
    with pillion.Run(path, plugins=[ema, pillion.Checkpoint(every=1)]) as run:
        run.track(net=nn.ModuleDict({"inner": torch.compile(model, backend="eager")}), model=nn.Linear(1, 1))
        for step in run.steps(3):
            model.transformer.ln_f.bias.data += 0.3
            model.config.seen, model.generation_config.max_new_tokens = step, step + 1
        with ema.applied():
            expected = logits(model)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(bundled(path, "--part", "ema"))
    assert torch.equal(logits(loaded), expected) and not torch.equal(expected, logits(model))
    assert (loaded.config.seen, loaded.generation_config.max_new_tokens) == (2, 3)


def with_another_head():
    model = vit()
    model.classifier = nn.Linear(8, 5)
    return model, model


def partly_frozen():
    model = gpt2()
    model.transformer.h.requires_grad_(False)
    return model, pillion.trainable(model)


def beside_a_head():
    return (model := nn.ModuleDict({"body": gpt2(), "head": nn.PReLU()})), model


def p_tuned():
    config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=4)
    return (model := peft.get_peft_model(llama(), config)), model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (with_another_head, "classifier.weight"),
        (partly_frozen, "only the parameters that trained"),
        (beside_a_head, "also holds head.weight"),
        (p_tuned, "P_TUNING"),
        (lambda: (nn.Linear(1, 1),), "not known to be one model of transformers"),
    ],
)
def test_what_from_pretrained_would_get_wrong_is_refused(path, make, message):
    train(path, *make())
    assert message in refusal(path)


ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
METHODS = {
    "LORA": {**ATTENTION, "r": 2, "lora_alpha": 5, "use_dora": True, "modules_to_save": ["norm"]},
    "BOFT": {**ATTENTION, "boft_block_size": 4},
    "FOURIERFT": {**ATTENTION, "n_frequency": 4},
    "HRA": {**ATTENTION, "r": 2},
    "IA3": {},
    "LN_TUNING": {},
    "LOHA": {**ATTENTION, "r": 2},
    "LOKR": {**ATTENTION, "r": 2},
    "OFT": {**ATTENTION, "oft_block_size": 4},
    "PREFIX_TUNING": {"num_virtual_tokens": 2},
    "PROMPT_TUNING": {"num_virtual_tokens": 2},
    "TRAINABLE_TOKENS": {"token_indices": [1, 5]},
}


def adapted(method="LORA", name="default", **options):
    config = peft.PEFT_TYPE_TO_CONFIG_MAPPING[method](task_type="CAUSAL_LM", **METHODS[method] | options)
    return peft.get_peft_model(llama(), config, name)


@pytest.mark.parametrize("method", adapters._HOLDERS)
def test_an_adapter_goes_both_ways(path, tmp_path, method, long):
    if not long and method not in ("LORA", "IA3", "PROMPT_TUNING", "TRAINABLE_TOKENS"):
        pytest.skip("its names follow the same rule")
    model = adapted(method)
    train(path, model, pillion.trainable(model))
    folder, expected = bundled(path), logits(model)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(llama(), folder)), expected)
    model.save_pretrained(tmp_path / "theirs")
    assert names_in(folder / adapters.WEIGHTS) == names_in(tmp_path / "theirs" / adapters.WEIGHTS)
    assert not torch.equal(logits(fresh := adapted(method, "other")), expected)
    assert not pillion.load_weights(fresh, tmp_path / "theirs").missing and torch.equal(logits(fresh), expected)


def test_an_adapter_of_a_whole_tracked_model_has_what_else_trained_and_no_frozen_weight(path):
    model = adapted(name="mine", modules_to_save=None)
    model.base_model.model.model.norm.requires_grad_(True)
    train(path, model)
    folder = bundled(path)
    others = [name for name in names_in(folder / adapters.WEIGHTS) if "lora_" not in name]
    assert others == ["base_model.model.model.norm.weight"]
    assert torch.equal(logits(peft.PeftModel.from_pretrained(llama(), folder)), logits(model))


def test_an_adapter_with_all_biases_and_a_head_of_its_own_is_read(tmp_path):
    def make():
        config = peft.LoraConfig(target_modules="all-linear", bias="all", modules_to_save=["classifier"])
        return peft.get_peft_model(copy.deepcopy(base), config)

    base = vit()
    train(tmp_path / "run", model := make()).save_pretrained(tmp_path / "theirs")
    assert torch.equal(logits(pillion.load_weights(make(), tmp_path / "theirs").value), logits(model))


def test_the_average_of_an_adapter(path):
    model, ema = adapted(), pillion.EMA(decay=0.5)
    train(path, model, pillion.trainable(model), [ema])
    with ema.applied():
        expected = logits(model)
    assert not torch.equal(expected, logits(model))
    assert torch.equal(logits(peft.PeftModel.from_pretrained(llama(), bundled(path, "--part", "ema"))), expected)
    assert torch.equal(logits(pillion.load_weights(adapted(), path, part="ema").value), expected)


def test_an_adapter_that_was_added_in_place(path):
    def make():
        (model := llama()).add_adapter(peft.LoraConfig(**ATTENTION, r=2))
        return model

    expected, folder = logits(train(path, make())), bundled(path)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(llama(), folder)), expected)
    assert torch.equal(logits(pillion.load_weights(make(), folder).value), expected)


def test_an_adapter_of_a_plain_module_keeps_the_statistics_of_its_base(path):
    base, x = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), torch.randn(4, 2)
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(target_modules=["0"], r=1))
    model(x)
    train(path, model, pillion.trainable(model)).eval()
    assert torch.equal(peft.PeftModel.from_pretrained(base, bundled(path))(x), model(x))


def test_an_adapter_needs_a_model_with_the_same_one(tmp_path):
    adapted().save_pretrained(tmp_path)
    with pytest.raises(pillion.StateMismatch, match="get_peft_model"):
        pillion.load_weights(llama(), tmp_path)
    with pytest.raises(pillion.StateMismatch, match=r"missing .*k_proj\.lora_A"):
        pillion.load_weights(adapted(target_modules=["q_proj", "k_proj", "v_proj"]), tmp_path)
    with pytest.warns(pillion.PillionWarning, match=r"lora_alpha \(9 here, 5 there\)"):
        pillion.load_weights(adapted(lora_alpha=9), tmp_path)


@pytest.mark.parametrize("make", [gpt2, vit, mixtral])
def test_what_save_pretrained_wrote_goes_into_the_same_class_its_base_and_a_wrapper(tmp_path, make):
    (model := make()).save_pretrained(tmp_path, max_shard_size="2KB")
    assert frozen(pillion.load_weights(make(), tmp_path / "model.safetensors.index.json").value) == frozen(model)
    result = pillion.load_weights(make().base_model, tmp_path)
    assert frozen(result.value) == frozen(model.base_model)
    assert all(name.startswith(("classifier.", "lm_head.")) for name in result.unexpected)
    wrapper = nn.ModuleDict({"inner": make()})
    assert frozen(pillion.load_weights(wrapper, tmp_path, rename={"": "inner."}).value.inner) == frozen(model)


def test_a_head_that_the_file_lacks_is_named_and_so_is_a_lost_expert(tmp_path):
    (model := mixtral()).base_model.save_pretrained(tmp_path)
    result = pillion.load_weights(mixtral(), tmp_path, strict=False)
    assert result.missing == ["lm_head.weight"] and frozen(result.value.model) == frozen(model.model)
    state = safetensors.torch.load_file(file := tmp_path / "model.safetensors")
    safetensors.torch.save_file({name: each for name, each in state.items() if ".experts.3." not in name}, file)
    with pytest.raises(pillion.StateMismatch, match=r"mismatched .*experts\."):
        pillion.load_weights(model.base_model, tmp_path)
