"""A real pretrained model, through every way in and out."""

import pytest
import safetensors
import torch

import pillion
from tests.cli.shell import call

NAME = "distilbert/distilgpt2"


@pytest.mark.usefixtures("only_long")
def test_distilgpt2_gives_identical_logits_through_a_checkpoint_a_model_file_and_shards(path, tmp_path):
    from transformers import GPT2LMHeadModel

    try:
        model = GPT2LMHeadModel.from_pretrained(NAME).eval()
    except OSError as error:
        pytest.skip(f"{NAME} cannot be downloaded: {error}")
    tokens = torch.tensor([[464, 2068, 7586, 21831]])
    model.save_pretrained(tmp_path / "shards", max_shard_size="170MB")
    with pillion.Run(path, config={"model": model.config.to_dict()}) as run:
        run.track(model=model)
        for _ in run.steps(1):
            model.transformer.ln_f.bias.data += 1
    expected = model(tokens).logits

    file = tmp_path / "model.safetensors"
    assert call("bundle", path, "-o", file).code == 0
    assert torch.equal(pillion.load_model(file, GPT2LMHeadModel)(tokens).logits, expected)

    pillion.save_model(file, model)
    loaded = pillion.load_model(file, GPT2LMHeadModel)
    assert torch.equal(loaded(tokens).logits, expected) and loaded.lm_head.weight is loaded.transformer.wte.weight
    assert pillion.model_info(file)["parameters"]["total"] == 81_912_576
    with safetensors.safe_open(file, "pt") as plain:
        assert torch.equal(plain.get_tensor("transformer.wte.weight"), model.lm_head.weight)

    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 1
    pillion.load_weights(loaded, tmp_path / "shards")
    assert [each.name for each in pillion.diff(loaded, model)] == ["transformer.ln_f.bias"]
    pillion.load_weights(loaded, path)
    assert torch.equal(loaded(tokens).logits, expected)
