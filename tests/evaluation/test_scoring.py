"""Log-probabilities, penalties and min-p, against plain forward passes and transformers' own processors."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from helpers import random_model
from pretrained import save_tiny
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tokenloom import InputError, TextModel, load
from tokenloom.inference.text.detokenize import bytes_of_token
from tokenloom.inference.text.sampling import Sampling
from tokenloom.text.fit import byte_tokenizer, fit_bpe
from tokenloom.text.tokenizer import JsonTokenizer, encode_continuation

CONTEXT = 32


class Stateless(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, ids, state=None):
        return self.network(ids)[0], None


def text_model(kind):
    network = random_model("gpt" if kind == "own" else kind, vocab_size=260, context=CONTEXT)
    return TextModel(Stateless(network) if kind == "own" else network, byte_tokenizer(), CONTEXT)


@torch.no_grad()
def plain_logprobs(model, ids):
    """Of each token but the first."""
    logprobs = model.model(torch.tensor([ids[:-1]]))[0][0].log_softmax(-1)
    return logprobs[range(len(ids) - 1), ids[1:]].numpy()


@pytest.mark.parametrize("kind", ["gpt", "lstm", "own"])
def test_a_batch_of_scores_equals_a_plain_pass_over_each(kind):
    model = text_model(kind)
    pairs = [("the cat", " sat"), ("the cat", " sax"), ("a", " long way home"), ("猫", "が😀"), ("the ca", "ts sit")]
    expected = [plain_logprobs(model, list((a + b).encode()))[-len(b.encode()) :].sum() for a, b in pairs]
    assert model.score(*zip(*pairs, strict=True)) == pytest.approx(expected, abs=1e-4)
    assert model.score("the cat", [" sat", ""]) == pytest.approx([expected[0], 0], abs=1e-4)
    assert model.score("", "ab") == pytest.approx(plain_logprobs(model, [256, 97, 98]).sum(), abs=1e-4)
    with pytest.raises(InputError, match="2 prompts for 1 continuations"):
        model.score(["a", "b"], ["c"])


def test_a_model_of_transformers_scores_as_it_does_there(tmp_path):
    save_tiny(tmp_path, "mistral")
    model, theirs = load(tmp_path), transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    ids, start = tokenizer("the cat sees a dog").input_ids, len(tokenizer("the cat").input_ids)
    labels = torch.tensor([[-100] * start + ids[start:]])
    expected = -theirs(torch.tensor([ids]), labels=labels).loss.item() * (len(ids) - start)
    assert model.score(["the cat", "a"], [" sees a dog", " red tree"])[0] == pytest.approx(expected, abs=1e-4)


def test_past_the_context_a_prompt_is_truncated_and_a_continuation_is_scored_whole(caplog):
    model, text = text_model("gpt"), bytes(range(33, 113)).decode()
    ids = list(text.encode())
    assert model.score(text[:-3], text[-3:]) == pytest.approx(plain_logprobs(model, ids[-33:])[-3:].sum(), abs=1e-4)
    assert "of up to 79 tokens, are truncated" in caplog.text
    pieces = [plain_logprobs(model, ids[:33])[1:], *(plain_logprobs(model, ids[n : n + 33])[16:] for n in (16, 32))]
    expected = np.concatenate([*pieces, plain_logprobs(model, ids[-33:])[-15:]])
    assert len(expected) == 78 and model.score(text[:2], text[2:]) == pytest.approx(expected.sum(), abs=1e-3)


def test_a_continuation_follows_the_prompts_own_tokens():
    merging = fit_bpe(["hello hello hello"], 300)
    assert encode_continuation(merging, "hel", "lo") == (merging.encode("hel"), merging.encode("lo"))
    vocab = {"</s>": 0, "▁": 1, "a": 2, "b": 3, "<0xE4>": 4}
    backend = Tokenizer(models.BPE(vocab, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    spacing = JsonTokenizer(backend, 0)
    assert encode_continuation(spacing, "a", "b") == ([1, 2], [3])
    assert [bytes_of_token(spacing, token) for token in (1, 2, 4)] == [b" ", b"a", b"\xe4"]


@pytest.mark.parametrize("kind", ["gpt", "lstm"])
def test_generation_gives_its_ids_and_their_raw_log_probabilities(kind):
    model, options = text_model(kind), {"max_tokens": 12, "seed": 1, "temperature": 0.5, "repetition_penalty": 1.5}
    completions = model.complete(["abc", "de"], **options)
    assert [each.text for each in completions] == model.generate(["abc", "de"], **options)
    for prompt, each in zip((b"abc", b"de"), completions, strict=True):
        assert each.logprobs == pytest.approx(plain_logprobs(model, [*prompt, *each.ids])[-12:].tolist(), abs=1e-4)
    ended = model.complete("abc", logit_bias={256: 100})
    assert (ended.text, ended.ids, ended.finish_reason, len(ended.logprobs)) == ("", [256], "stop", 1)


@torch.no_grad()
def test_penalties_are_those_of_transformers_and_of_openai():
    model, seen = text_model("gpt"), []

    def greedy(logits, _):
        seen.append(logits.clone())
        return [97, 120, 120, 98][len(seen) - 1]

    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.7, "logit_bias": {5: -2}}
    model.generate("abc", max_tokens=4, sampler=greedy, **penalties)
    ids = torch.tensor([[97, 98, 99, 97, 120, 120]])
    expected = transformers.RepetitionPenaltyLogitsProcessor(1.3)(ids, model.model(ids)[0][:, -1])[0, :257]
    expected[[97, 120, 5]] -= torch.tensor([0.4 + 0.7, 0.8 + 0.7, 2])
    torch.testing.assert_close(seen[-1], expected, atol=1e-4, rtol=0)
    for wrong in ({"repetition_penalty": 0}, {"min_p": 2}, {"logit_bias": {257: 1}}, {"presence_penalty": 1e999}):
        with pytest.raises(InputError, match=next(iter(wrong))):
            model.generate("a", **wrong)


@pytest.mark.parametrize(("top_p", "kept"), [(None, {0, 2, 3}), (0.6, {0, 3}), (0.99, {0, 2, 3})])
def test_min_p_keeps_the_tokens_near_the_likeliest(top_p, kept):
    logits, sampling = torch.tensor([0.3, 0.05, 0.2, 0.4, 0.05]).log(), Sampling(top_p=top_p, min_p=0.4)
    on_host = [sampling(logits, torch.Generator().manual_seed(seed)) for seed in range(400)]
    on_device = sampling.choose(logits.expand(400, -1), [torch.Generator().manual_seed(seed) for seed in range(400)])
    assert set(on_host) == kept and on_device.tolist() == on_host
    assert Counter(on_host)[3] / 400 == pytest.approx(0.4 / logits[list(kept)].exp().sum().item(), abs=0.06)


def test_the_command_prints_ids_and_takes_the_penalties(command, finished_run):
    flags = ["--prompt", "the", "--max-tokens", 9, "--seed", 1, "--min-p", 0.1, "--repetition-penalty", 3, "--json"]
    printed = json.loads(command("generate", finished_run, *flags)[1])
    expected = load(finished_run).complete("the", max_tokens=9, seed=1, min_p=0.1, repetition_penalty=3)
    assert printed == vars(expected)
