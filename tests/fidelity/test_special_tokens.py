"""BOS tokens, added tokens, and text that spells special tokens."""

import json

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import outcome, sentences, tiny
from pretrained import from_base, save_tiny, theirs
from shown import END, assistant, save, show, user

from tokenloom import InputError, evaluate, export, load, load_artifact, train
from tokenloom.data.store import Store
from tokenloom.data.text.dataset import TextDataset
from tokenloom.inference.text.model import generator_of
from tokenloom.text.files import open_tokenizer
from tokenloom.text.tokenizer import encode_prompt

TEXTS = [{"text": text} for text in sentences(30)]


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """A model with a BOS token and no chat template."""
    return save_tiny(tmp_path_factory.mktemp("bare"), template=None)


@pytest.mark.parametrize("packing", ["windows", "documents"])
def test_each_document_begins_with_one_bos_which_is_not_scored(bare, tmp_path, packing):
    data, tokenizer = save(tmp_path / "a.jsonl", TEXTS), open_tokenizer(str(bare))
    expected = [[*encode_prompt(tokenizer, each["text"]), tokenizer.eot_id] for each in TEXTS]
    assert sorted(show(data, {"init": bare}).ids) == sorted(expected)
    changes = {"data.packing": packing, "model.context": 16, "data.validation": 0.0, "train.steps": 4}
    train(tiny(tmp_path / "run", data, from_base(bare) | changes))
    examples = TextDataset(Store.open(tmp_path / "run/data"), "train", 16, packing)
    scored = [token for n in range(len(examples)) for token in examples[n].ids[1:][examples[n].scored[1:]]]
    assert examples[0].ids[0] == tokenizer.opening[0] and sorted(scored) == sorted(
        t for ids in expected for t in ids[1:]
    )
    assert not any(tokenizer.opening[0] in ids for ids in show(data, {"init": bare, "data.add_bos": False}).ids)


def test_eval_scores_a_text_after_its_bos(bare, tmp_path):
    (tmp_path / "a.txt").write_text("the cat sees a dog")
    tokenizer = transformers.AutoTokenizer.from_pretrained(bare)
    ids = torch.tensor([*tokenizer("the cat sees a dog").input_ids, tokenizer.eos_token_id])
    expected = F.cross_entropy(theirs(bare)(ids[None, :-1]).logits[0], ids[1:]).item()
    result = evaluate(bare, tmp_path / "a.txt")
    assert (result.loss, result.tokens) == (pytest.approx(expected, abs=1e-4), len(ids) - 1)


def test_each_chat_begins_with_one_bos_in_training_and_at_inference(bare, tmp_path):
    data = save(tmp_path / "a.jsonl", [{"prompt": "a", "output": "the"}] * 12)
    shown = show(data, {"init": bare})
    assert shown.texts[0] == "<s>User:\na\n\nAssistant:\n[[the<|im_end|>]]"
    train(tiny(tmp_path / "run", data, from_base(bare)))
    prompt = generator_of(load(tmp_path / "run")).chat_prompt([user("a")])
    assert shown.ids[0][: len(prompt)] == prompt
    assert show(data, {"init": save_tiny(tmp_path / "own")}).texts[0].count("<s>") == 1


def test_tokens_that_only_the_config_lists_have_the_ids_of_transformers(tmp_path):
    base = save_tiny(tmp_path / "base")
    backend, config = (json.loads((base / name).read_text()) for name in ("tokenizer.json", "tokenizer_config.json"))
    moved = backend["added_tokens"][-2:]
    del backend["added_tokens"][-2:]
    config["added_tokens_decoder"] = {str(token.pop("id")): token for token in reversed(moved)}
    (base / "tokenizer.json").write_text(json.dumps(backend))
    (base / "tokenizer_config.json").write_text(json.dumps(config))
    messages = [user("a"), assistant("the")]
    expected = transformers.AutoTokenizer.from_pretrained(base).apply_chat_template(messages)["input_ids"]
    assert show(save(tmp_path / "a.jsonl", [{"messages": messages}]), {"init": base}).ids == [expected]


def test_formatted_text_is_reported_and_a_switch_parses_it(tmp_path):
    base, text = save_tiny(tmp_path / "base"), "<s><|im_start|>user\nthe cat<|im_end|>"
    data, tokenizer = save(tmp_path / "a.jsonl", [{"text": text}] * 3 + TEXTS[:1]), open_tokenizer(str(base))
    plain = show(data, {"init": base})
    assert plain.count("spell special tokens.*parse-special-tokens") == 3
    assert not any(tokenizer.backend.token_to_id("<|im_start|>") in ids for ids in plain.ids)
    parsed = show(data, {"init": base, "tokenizer.parse_special_tokens": True})
    expected = transformers.AutoTokenizer.from_pretrained(base)(text, add_special_tokens=False).input_ids
    assert parsed.ids.count(expected) == 3 and not parsed.warnings  # It has one BOS and one EOS.


@pytest.mark.parametrize("kind", ["byte", "char", "bpe"])
def test_tokens_are_added_to_a_fitted_tokenizer(tmp_path, kind):
    data = save(tmp_path / "a.jsonl", [{"text": f"<|title|>{text}"} for text in sentences(40)])
    assert show(data, {"tokenizer.kind": kind}).count("Add them with --tokenizer.special-tokens") == 40
    changes = {
        "tokenizer.kind": kind,
        "tokenizer.special_tokens": ["<|title|>"],
        "tokenizer.parse_special_tokens": True,
    }
    train(tiny(tmp_path / "run", data, changes | {"train.steps": 4}))
    tokenizer = load(tmp_path / "run").tokenizer
    stored = Store.open(tmp_path / "run/data").tokens(0, "train")
    assert [stored[1]] == tokenizer.encode("<|title|>") == [tokenizer.vocab_size - 1]


def test_special_tokens_in_messages_are_reported_or_parsed(tmp_path):
    data = save(tmp_path / "a.jsonl", [{"prompt": "a", "output": f"b{END}c"}])
    plain, parsed = show(data), show(data, {"tokenizer.parse_special_tokens": True})
    assert (plain.ids[0].count(256), plain.count("spell special"), parsed.ids[0].count(256)) == (1, 1, 2)


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("tied", [False, True])
def test_added_tokens_grow_a_pretrained_model_and_train(tmp_path, rank, tied):
    size = open_tokenizer(str(save_tiny(tmp_path / "probe"))).vocab_size
    base = save_tiny(tmp_path / "base", vocab_size=size, tie_word_embeddings=tied)
    data = save(tmp_path / "a.jsonl", [{"prompt": "<ask>a", "output": "<yes>"}] * 12)
    changes = from_base(base) | {"lora.rank": rank, "optimizer.lr": 0.1, "train.steps": 20, "model.dropout": 0.0}
    changes |= {"tokenizer.special_tokens": ["<ask>", "<yes>"], "tokenizer.parse_special_tokens": True}
    context = train(tiny(tmp_path / "run", data, changes))
    train(tiny(tmp_path / "broken", data, changes | {"stop_at": 5}))
    train(tiny(tmp_path / "broken", data, changes | {"workers": 2 if rank and tied else 1}))
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "run")

    model = load(tmp_path / "run")
    assert model.chat([user("<ask>a")], temperature=0, max_tokens=1) == "<yes>"
    before, after = load_artifact(base, "training").model.embed_tokens.weight, model.model.embed_tokens.weight
    assert len(after) == size + 2 and (after[size] - before.mean(dim=0)).abs().max() > 0.05
    assert torch.equal(after[:size], before) == bool(rank)
    ids = torch.tensor([[5, size, 7, size + 1]])
    torch.testing.assert_close(model.model(ids)[0], context.model.eval()(ids)[0], atol=1e-3, rtol=1e-3)

    export(tmp_path / "run", tmp_path / "out", adapter=bool(rank))
    exported = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out") if rank else theirs(tmp_path / "out")
    torch.testing.assert_close(model.model(ids)[0], exported(ids).logits, atol=1e-3, rtol=1e-3)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").convert_tokens_to_ids("<yes>") == size + 1


def test_a_resume_refuses_other_special_tokens(tmp_path, corpus):
    train(tiny(tmp_path, corpus, {"stop_at": 2}))
    with pytest.raises(InputError, match=r"special_tokens|vocab_size"):
        train(tiny(tmp_path, corpus, {"tokenizer.special_tokens": ["<new>"]}))


@pytest.mark.parametrize("kind", ["char", "bpe"])
def test_a_tokenizer_exported_as_qwen2_keeps_its_ids(tmp_path, corpus, kind):
    changes = {"tokenizer.kind": kind, "model.qk_norm": False, "model.qkv_bias": True, "train.steps": 4}
    tokenizer = train(tiny(tmp_path / "run", corpus, changes)).tokenizer
    export(tmp_path / "run", tmp_path / "out")
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert exported("the red cat").input_ids == tokenizer.encode("the red cat")
    assert exported.decode(tokenizer.encode("the red cat")) == "the red cat"
