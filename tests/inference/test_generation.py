import pytest
import torch
from helpers import random_model, sentences
from hypothesis import given
from hypothesis import strategies as st

from tokenloom import InputError, TextModel
from tokenloom.inference.text.decoders import CachedDecoder
from tokenloom.inference.text.detokenize import Detokenizer
from tokenloom.inference.text.sampling import Sampling
from tokenloom.text.fit import byte_tokenizer, fit_bpe, fit_chars

CHARS = fit_chars(sentences(50))
BYTES = byte_tokenizer()
BPE = fit_bpe(["春眠不觉晓 🙂 the cat"] * 3, 270)


def writer(kind, context=16, tokenizer=CHARS):
    return TextModel(random_model(kind, context=context, vocab_size=tokenizer.vocab_size), tokenizer, context)


def recorded(model, prompts, **options):
    """The logits that a sampler is shown, by row, while it writes a fixed run of letters."""
    rows = {}

    def sampler(logits, generator):
        seen = rows.setdefault(generator, [])
        seen.append(logits[: CHARS.eot_id])
        return len(seen) * 7 % CHARS.eot_id

    texts = model.generate(prompts, sampler=sampler, **options)
    return texts, [torch.stack(seen) for seen in rows.values()]


def script(text, tokenizer=CHARS):
    tokens = iter([*tokenizer.encode(text), tokenizer.eot_id])
    return lambda logits, generator: next(tokens)


@pytest.mark.parametrize("kind", ["gpt", "lstm"])
@pytest.mark.parametrize("context", [8, 64])
def test_a_prompt_gets_the_same_logits_alone_and_in_a_batch(kind, context):
    model, prompts = writer(kind, context), ["a", "the cat", "a red dog hides"]
    _, together = recorded(model, prompts, max_tokens=24)
    for prompt, logits in zip(prompts, together, strict=True):
        torch.testing.assert_close(recorded(model, [prompt], max_tokens=24)[1][0], logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["gpt", "lstm"])
@pytest.mark.parametrize("prompt", ["a", "the cat", "a red dog hides"])
@pytest.mark.parametrize("context", [1, 8])
@torch.no_grad()
def test_past_the_context_a_gpt_restarts_from_its_last_half_and_an_lstm_goes_on(kind, prompt, context):
    model = writer(kind, context)
    (text,), (seen,) = recorded(model, [prompt], max_tokens=24)
    assert len(text) == 24
    window = CHARS.encode(prompt)[-context if kind == "gpt" else 0 :]
    for logits, token in zip(seen, CHARS.encode(text), strict=True):
        expected = model.model(torch.tensor([window]))[0][0, -1, : CHARS.eot_id]
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
        if kind == "gpt" and len(window) == context:
            window = window[context - context // 2 :]
        window = [*window, token]


@pytest.mark.parametrize("kind", ["gpt", "lstm"])
def test_a_seed_fixes_the_text_also_when_other_rows_end_first(kind):
    model, prompts, options = writer(kind), ["a", "the cat", "a", ""], {"temperature": 3.0, "stop": "e"}
    texts = model.generate(prompts, seed=1, **options)
    assert len(set(map(len, texts))) > 1 and texts[0] != texts[2]
    assert [texts[i] for i in (0, 1, 3)] == [model.generate(prompts[i], seed=1, **options) for i in (0, 1, 3)]
    assert texts != model.generate(prompts, seed=2, **options)
    assert "<|" not in "".join(model.generate(["a"] * 20, temperature=50.0, seed=0))


@pytest.mark.parametrize("tokenizer", [BYTES, BPE])
def test_streaming_never_splits_a_character(tokenizer):
    text = "春眠不觉晓 🙂👍🏽 é"
    pieces = list(writer("gpt", tokenizer=tokenizer).stream("春", sampler=script(text, tokenizer)))
    assert "".join(pieces) == text and len(pieces) > 3


@given(st.lists(st.integers(0, 255)))
def test_streamed_pieces_join_to_the_whole_decode_of_any_bytes(ids):
    stream = Detokenizer(BYTES, BYTES.encode("🙂春"), ())
    assert "".join(map(stream.push, ids)) + stream.flush() == BYTES.decode(ids)


@pytest.mark.parametrize(
    ("stop", "expected"), [("cat s", "the "), (["dog", "sees"], "the cat "), ("dog.x", "the cat sees a dog.")]
)
def test_nothing_of_a_stop_string_is_streamed(stop, expected):
    assert "".join(writer("gpt").stream("a", stop=stop, sampler=script("the cat sees a dog."))) == expected


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(0), [0, 1, 0, 0]),
        (Sampling(1), [0.15, 0.5, 0.05, 0.3]),
        (Sampling(0.5), [0.062, 0.685, 0.007, 0.247]),
        (Sampling(1, top_k=2), [0, 0.625, 0, 0.375]),
        (Sampling(1, top_k=99), [0.15, 0.5, 0.05, 0.3]),
        (Sampling(1, top_p=0.85), [0.158, 0.526, 0, 0.316]),
        (Sampling(1, top_p=0.01), [0, 1, 0, 0]),
        (Sampling(1, top_p=1), [0.15, 0.5, 0.05, 0.3]),
        (Sampling(0.5, top_p=0.85), [0, 0.735, 0, 0.265]),  # The temperature comes first,
        (Sampling(1, top_k=3, top_p=0.82), [0, 0.625, 0, 0.375]),  # and top-p is a share of what top-k left.
    ],
)
def test_sampling_frequencies(sampling, expected):
    logits, generator = torch.tensor([0.15, 0.5, 0.05, 0.3]).log(), torch.Generator().manual_seed(0)
    counts = torch.tensor([sampling(logits, generator) for _ in range(3000)]).bincount(minlength=4) / 3000
    assert counts.tolist() == pytest.approx(expected, abs=0.03)
    assert (counts == 0).tolist() == [share == 0 for share in expected]


@pytest.mark.parametrize("sampling", [Sampling(1), Sampling(1e-5), Sampling(50, top_p=1), Sampling(1, top_k=4)])
def test_huge_logits_do_not_overflow_and_masked_tokens_are_never_drawn(sampling):
    logits, generator = torch.tensor([-torch.inf, 1e4, -torch.inf, 1e4, -torch.inf]), torch.Generator().manual_seed(0)
    assert {sampling(logits, generator) for _ in range(100)} == {1, 3}


@pytest.mark.parametrize("kind", ["gpt", "lstm"])
@pytest.mark.parametrize("room", [2, 20], ids=["same state", "larger state"])
@torch.no_grad()
def test_rows_that_join_or_leave_change_no_other(kind, room):
    model = random_model(kind, context=32)
    decoder = CachedDecoder(model, model, torch.device("cpu"))
    decoder.add([[1, 2, 3], [4], [5, 6]], 6, keep=False)
    decoder.advance({0: 7, 1: 8, 2: 9})
    decoder.add([[10, 11]], room, keep=True)
    decoder.advance({1: 12, 2: 13, 3: 14})
    expected = [model(torch.tensor([row]))[0][0, -1] for row in ([4, 8, 12], [5, 6, 9, 13], [10, 11, 14])]
    torch.testing.assert_close(decoder.logits, torch.stack(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["gpt", "lstm"])
@torch.no_grad()
def test_a_prompt_that_departs_from_the_last_keeps_nothing_of_its_end(kind):
    model = random_model(kind)
    decoder = CachedDecoder(model, model, torch.device("cpu"))
    for prompt in ([1, 2, 3, 4], [1, 2, 5, 6, 7], [1, 2], [1, 2, 8]):
        decoder.add([prompt], 2, keep=False)
        torch.testing.assert_close(decoder.logits, model(torch.tensor([prompt]))[0][:, -1], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("the 猫 é", {}, "'猫', 'é'"),
        ("a\udcff", {}, "not valid Unicode"),
        ("a", {"temperature": -1}, "temperature"),
        ("a", {"top_p": 0}, "top_p"),
        ("a", {"top_k": 0}, "top_k"),
        ("a", {"max_tokens": -1}, "max_tokens"),
        ("a", {"stop": ""}, "cannot be empty"),
    ],
)
def test_bad_requests_are_refused(prompt, options, message):
    with pytest.raises(InputError, match=message):
        writer("gpt").generate(prompt, **options)
