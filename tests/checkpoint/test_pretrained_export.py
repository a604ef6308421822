"""`from_pretrained` reads an export, and the model then has the loss that was validated."""

import json
import re
import shutil
import sys
from contextlib import nullcontext
from functools import partial
from unittest import mock

import fsspec
import peft
import pytest
import safetensors.torch
import torch
import transformers
from lightning.pytorch import LightningModule
from transformers import AutoModelForCausalLM

import lightning_ballast as lb
from lightning_ballast.cli import main
from tests.support.running import assert_close, fit

TOKENS = torch.arange(48).view(4, 12) * 7 % 50
ADAPTERS = {
    "lora": {"target_modules": ["c_attn"], "fan_in_fan_out": True},
    "modules_to_save": {"target_modules": ["c_attn"], "fan_in_fan_out": True, "modules_to_save": ["lm_head"]},
    "on a tied weight": {"target_modules": ["lm_head"], "use_dora": True},
    "pissa": {"target_modules": ["c_attn"], "fan_in_fan_out": True, "init_lora_weights": "pissa"},
}


class FineTuned(LightningModule):
    def __init__(self, model, keeps_only_what_trains=False):
        super().__init__()
        self.model, self.keeps_only_what_trains = model.train(), keeps_only_what_trains

    def training_step(self, batch, batch_idx):
        return self.model(TOKENS, labels=TOKENS).loss

    def validation_step(self, batch, batch_idx):
        self.validated = self.training_step(batch, batch_idx).item()

    def train_dataloader(self):
        return range(3)

    def val_dataloader(self):
        return range(1)

    def configure_optimizers(self):
        return torch.optim.Adam([each for each in self.parameters() if each.requires_grad], 0.02)

    def on_save_checkpoint(self, checkpoint):
        if self.keeps_only_what_trains:
            trained = {name for name, each in self.named_parameters() if each.requires_grad}
            checkpoint["state_dict"] = {name: checkpoint["state_dict"][name] for name in trained}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder := tmp_path_factory.mktemp("base"))
    return folder


def train(model, folder, **options):
    module = FineTuned(model, **options)
    fit("single", module, [lb.EMA(0.5, after_fit="live")]).save_checkpoint(folder / "a.ckpt")
    assert abs(loss_of(model) - module.validated) > 1e-4  # The live weights would not pass.
    return pytest.approx(module.validated, abs=1e-5)


def with_adapter(base, folder, kind="lora"):
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), peft.LoraConfig(**ADAPTERS[kind]))
    model.peft_config["default"].save_pretrained(folder / "adapter")
    return model


def loss_of(model):
    with torch.no_grad():
        return model.eval()(TOKENS, labels=TOKENS).loss.item()


def export(folder, *options):
    return main(["export", str(folder / "a.ckpt"), str(folder / "out"), "--module", "model", *map(str, options)])


def test_a_whole_model_is_split_past_a_size_and_replaced_with_force(base, tmp_path):
    validated, out = train(AutoModelForCausalLM.from_pretrained(base), tmp_path), tmp_path / "out"
    assert export(tmp_path, "--config", base, "--max-shard-size", "100KB") == 0
    index = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(index.values())) > 1 and "lm_head.weight" not in index
    assert loss_of(AutoModelForCausalLM.from_pretrained(out)) == validated

    (out / "tokenizer.json").write_text("{}")
    assert export(tmp_path, "--config", base) == 1
    assert export(tmp_path, "--config", base, "--dtype", "bfloat16", "--force") == 0
    files = sorted(file.name for file in out.iterdir())
    assert files == ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json"]
    assert AutoModelForCausalLM.from_pretrained(out, dtype="auto").dtype == torch.bfloat16


@pytest.mark.parametrize("keeps_only_what_trains", [False, True])
@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_alone_and_merged(base, kind, keeps_only_what_trains, tmp_path):
    validated = train(with_adapter(base, tmp_path, kind), tmp_path, keeps_only_what_trains=keeps_only_what_trains)
    assert export(tmp_path, "--adapter-config", tmp_path / "adapter") == 0
    size = (tmp_path / "out" / "adapter_model.safetensors").stat().st_size
    assert size < (base / "model.safetensors").stat().st_size / 10
    assert (
        loss_of(peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), tmp_path / "out"))
        == validated
    )

    assert export(tmp_path, "--adapter-config", tmp_path / "adapter", "--merge", "--force") == 0
    assert not (tmp_path / "out" / "adapter_config.json").exists()
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").tie_word_embeddings == (kind in ("lora", "pissa"))
    assert loss_of(AutoModelForCausalLM.from_pretrained(tmp_path / "out")) == validated


def test_a_classifier_with_a_changed_config_and_trained_biases(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(vocab_size=50, **sizes)).save_pretrained(tmp_path / "base")
    classifier = transformers.AutoModelForTokenClassification
    new_base = partial(classifier.from_pretrained, tmp_path / "base", num_labels=50)
    model = peft.get_peft_model(new_base(), adapter := peft.LoraConfig(task_type="TOKEN_CLS", bias="all"))
    adapter.save_pretrained(tmp_path / "adapter")
    model.config.save_pretrained(tmp_path / "config")
    validated = train(model, tmp_path, keeps_only_what_trains=True)
    options = ["--adapter-config", tmp_path / "adapter", "--config", tmp_path / "config"]
    options += ["--model-class", classifier.__name__]
    assert export(tmp_path, *options) == 0
    assert loss_of(peft.PeftModel.from_pretrained(new_base(), tmp_path / "out")) == validated
    assert export(tmp_path, *options, "--merge", "--force") == 0
    assert loss_of(classifier.from_pretrained(tmp_path / "out")) == validated


def test_a_merge_is_not_rounded_to_a_16_bit_base(base, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
    model = peft.get_peft_model(model, adapter := peft.LoraConfig(**ADAPTERS["lora"]))
    fit("single", module := FineTuned(model), [lb.EMA(0.5)]).save_checkpoint(tmp_path / "a.ckpt")
    adapter.save_pretrained(tmp_path / "adapter")
    assert export(tmp_path, "--adapter-config", tmp_path / "adapter", "--merge") == 0
    lb.load_averaged(tmp_path / "a.ckpt", into=module)
    expected = model.float().merge_and_unload().state_dict()
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict(), expected)


def test_a_learned_prompt_is_exported_and_cannot_be_merged(base, tmp_path):
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    validated = train(peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), prompt), tmp_path)
    prompt.save_pretrained(tmp_path / "adapter")
    assert export(tmp_path, "--adapter-config", tmp_path / "adapter", "--merge") == 1
    assert export(tmp_path, "--adapter-config", tmp_path / "adapter") == 0
    assert loss_of(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")) == validated


def test_configs_may_be_objects_and_the_folder_may_lie_in_a_bucket(base, bucket, tmp_path):
    model, adapter = AutoModelForCausalLM.from_pretrained(base), peft.LoraConfig(**ADAPTERS["lora"])
    model.add_adapter(adapter)
    validated, options = train(model, tmp_path), {"config": model.config, "adapter_config": adapter, "merge": True}
    with bucket.reachable() as store:
        lb.save_averaged(tmp_path / "a.ckpt", f"{bucket.url}/out", module="model", **options)
        store.get(f"{bucket.url}/out", str(tmp_path / "out"), recursive=True)
    assert loss_of(AutoModelForCausalLM.from_pretrained(tmp_path / "out")) == validated


@pytest.mark.parametrize(
    "callbacks", [[lb.EMA(0.5)], [lb.EMA(0.5, include="*.lora_A")], []], ids=["averaged", "left out", "live"]
)
@pytest.mark.parametrize("layer", ["ln_f", "wte"])
def test_an_adapter_whose_base_has_trained_is_refused(base, callbacks, layer, tmp_path, capsys):
    model = with_adapter(base, tmp_path)
    model.base_model.model.transformer.get_submodule(layer).requires_grad_(True)
    fit("single", module := FineTuned(model), callbacks).save_checkpoint(tmp_path / "a.ckpt")
    assert export(tmp_path, "--adapter-config", tmp_path / "adapter") == 1
    assert re.search(rf"{layer}\.weight.*--merge", capsys.readouterr().err) and not (tmp_path / "out").exists()
    assert export(tmp_path, "--adapter-config", tmp_path / "adapter", "--merge") == 0
    assert loss_of(AutoModelForCausalLM.from_pretrained(tmp_path / "out")) == pytest.approx(module.validated, abs=1e-5)


def test_embeddings_that_peft_saves_with_the_adapter_may_have_trained(base, tmp_path):
    def resized():
        (model := AutoModelForCausalLM.from_pretrained(base)).resize_token_embeddings(52, mean_resizing=False)
        return model

    model = peft.get_peft_model(resized(), adapter := peft.LoraConfig(**ADAPTERS["lora"]))
    model.get_input_embeddings().requires_grad_(True)
    validated = train(model, tmp_path)
    lb.save_averaged(tmp_path / "a.ckpt", tmp_path / "out", module="model", config=model.config, adapter_config=adapter)
    assert loss_of(peft.PeftModel.from_pretrained(resized(), tmp_path / "out")) == validated


@pytest.mark.parametrize("training", [True, False])
def test_an_adapter_is_refused_once_the_statistics_of_its_base_have_moved(training, tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    transformers.ResNetModel(config).save_pretrained(tmp_path / "base")
    model = transformers.AutoModel.from_pretrained(tmp_path / "base")
    module = FineTuned(peft.get_peft_model(model, adapter := peft.LoraConfig(target_modules=["convolution"], r=1)))
    module.training_step = lambda *_: module.model(torch.rand(2, 3, 16, 16)).pooler_output.sum()
    fit("single", module.train(training)).save_checkpoint(tmp_path / "a.ckpt")
    with pytest.raises(lb.ConfigurationError, match="running_mean") if training else nullcontext():
        lb.save_averaged(tmp_path / "a.ckpt", tmp_path / "out", module="model", adapter_config=adapter)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_live_adapter_of_a_run_without_ballast_needs_its_base_to_compare_with(base, dtype, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(shutil.copytree(base, tmp_path / "base"), dtype=dtype)
    model = peft.get_peft_model(model, adapter := peft.LoraConfig(**ADAPTERS["lora"]))
    fit("single", module := FineTuned(model)).save_checkpoint(tmp_path / "a.ckpt")
    adapter.save_pretrained(tmp_path / "adapter")
    assert export(tmp_path, "--adapter-config", tmp_path / "adapter") == 0
    adapted = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, dtype=dtype), tmp_path / "out")
    assert loss_of(adapted) == module.validated
    (tmp_path / "base" / "model.safetensors").unlink()
    with pytest.raises(lb.ConfigurationError, match="nothing shows whether it has trained"):
        lb.save_averaged(tmp_path / "a.ckpt", tmp_path / "other", module="model", adapter_config=adapter)


def test_the_generation_config_is_kept(base, tmp_path):
    def stop_tokens(checkpoint, config):
        lb.save_averaged(tmp_path / checkpoint, tmp_path / "out", module="model", config=config, force=True)
        return transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id

    chat, bare = shutil.copytree(base, tmp_path / "chat"), tmp_path / "bare"
    transformers.GenerationConfig(eos_token_id=[0, 9]).save_pretrained(chat)
    (model := AutoModelForCausalLM.from_pretrained(chat)).config.save_pretrained(bare)
    fit("single", FineTuned(model)).save_checkpoint(tmp_path / "plain.ckpt")
    model.generation_config.eos_token_id = [0, 9, 11]
    train(model, tmp_path)
    assert [stop_tokens("a.ckpt", config) for config in (chat, model.config, bare)] == [[0, 9, 11]] * 3
    assert [stop_tokens("plain.ckpt", config) for config in (chat, model.config)] == [[0, 9]] * 2
    with pytest.raises(lb.ConfigurationError, match="would lose its stop tokens"):
        stop_tokens("plain.ckpt", bare)
    transformers.GenerationConfig(eos_token_id=5).save_pretrained(bare)
    assert [stop_tokens(checkpoint, bare) for checkpoint in ("a.ckpt", "plain.ckpt")] == [5, 5]


@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_force_removes_nothing_until_the_new_files_are_whole(base, place, bucket, tmp_path):
    train(AutoModelForCausalLM.from_pretrained(base), tmp_path)
    out = f"{bucket.url if place == 'bucket' else tmp_path}/lr=[1]"
    save = partial(lb.save_averaged, tmp_path / "a.ckpt", out, module="model", config=base, force=True)

    def contents():
        store, key = fsspec.core.url_to_fs(out)
        store.invalidate_cache()
        return {name.rpartition("/")[2]: store.cat_file(name) for name in store.find(key)}

    with bucket.reachable():
        save(max_shard_size="100KB")
        before = contents()
        bucket.fail("PUT", "-config.json", how="refused")
        with mock.patch("os.fsync", side_effect=[None, OSError(28, "No space")]), pytest.raises(lb.StorageError):
            save(dtype="bfloat16")
        assert contents() == before
        bucket.recover()
        save(dtype="bfloat16")
        assert sorted(after := contents()) == ["config.json", "generation_config.json", "model.safetensors"]
    assert {each.dtype for each in safetensors.torch.load(after["model.safetensors"]).values()} == {torch.bfloat16}


def test_what_does_not_fit_is_refused_and_nothing_is_written(base, tmp_path, monkeypatch):
    train(AutoModelForCausalLM.from_pretrained(base), tmp_path)
    narrow = transformers.AutoConfig.from_pretrained(base, n_embd=16)
    for options, message in (
        ({"module": None}, r"it has no model\..*--module"),
        ({"model_class": "AutoModelForSequenceClassification"}, "it has no lm_head.weight"),
        ({"model_class": "GPT9"}, "no model class 'GPT9'"),
        ({"config": narrow}, "has the shape"),
        ({"config": tmp_path}, "Cannot use .* as `config`"),
        ({"merge": True}, "needs the adapter's config"),
        ({"max_shard_size": "large"}, "such as '5GB'; got 'large'"),
    ):
        with pytest.raises(lb.ConfigurationError, match=message):
            lb.save_averaged(tmp_path / "a.ckpt", tmp_path / "out", **{"module": "model", "config": base} | options)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(lb.ConfigurationError, match="pip install transformers"):
        lb.save_averaged(tmp_path / "a.ckpt", tmp_path / "out", config=base)
    assert [path.name for path in tmp_path.iterdir()] == ["a.ckpt"]
