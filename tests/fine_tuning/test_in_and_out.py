import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import transformers
from helpers import contents, tiny
from huggingface_hub import errors
from pretrained import greedy, logit_gap, save_tiny, smollm2, theirs

from tokenloom import InputError, export, load, train

LONG = {"factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 500.0}
FAMILIES = [
    ("llama", {}),
    ("llama", {"tie_word_embeddings": True, "head_dim": 16, "rms_norm_eps": 0.01}),
    ("llama", {"rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | LONG}),
    ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}}),
    ("qwen2", {"rope_parameters": {"rope_type": "yarn"} | LONG}),
    ("qwen3", {"tie_word_embeddings": True, "head_dim": 16}),
]


@pytest.mark.parametrize(("family", "changes"), FAMILIES, ids=str)
def test_each_family_loads_and_exports_with_transformers_logits(family, changes, tmp_path):
    folder = save_tiny(tmp_path / "in", family, **changes)
    assert (folder / "model.safetensors.index.json").exists()
    ours, tokenizer = load(folder), transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    assert logit_gap(ours.model, theirs(folder)) < 1e-3
    assert ours.generate("the cat", max_tokens=12, temperature=0) == greedy(theirs(folder), tokenizer, "the cat", 12)
    export(folder, tmp_path / "out")
    assert logit_gap(ours.model, theirs(tmp_path / "out")) < 1e-3


def test_smollm2(command):
    name = smollm2()
    ours, other, tokenizer = load(name), theirs(name), transformers.AutoTokenizer.from_pretrained(name)
    assert logit_gap(ours.model, other) < 1e-3
    prompt = "In 1969, the capital of France was"
    assert command("generate", name, "--prompt", prompt, "--temperature", 0, "--max-tokens", 20)[1] == greedy(
        other, tokenizer, prompt, 20
    )
    messages = [{"role": "user", "content": "What is the capital of France? It has 12 letters, or 2024."}]
    assert (
        ours._generator.chat_prompt(messages)
        == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    )
    assert "Paris" in ours.chat(messages, temperature=0, max_tokens=30)


@pytest.mark.parametrize("kind", ["char", "byte", "bpe"])
def test_our_own_models_work_in_transformers(kind, corpus, tmp_path, command):
    train(tiny(tmp_path / "run", corpus, {"tokenizer.kind": kind, "model.context": 40, "model.tied": kind != "bpe"}))
    assert command("export", tmp_path / "run", tmp_path / "out")[0] == 0
    ours, other = load(tmp_path / "run"), theirs(tmp_path / "out")
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(tmp_path / "out"), "the  old cat sees a dog ."
    assert (
        tokenizer(text).input_ids == ours.tokenizer.encode(text) and tokenizer.decode(tokenizer(text).input_ids) == text
    )
    assert logit_gap(ours.model, other) < 1e-3
    written = ours.generate("the c", max_tokens=12, temperature=0)
    assert (
        written
        == greedy(other, tokenizer, "the c", 12)
        == load(tmp_path / "out").generate("the c", max_tokens=12, temperature=0)
    )
    assert "Trained for 8 steps" in (tmp_path / "out/README.md").read_text()
    before = contents(tmp_path / "out")
    assert command("export", tmp_path / "run", tmp_path / "out")[0] == 2 and contents(tmp_path / "out") == before


def test_an_lstm_is_exported_as_its_model_folder(corpus, tmp_path):
    train(tiny(tmp_path / "run", corpus, {"model.kind": "lstm"}))
    export(tmp_path / "run", tmp_path / "out")
    assert load(tmp_path / "out").generate("the", seed=0) == load(tmp_path / "run").generate("the", seed=0)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "t5"}, "'t5' is not a causal language model"),
        ({"model_type": "novel", "auto_map": {"AutoConfig": "own.Config"}}, "'novel', and remote code is never run"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"attention_bias": True}, "k_proj.bias is missing"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_hidden_layers": 3}, "layers.2"),
        ({"tie_word_embeddings": True}, "model says that its embeddings are tied"),
    ],
    ids=str,
)
def test_what_is_not_supported_is_refused_by_name(changes, named, base, tmp_path):
    config = shutil.copytree(base, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(InputError, match=named):
        load(tmp_path / "model")


def test_pickles_and_paths_out_of_the_folder_are_refused(base, tmp_path):
    index = shutil.copytree(base, tmp_path / "model") / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a": "../elsewhere.safetensors"}}))
    with pytest.raises(InputError, match="beside it"):
        load(tmp_path / "model")
    index.rename(index.with_name("pytorch_model.bin"))
    with pytest.raises(InputError, match="Pickled"):
        load(tmp_path / "model")


def http_error(cls, status):
    return cls("no", response=SimpleNamespace(status_code=status, headers={}, request=None))


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (errors.LocalEntryNotFoundError("offline"), "cannot be reached"),
        (http_error(errors.RepositoryNotFoundError, 404), "no such repository"),
        (http_error(errors.GatedRepoError, 403), "gated"),
        (http_error(errors.HfHubHTTPError, 503), "503"),
    ],
)
def test_failures_of_the_hub_are_explained(error, message, monkeypatch, command):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    status, _, said = command("generate", "someone/something")
    assert status == 2 and message in said and "someone/something" in said
