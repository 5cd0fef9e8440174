"""GGUF files, as the gguf library reads them. `make gguf-check` runs them in the real llama.cpp and Ollama."""

import sys
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from gguf_models import LLAMA, LLAMA3, OWN_TEMPLATE, TOKENIZERS, VARIANTS, save_random, save_variant
from helpers import ROOT, random_model, tiny
from pretrained import save_tiny
from tokenizers import AddedToken, models, normalizers, pre_tokenizers

from tokenloom import InputError, TokenloomError, export, load_artifact, save_weights, train
from tokenloom.inference.export.gguf_chat import add_chat_settings
from tokenloom.inference.export.gguf_vocabulary import convert_vocabulary
from tokenloom.inference.export.ollama import make_modelfile
from tokenloom.text.tokenizer import JsonTokenizer


def exported(model, out, **options):
    """The file's metadata, and its tensors in float32."""
    export(model, out, format="gguf", **options)
    reader = gguf.GGUFReader(out)
    tensors = {each.name: np.array(gguf.dequantize(each.data, each.tensor_type)) for each in reader.tensors}
    return {key: field.contents() for key, field in reader.fields.items()}, tensors


def weights(model):
    return {name: tensor.numpy() for name, tensor in load_artifact(model, "training").model.state_dict().items()}


def with_conventions(kind, **changes):
    tokenizer = TOKENIZERS[kind]()
    return JsonTokenizer(tokenizer.backend, tokenizer.eot_id, replace(tokenizer.conventions, **changes))


@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant_has_the_tensors_of_its_architecture(name, tmp_path):
    architecture = VARIANTS[name][0]
    fields, tensors = exported(save_variant(tmp_path / "model", name), tmp_path / "model.gguf")
    assert fields["general.architecture"] == architecture
    kinds = gguf.MODEL_TENSORS[gguf.MODEL_ARCH[architecture.upper()]]
    known = {gguf.TENSOR_NAMES[kind].format(bid=block) for kind in kinds for block in range(2)}
    assert {name.rpartition(".")[0] for name in tensors} <= known
    assert ("output.weight" in tensors) != VARIANTS[name][2].get("tied", True)
    size = TOKENIZERS[VARIANTS[name][1]]().vocab_size
    assert len(tensors["token_embd.weight"]) == len(fields["tokenizer.ggml.tokens"]) == size


def test_a_llama_has_interleaved_queries_and_a_table_of_frequencies(tmp_path):
    model = save_variant(tmp_path / "model", "llama-llama3")
    fields, tensors = exported(model, tmp_path / "model.gguf")
    for ours, theirs in (("q_proj", "attn_q"), ("k_proj", "attn_k")):
        rows = weights(model)[f"layers.1.self_attn.{ours}.weight"]
        assert np.array_equal(tensors[f"blk.1.{theirs}.weight"][16:20], rows[[16, 24, 17, 25]])
    assert tensors["rope_freqs.weight"][[0, -1]] == pytest.approx([1, 8])
    assert "llama.rope.scaling.type" not in fields


def test_our_own_model_has_joined_projections_and_its_attention_factor_in_the_norms(tmp_path):
    model = save_variant(tmp_path / "model", "own-bpe")
    (fields, tensors), ours = exported(model, tmp_path / "model.gguf"), weights(model)
    joined = np.concatenate([ours[f"layers.0.self_attn.{each}_proj.weight"] for each in "qkv"])
    assert np.array_equal(tensors["blk.0.attn_qkv.weight"], joined)
    assert tensors["blk.0.attn_k_norm.weight"] == pytest.approx(1.3 * ours["layers.0.self_attn.k_norm.weight"])
    assert fields["openelm.rope.scaling.attn_factor"] == pytest.approx(1 / (1 + 0.1 * np.log(4)))
    assert fields["openelm.attention.key_length"] == 32


@pytest.mark.parametrize(("dtype", "stored"), [("bfloat16", "BF16"), ("float16", "F16"), ("q8_0", "Q8_0")])
def test_dtypes(dtype, stored, tmp_path, caplog):
    model = save_random(tmp_path / "model", TOKENIZERS["byte"](), mlp_width=48)
    _, tensors = exported(model, tmp_path / "model.gguf", dtype=dtype)
    assert np.allclose(tensors["blk.0.ffn_up.weight"], weights(model)["layers.0.mlp.up_proj.weight"], atol=0.01)
    types = {each.name: each.tensor_type.name for each in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    assert (types["blk.0.ffn_up.weight"], types["output_norm.weight"]) == (stored, "F32")
    assert types["blk.0.ffn_down.weight"] == ("F16" if dtype == "q8_0" else stored)
    assert ("2 matrices (ffn_down) are written as float16" in caplog.text) == (dtype == "q8_0")


def test_a_lora_is_merged_and_the_command_says_how_to_load_it(version_1, command, caplog):
    assert command("export", "lora", "My Model.gguf", "--format", "gguf")[0] == 0
    assert f"ollama create my-model -f '{version_1}/My Model.Modelfile'" in caplog.text
    assert (version_1 / "My Model.Modelfile").read_text().startswith('FROM "./My Model.gguf"\n')
    tensor = next(each for each in gguf.GGUFReader("My Model.gguf").tensors if each.name == "blk.0.ffn_up.weight")
    assert np.array_equal(tensor.data, weights("lora")["layers.0.mlp.up_proj.weight"])
    assert not np.array_equal(tensor.data, weights("gpt")["layers.0.mlp.up_proj.weight"])


def test_special_tokens_and_the_template(tmp_path):
    tokenizer = TOKENIZERS["llama3-merges"]()
    fields, _ = exported(save_random(tmp_path / "model", tokenizer, **LLAMA), tmp_path / "model.gguf")
    tokens, types = fields["tokenizer.ggml.tokens"], fields["tokenizer.ggml.token_type"]
    named = [tokens[fields[f"tokenizer.ggml.{role}_token_id"]] for role in ("bos", "eos", "eot")]
    assert named == ["<s>", "</s>", "<|done|>"] and fields["tokenizer.ggml.add_bos_token"]
    kinds = [gguf.TokenType(types[tokens.index(token)]).name for token in ("a", "<|done|>", "<plain>")]
    assert kinds == ["NORMAL", "CONTROL", "USER_DEFINED"]
    assert fields["tokenizer.chat_template"] == OWN_TEMPLATE


@pytest.mark.parametrize("template", [None, "{{ messages[0].content }}"])
def test_a_bos_that_chats_lack_follows_what_the_model_is_for(template, caplog):
    tokenizer = with_conventions("llama3", template=template)
    writer = gguf.GGUFWriter(None, "llama")
    add_chat_settings(writer, tokenizer)
    assert writer.kv_data[0]["tokenizer.ggml.add_bos_token"].value == (template is None)
    assert "before plain text, but not before a chat" in caplog.text


def test_the_pre_tokenizer_is_named_by_its_structure():
    names = {kind: convert_vocabulary(make()).pre_tokenizer for kind, make in TOKENIZERS.items()}
    ours = {"bpe": "gpt-2", "byte": "qwen2", "char": "gpt-2"}
    theirs = {"smollm": "smollm", "llama3": "llama-bpe", "llama3-merges": "dbrx", "qwen": "qwen2"}
    assert names == ours | theirs | {"sentencepiece": None}


def test_characters_are_merged_from_their_bytes():
    tokenizer = TOKENIZERS["char"]()
    vocabulary = convert_vocabulary(tokenizer)
    assert vocabulary.tokens[tokenizer.encode("月")[0]] == "æľĪ" and {"æ ľ", "æľ Ī"} <= set(vocabulary.merges)


@pytest.mark.parametrize(
    ("kind", "part", "value", "named"),
    [
        ("bpe", "normalizer", normalizers.Lowercase(), "Lowercase"),
        ("bpe", "pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True), "add_prefix_space"),
        ("bpe", "model", models.WordLevel({"a": 0}, "a"), "WordLevel"),
        ("sentencepiece", "pre_tokenizer", pre_tokenizers.Metaspace(), "Metaspace"),
    ],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused(kind, part, value, named):
    tokenizer = TOKENIZERS[kind]()
    setattr(tokenizer.backend, part, value)
    with pytest.raises(InputError, match=named):
        convert_vocabulary(tokenizer)


def test_small_differences_of_a_tokenizer_are_named(caplog):
    backend = TOKENIZERS["qwen"]().backend
    backend.normalizer = normalizers.NFC()
    backend.add_special_tokens([AddedToken("<mask>", lstrip=True)])
    convert_vocabulary(JsonTokenizer(backend, 0))
    assert "NFC" in caplog.text and "lstrip of 1 added token(s), such as '<mask>'" in caplog.text


def test_the_modelfile_has_the_default_system_prompt_and_the_stops_but_no_bos(caplog):
    modelfile = make_modelfile("model.gguf", TOKENIZERS["llama3-merges"]())
    assert (
        r""""start user" }}
  {{- "[system] Say \u0022\u0022\u0022\u005c\u005c {{ 你好\u200d👍\n[user] " }}"""
        in modelfile
    )
    assert '"assistant user" }}\n  {{- "<|done|>\\n[user] " }}' in modelfile
    assert 'PARAMETER stop "</s>"\nPARAMETER stop "<|done|>"\n' in modelfile
    assert "<s>" not in modelfile and not caplog.text


@pytest.mark.parametrize(
    ("turn", "named"),
    [
        ("{{ m.content | trim }}", "trims the whitespace"),
        ("{{ m.content | tojson }}", "rewrites the text"),
        ("{{ strftime_now('%Y') }}{{ m.content }}", "writes the date"),
        ("{{ loop.index }}{{ m.content }}", "a chat of several turns"),
        ("{% if m.role != 'system' %}{{ m.content }}{% endif %}", "a system message"),
        ("{{ m.content | upper }}", "has no TEMPLATE"),
    ],
)
def test_what_ollama_cannot_write_is_named(turn, named, caplog):
    make_modelfile("model.gguf", with_conventions("byte", template=f"{{% for m in messages %}}{turn}{{% endfor %}}"))
    assert named in caplog.text


@pytest.mark.parametrize(
    ("settings", "named"),
    [({"tied": False}, "its ids will differ"), ({"qk_norm": False, "qkv_bias": True, "head_width": 32}, "cannot load")],
)
def test_what_ollama_cannot_run_is_named(settings, named, tmp_path, caplog):
    export(save_random(tmp_path / "model", TOKENIZERS["bpe"](), **settings), tmp_path / "model.gguf", format="gguf")
    assert named in caplog.text


def test_what_gguf_cannot_hold_is_refused(version_1, corpus):
    train(tiny("both", corpus, {"model.qkv_bias": True, "train.steps": 3}))
    save_random(version_1 / "scaled", TOKENIZERS["byte"](), rope_scaling=LLAMA3)
    save_tiny(version_1 / "mistral", "mistral")
    save_weights(random_model("gpt"), "alone.safetensors")
    refusals = {"lstm": "no lstm", "policy": "robot policy", "both": "qk_norm and qkv_bias", "scaled": "rope_scaling"}
    refusals |= {"mistral": "convert_hf_to_gguf", "alone.safetensors": "weights alone"}
    for model, named in refusals.items():
        with pytest.raises(InputError, match=named):
            export(model, "out/model.gguf", format="gguf")
    with pytest.raises(InputError, match="Leave out --adapter"):
        export("lora", "out/model.gguf", format="gguf", adapter=True)
    with pytest.raises(InputError, match="Only a GGUF holds q8_0"):
        export("gpt", "out", dtype="q8_0")
    assert not (version_1 / "out").exists()


def test_a_network_of_your_own_is_refused(tmp_path, corpus):
    class Bigram(torch.nn.Embedding):
        def forward(self, ids, state=None):
            return super().forward(ids), None

    own = dict.fromkeys(["model.layers", "model.width", "model.heads", "model.dropout"])
    train(tiny(tmp_path / "run", corpus, own | {"tokenizer.kind": "byte", "train.steps": 3}), model=Bigram(257, 257))
    with pytest.raises(InputError, match="network of your own"):
        export(tmp_path / "run", tmp_path / "model.gguf", format="gguf")


@pytest.mark.parametrize("name", ["model.gguf", "model.Modelfile"])
def test_nothing_is_overwritten(name, finished_run, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=f"{name} exists"):
        export(finished_run, tmp_path / "model.gguf", format="gguf")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_failed_write_leaves_nothing(finished_run, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(gguf.GGUFWriter, "write_tensor_data", fail)
    with pytest.raises(TokenloomError, match=r"model\.gguf: No space"):
        export(finished_run, tmp_path / "model.gguf", format="gguf")
    assert not list(tmp_path.iterdir())


def test_a_missing_library_names_the_extra(finished_run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(InputError, match=r"tokenloom\[gguf\]"):
        export(finished_run, tmp_path / "model.gguf", format="gguf")


def test_only_a_model_that_has_learned_to_chat_is_offered_for_it(version_1, command, caplog):
    assert command("export", "gpt", "base.gguf", "--format", "gguf")[0] == 0
    assert "To chat" not in caplog.text and "ollama run base TEXT" in caplog.text
    assert 'TEMPLATE """{{ .Prompt }}"""' in (version_1 / "base.Modelfile").read_text()
    assert command("export", ROOT / "tests/fixtures/additions-1/sft", "sft.gguf", "--format", "gguf")[0] == 0
    assert "To chat in Ollama" in caplog.text and "range .Messages" in (version_1 / "sft.Modelfile").read_text()
