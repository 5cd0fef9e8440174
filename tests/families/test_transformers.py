"""Models of other architectures than our own, which transformers builds."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from helpers import outcome, tiny
from pretrained import from_base, greedy, save_tiny, theirs, write_records

from tokenloom import InputError, evaluate, export, load, train
from tokenloom.models.losses import token_losses
from tokenloom.storage import hub

PADDED = {"pad_token_id": 0, "bos_token_id": 1}
FAMILIES = {
    "gpt2": {},
    "gemma3_text": {"head_dim": 8, "sliding_window": 5, "final_logit_softcapping": 3.0},
    "mistral": {"sliding_window": 5},
    "phi3": PADDED,
    "smollm3": PADDED | {"no_rope_layer_interval": 2},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mamba": {"state_size": 4},
    "llama": {"attention_bias": True, "hidden_act": "gelu"},  # Our own Llama has neither.
}
BRIEF = {"train.steps": 3, "schedule.warmup_steps": 0, "optimizer.lr": 0.01, "model.context": 16}
IDS = torch.arange(80).view(2, 40) * 7 % 300


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    return lambda name: folder / name if (folder / name).exists() else save_tiny(folder / name, name, **FAMILIES[name])


@torch.no_grad()
def gap(ours, other):
    return float((ours.model(IDS)[0] - other(IDS).logits).abs().max())


def tuned(out, base, data, changes=None):
    train(tiny(out, data, from_base(base) | BRIEF | (changes or {})))
    return out


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_and_greedy_text_are_those_of_transformers(saved, name):
    ours, other = load(saved(name)), theirs(saved(name))
    assert gap(ours, other) < 1e-4 and ours.model._has_separate_head and ours.model._has_cache
    tokenizer, prompts = transformers.PreTrainedTokenizerFast.from_pretrained(saved(name)), ["the cat", "a dog sees a"]
    assert ours.generate(prompts, max_tokens=12, temperature=0) == [greedy(other, tokenizer, p, 12) for p in prompts]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_fine_tune_resumes_exactly_and_loads_in_transformers(saved, corpus, tmp_path, name):
    whole = tuned(tmp_path / "whole", saved(name), corpus)
    tuned(tmp_path / "parts", saved(name), corpus, {"stop_at": 1})
    assert outcome(tuned(tmp_path / "parts", saved(name), corpus)) == outcome(whole)
    export(whole, tmp_path / "out")
    assert gap(load(whole), theirs(tmp_path / "out")) < 1e-4 < 1e-2 < gap(load(whole), theirs(saved(name)))
    tokenizers = (transformers.AutoTokenizer.from_pretrained(tmp_path / "out"), load(whole).tokenizer)
    assert tokenizers[0](" the  cat.", add_special_tokens=False).input_ids == tokenizers[1].encode(" the  cat.")


@pytest.mark.parametrize("name", FAMILIES)
def test_an_adapter_loads_in_peft(saved, corpus, tmp_path, name):
    context = train(tiny(tmp_path / "run", corpus, from_base(saved(name)) | BRIEF | {"lora.rank": 2}))
    export(tmp_path / "run", tmp_path / "adapter", adapter=True)
    adapted = peft.PeftModel.from_pretrained(theirs(saved(name)), tmp_path / "adapter").eval()
    context.model.eval()
    assert max(gap(context, adapted), gap(load(tmp_path / "run"), adapted)) < 1e-3
    assert gap(context, theirs(saved(name))) > 1e-2


@pytest.mark.parametrize("lora", [0, 2])
@pytest.mark.parametrize("name", [pytest.param(n, marks=[] if n == "mixtral" else pytest.mark.slow) for n in FAMILIES])
def test_two_workers_give_the_bytes_of_one(saved, corpus, tmp_path, name, lora):
    runs = [tuned(tmp_path / str(n), saved(name), corpus, {"workers": n, "lora.rank": lora}) for n in (1, 2)]
    assert outcome(runs[0]) == outcome(runs[1])


@pytest.mark.parametrize("name", ["gemma3_text", "phi3"], ids=["tied and scaled", "untied"])
@pytest.mark.parametrize("lora", [0, 2])
def test_added_tokens_train_and_are_exported(saved, tmp_path, name, lora):
    records = [{"text": f"the <|new|> cat {n}"} for n in range(60)]
    added = {"tokenizer.special_tokens": [f"<|{n}|>" for n in ["new", *range(30)]], "lora.rank": lora}
    changes = from_base(saved(name)) | BRIEF | added | {"tokenizer.parse_special_tokens": True}
    context = train(tiny(tmp_path / "run", write_records(tmp_path / "a.jsonl", records), changes))
    export(tmp_path / "run", tmp_path / "out")
    ids, other = torch.tensor([context.tokenizer.encode("the <|new|> cat<|29|>")]), theirs(tmp_path / "out")
    assert other.config.vocab_size == context.tokenizer.vocab_size > 320
    assert torch.allclose(context.model.eval()(ids)[0], other(ids).logits, atol=1e-3)


def test_sft_dpo_chat_and_eval(saved, tmp_path, command):
    pairs = [
        {"instruction": f"cat {n}", "output": "a dog.", "chosen": "a dog.", "rejected": "the tree"} for n in range(40)
    ]
    data, changes = write_records(tmp_path / "a.jsonl", pairs), {"model.context": 64, "train.steps": 20}
    sft = tuned(tmp_path / "sft", saved("mistral"), data, changes | {"data.kind": "chat", "train.recompute": True})
    assert load(sft).chat([{"role": "user", "content": "cat 7"}], temperature=0, max_tokens=9) == "a dog."
    assert evaluate(sft).loss < 0.5
    dpo = tuned(tmp_path / "dpo", sft, data, {"model.context": 64, "lora.rank": 2, "model.dropout": 0.0})
    assert (
        outcome(dpo)[2][0]["reward_margin"] == pytest.approx(0, abs=1e-5) and outcome(dpo)[2][-1]["reward_margin"] > 0
    )
    assert json.loads(command("inspect", dpo, "--json")[1])["model"]["kind"] == "transformers"


def test_text_has_the_bases_window_after_a_run_on_short_chats(saved, corpus, tmp_path):
    chats = write_records(tmp_path / "a.jsonl", [{"instruction": f"cat {n}", "output": "a"} for n in range(20)])
    sft = tuned(tmp_path / "sft", saved("gpt2"), chats, {"model.context": None})
    export(sft, tmp_path / "out")
    assert evaluate(sft, corpus) == evaluate(tmp_path / "out", corpus)
    assert train(tiny(tmp_path / "text", corpus, from_base(sft) | {"stop_at": 1})).config.model.context == 128


def test_training_has_no_noise_by_default(tmp_path):
    network = load(save_tiny(tmp_path, "mixtral", router_jitter_noise=0.3, attention_dropout=0.5)).model
    assert torch.equal(network.train()(IDS)[0], network.eval()(IDS)[0])


def test_an_export_keeps_the_settings_of_the_published_model(saved, corpus, tmp_path, caplog):
    base = shutil.copytree(saved("gpt2"), tmp_path / "base")
    transformers.AutoTokenizer.from_pretrained(base, pad_token="<|im_start|>", padding_side="left").save_pretrained(
        base
    )
    transformers.GenerationConfig(do_sample=True, top_p=0.9).save_pretrained(base)
    second = tuned(tmp_path / "second", tuned(tmp_path / "first", base, corpus), corpus)
    export(second, tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (tokenizer.pad_token, tokenizer.padding_side) == ("<|im_start|>", "left")
    assert theirs(tmp_path / "out").generation_config.top_p == 0.9

    (base / "tokenizer.json").unlink()
    with pytest.raises(InputError, match=r"has no tokenizer\.json"):
        tuned(tmp_path / "refused", base, corpus)
    shutil.rmtree(base)
    export(second, tmp_path / "bare")
    assert "The export lacks the pad token" in caplog.text


def test_the_card_of_an_adapter_with_added_tokens_runs(saved, corpus, tmp_path, monkeypatch):
    added = {"lora.rank": 2, "tokenizer.special_tokens": [f"<|{n}|>" for n in range(30)]}
    export(tuned(tmp_path / "run", saved("mistral"), corpus, added), tmp_path / "adapter", adapter=True)
    monkeypatch.chdir(tmp_path)
    code, printed = (tmp_path / "adapter/README.md").read_text().split("```python")[1].split("```")[0], []
    exec(code.replace('time")', 'time", max_new_tokens=2)'), {"print": printed.append})
    assert printed[0][0]["generated_text"].startswith("Once upon a time")


def test_sequences_join_and_leave_a_batch_with_their_own_caches(saved):
    model, prompts = load(saved("mistral")), [[5, 6, 7], [8, 9], [10]]
    generator = model._generator
    rows = [generator.generations([ids], count, 0)[0] for ids, count in zip(prompts, (2, 9, 5), strict=True)]
    batcher, texts = generator.new_batcher(), dict.fromkeys(rows, "")
    batcher.add(rows[:2])
    for step in range(9):
        for row, piece in batcher.step():
            texts[row] += piece
        if step == 3:
            batcher.add(rows[2:])
    alone = [generator.complete(generator.generations([row.prompt], row.max_tokens, 0))[0] for row in rows]
    assert list(texts.values()) == alone


def test_the_loss_in_chunks_has_the_gradient_of_the_models_own(saved, monkeypatch):
    monkeypatch.setattr("tokenloom.models.losses.MAX_LOGITS", {"cpu": 320 * 7})
    ours, other = load(saved("gemma3_text")).model, theirs(saved("gemma3_text"))
    token_losses(ours, IDS[:, :-1], IDS[:, 1:], {}).mean().backward()
    other(IDS, labels=IDS).loss.backward()
    for mine, own in zip(ours.parameters(), other.parameters(), strict=True):
        assert torch.allclose(mine.grad, own.grad, atol=1e-5)


def test_an_architecture_that_cannot_keep_the_promises_is_refused_by_name(saved, corpus, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="'bert', as this model configures it, is not causal"):
        load(save_tiny(tmp_path / "bert", "bert"))
    norm = transformers.models.mistral.modeling_mistral.MistralRMSNorm
    forward = norm.forward

    def counting(self, x):
        self.register_buffer("seen", getattr(self, "seen", 0) + x.detach().mean() * self.training, persistent=False)
        return forward(self, x)

    monkeypatch.setattr(norm, "forward", counting)
    with pytest.raises(InputError, match="'mistral' keeps statistics of its batches"):
        tuned(tmp_path / "run", saved("mistral"), corpus)


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"model.context": 129}, "at most 128 tokens"),
        ({"lora.rank": 2, "lora.targets": ["c_atn"]}, "Did you mean c_attn"),
        ({"init": None, "model.kind": "transformers"}, "from the model of --init"),
    ],
    ids=str,
)
def test_settings_that_do_not_fit_are_refused(saved, corpus, tmp_path, changes, problem):
    with pytest.raises(InputError, match=problem):
        tuned(tmp_path / "run", saved("gpt2"), corpus, changes)


@pytest.mark.slow
def test_the_real_gpt2(corpus, tmp_path):
    name, prompt = "openai-community/gpt2", "In 1969, the capital of France was"
    try:
        hub.fetch_file(name, "model.safetensors")
    except InputError as error:
        pytest.skip(str(error))
    ours, other, tokenizer = load(name), theirs(name), transformers.AutoTokenizer.from_pretrained(name)
    assert gap(ours, other) < 1e-3
    assert ours.generate(prompt, max_tokens=20, temperature=0) == greedy(other, tokenizer, prompt, 20)
    for lora in (0, 4):
        changes = {"lora.rank": lora, "optimizer.lr": 1e-4, "train.steps": 2}
        runs = [tuned(tmp_path / f"{lora}-{n}", name, corpus, changes | {"workers": n}) for n in (1, 2)]
        assert outcome(runs[0]) == outcome(runs[1])
        export(runs[0], out := tmp_path / f"out-{lora}", adapter=bool(lora))
        exported = peft.AutoPeftModelForCausalLM.from_pretrained(out).eval() if lora else theirs(out)
        assert gap(load(runs[0]), exported) < 5e-3
        assert transformers.AutoTokenizer.from_pretrained(out)(prompt).input_ids == tokenizer(prompt).input_ids
