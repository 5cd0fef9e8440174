"""Whatever is sampled under the mask is a chunk, within its budget and its greatest step."""

import itertools
import math
import pickle

import numpy as np
import pytest
import torch
from actions.oracle import DELTA, HORIZON, SPACES, VECTOR, at_rest, fitted, sample, steps, walk

from tokenloom.actions.space import arms_of
from tokenloom.core.errors import InputError

OFFSET, EOS = 10, 2


def grammar_of(codec, rows, **options):
    return codec.grammar(rows, previous_first_order=context_of(codec).get("previous_first_order"), **options)


def context_of(codec):
    (space,) = codec.spaces
    return at_rest(space, walk(space, 1)[0])


def largest_steps(codec, chunks):
    return np.max([steps(codec.spaces[0], chunk, context_of(codec).get("current_state")) for chunk in chunks], 0)


@pytest.mark.parametrize("name", SPACES)
def test_a_thousand_samples_decode_within_the_budget_and_the_step(name):
    codec = fitted(SPACES[name])
    batch = sample(grammar_of(codec, 1000, max_tokens=18, max_step=0.1))
    chunks = codec.decode(batch, **context_of(codec))
    assert max(map(len, batch)) == 18
    assert np.shape(chunks) == (1000, HORIZON, SPACES[name].width)
    assert 0.05 < largest_steps(codec, chunks[:200]).max() <= 0.1 + 1e-9


@pytest.mark.parametrize("frames", [1, HORIZON, 30])
@pytest.mark.parametrize("name", SPACES)
def test_no_limit_and_the_tightest_limits_leave_a_way_to_finish(name, frames):
    codec, fewest = fitted(SPACES[name]), len(arms_of(SPACES[name])) * -(-frames // HORIZON)
    for options in ({}, {"max_step": math.inf}, {"max_tokens": fewest}, {"max_tokens": fewest + 1}, {"max_step": 0}):
        batch = sample(grammar_of(codec, 20, frames=frames, **options))
        chunks = codec.decode(batch, frames=frames, **context_of(codec))
        assert np.isfinite(chunks).all()
        assert max(map(len, batch)) <= options.get("max_tokens", codec.max_tokens(frames))
    assert largest_steps(codec, chunks).max() < 1e-9
    with pytest.raises(InputError, match=f"at least {fewest}"):
        grammar_of(codec, 1, frames=frames, max_tokens=fewest - 1)


@pytest.mark.parametrize("frames", [1, 3, HORIZON])
@pytest.mark.parametrize("rate", [3, 7.5, 50])
def test_max_step_is_for_a_frame_of_the_data_and_for_each_column(rate, frames):
    codec, limits = fitted(VECTOR, rate), np.array([0.1, 0.0, 0.3])
    chunks = codec.decode(
        sample(codec.grammar(100, frames=frames, max_step=limits)), frames=frames, **context_of(codec)
    )
    largest = largest_steps(codec, chunks)
    assert (largest <= limits + 1e-9).all()
    assert largest[0] >= limits[0] / 2


def test_a_step_that_is_already_too_large_never_grows():
    codec, previous = fitted(DELTA.with_order(2)), np.array([1.0, -1.0, 0.0])
    batch = sample(codec.grammar(200, max_step=0.1, max_tokens=20, previous_first_order=previous))
    largest = np.abs(codec.decode(batch, previous_first_order=previous)).max((0, 1))
    assert (largest <= [1, 1, 0.1]).all()


@pytest.mark.parametrize("name", SPACES)
def test_the_mask_allows_what_the_decoder_takes_and_nothing_else(name):
    codec = fitted(SPACES[name])
    options = {"frames": 2, "max_step": math.inf}
    (ids,), grammar = sample(grammar_of(codec, 1, **options)), grammar_of(codec, 1, **options)
    for place, token in enumerate(ids):
        taken = []
        for other in range(codec.vocab_size):
            with pytest.raises(InputError) as refusal:  # The id -1 shows how far decoding got.
                codec.decode([*ids[:place], other, -1], frames=2, **context_of(codec))
            taken.append(f"token {place + 1}," in str(refusal.value))
        assert grammar.mask()[0].tolist() == taken
        grammar.advance([token])
    assert grammar.mask()[0].nonzero()[0].tolist() == [0]


@pytest.mark.parametrize("size", [0, 0.03, 50])
@pytest.mark.parametrize("name", SPACES)
def test_what_encode_gives_passes_with_no_token_to_spare(name, size):
    codec = fitted(SPACES[name])
    ids = codec.encode(walk(SPACES[name], HORIZON, 4, size), **context_of(codec))
    grammar = grammar_of(codec, 1, max_tokens=len(ids), max_step=math.inf)
    for token in ids:
        assert grammar.mask()[0, token]
        grammar.advance([token])
    assert grammar.done.all()


@pytest.mark.parametrize("name", SPACES)
def test_true_motion_passes_a_max_step_that_allows_for_rounding(name):
    space, codec = SPACES[name], fitted(SPACES[name])
    for seed in range(10):
        state, *_ = actions = walk(space, HORIZON + 1, seed, 0.1)
        limits = steps(space, actions[1:], state)
        for c in (c for c in space.components if not c.levels):
            own = limits[list(c.columns)]
            limits[list(c.columns)] = own * 3**0.5 + 3 * c.tolerance if c.format else own + 2 * c.tolerance
        grammar = grammar_of(codec, 1, max_step=limits)
        for token in codec.encode(actions[1:], **at_rest(space, state)):
            grammar.advance([token])
        assert grammar.done.all()


def test_a_refused_token_moves_no_row():
    grammar = fitted(DELTA).grammar(2)
    before = grammar.mask()
    with pytest.raises(InputError, match="Chunk 1: token 0"):
        grammar.advance([3, 16])
    np.testing.assert_array_equal(grammar.mask(), before)
    assert grammar.tokens == [[], []]


@pytest.fixture(scope="module")
def model():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    shape = {"n_layer": 1, "n_embd": 16, "n_head": 2, "n_positions": 64, "initializer_range": 0.3}
    return GPT2LMHeadModel(GPT2Config(vocab_size=150, bos_token_id=1, eos_token_id=EOS, pad_token_id=0, **shape)).eval()


@pytest.mark.parametrize(("sampled", "beams", "budget"), [*itertools.product((False, True), (1, 3), (2, 20))])
def test_generate_writes_chunks_and_then_ends(model, sampled, beams, budget):
    codec, prompts = fitted(SPACES["dual"]), torch.tensor([[1, 5, 40], [1, 7, 9]])
    copies, previous = 3 if sampled or beams > 1 else 1, np.zeros((2, 14))
    previous[1, 0] = 0.08
    processor = codec.logits_processor(
        offset=OFFSET, prompt_length=3, eos_token_id=EOS, max_tokens=budget, max_step=0.1, previous_first_order=previous
    )
    torch.manual_seed(1)
    options = {"do_sample": sampled, "num_beams": beams, "num_return_sequences": copies, "max_new_tokens": 30}
    sequences = model.generate(prompts, attention_mask=prompts > 0, logits_processor=[processor], **options)
    batch = processor.chunks(sequences)
    assert len(batch) == 2 * copies
    for row, ids in zip(sequences.tolist(), batch, strict=True):
        assert len(ids) <= budget
        assert row[3 : 4 + len(ids)] == [*(token + OFFSET for token in ids), EOS]
    chunks = codec.decode(batch, **context_of(codec) | {"previous_first_order": previous.repeat(copies, 0)})
    assert largest_steps(codec, chunks).max() <= 0.1 + 1e-9
    with pytest.raises(InputError, match="max_new_tokens"):
        processor.chunks(sequences[:, :4])


def test_a_pickled_processor_gives_the_same_masks():
    options = {"max_tokens": 9, "previous_first_order": torch.full((2, 14), 0.05)}
    processor = fitted(SPACES["dual"]).logits_processor(offset=OFFSET, prompt_length=1, eos_token_id=EOS, **options)
    inputs = np.ones((4, 1), int), np.zeros((4, 150))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(processor))(*inputs), processor(*inputs))


def test_the_processor_refuses_ids_that_clash_or_do_not_fit():
    with pytest.raises(InputError, match="among the codec's ids"):
        fitted(DELTA).logits_processor(offset=OFFSET, prompt_length=1, eos_token_id=OFFSET)
    processor = fitted(DELTA).logits_processor(offset=OFFSET, prompt_length=1, eos_token_id=EOS)
    with pytest.raises(InputError, match="only 137"):
        processor(np.ones((1, 1), int), np.zeros((1, 137)))
