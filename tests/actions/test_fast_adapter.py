"""`ChunkTokenizer`: FAST's interface, padding, id mappings, bounded sampling and saving."""

import pickle
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import ROOT
from transformers import GPT2Config, GPT2LMHeadModel

from tokenloom.actions import ChunkTokenizer
from tokenloom.core.errors import DamagedError, InputError
from tokenloom.storage.records import read_record, write_record

TOLERANCE, FRAMES, VOCAB_SIZE, MODEL_VOCAB_SIZE, EOS = 0.01, 8, 160, 200, 1
MAPPINGS = [(10, False), (MODEL_VOCAB_SIZE - 1 - 8, True)]


def motion(count, seed=0):
    """A joint far from zero, one that always starts near zero, a constant, a binary gripper, and two of padding."""
    rng = np.random.default_rng(seed)
    chunks = np.zeros((count, FRAMES, 6))
    chunks[..., :2] = rng.uniform(-0.06, 0.06, (count, FRAMES, 2)).cumsum(axis=1)
    chunks[..., 0] = (chunks[..., 0] + rng.uniform(0.2, 1.8, (count, 1))).clip(0.3, 1.7)
    chunks[..., 2] = 0.123
    chunks[..., 3] = np.where(np.arange(FRAMES) < rng.integers(1, 2 * FRAMES, (count, 1)), -1, 1)
    return chunks


DATA = motion(200)


@pytest.fixture(scope="module")
def tokenizer():
    return ChunkTokenizer.fit(list(DATA), tolerance=TOLERANCE, vocab_size=VOCAB_SIZE)


def within_data(chunks):
    """Whether chunks keep to the fitted range exactly, and to the first frames and the steps up to rounding."""
    in_range = (DATA.min(axis=(0, 1)) <= chunks) & (chunks <= DATA.max(axis=(0, 1)))
    firsts = np.abs(chunks[:, 0].clip(DATA[:, 0].min(axis=0), DATA[:, 0].max(axis=0)) - chunks[:, 0]) <= TOLERANCE
    steps = np.abs(np.diff(chunks, axis=1)) <= np.abs(np.diff(DATA, axis=1)).max(axis=(0, 1)) + 2 * TOLERANCE
    return in_range.all() and firsts.all() and steps.all()


def sample(tokenizer, seed, count=64, **options):
    """Chunks from random logits, with a random preference for some ids, which drives the motion to its limits."""
    rng = np.random.default_rng(seed)
    processor = tokenizer.logits_processor(prompt_length=0, eos_token_id=EOS, **options)
    ids, preference = np.zeros((count, 0), int), rng.normal(0, 3, (count, MODEL_VOCAB_SIZE))
    while not (ids == EOS).any(axis=1).all():
        scores = processor(ids, preference + rng.gumbel(size=preference.shape))
        assert np.isfinite(scores.max(axis=1)).all()
        ids = np.column_stack([ids, scores.argmax(axis=1)])
    assert ids.shape[1] <= options.get("max_tokens", np.inf) + 1
    return tokenizer.decode(ids, time_horizon=options.get("time_horizon"))


@pytest.mark.parametrize("scale", [1, 30])
def test_the_bound_holds_inside_and_outside_the_fitted_range(tokenizer, scale):
    chunks = scale * motion(20, seed=1)
    ids = tokenizer(chunks)
    assert all(type(token) is int and 0 <= token < VOCAB_SIZE for row in ids for token in row)
    assert np.abs(tokenizer.decode(ids, time_horizon=FRAMES, action_dim=6) - chunks).max() <= TOLERANCE
    assert tokenizer(chunks[0]) == ids[:1]


def test_each_dimension_may_have_its_own_tolerance():
    tolerances = np.array([0.002, 0.05, 0.01, 3])
    tokenizer = ChunkTokenizer.fit(DATA[:20, :, :4], tolerance=tolerances, vocab_size=64)
    assert (np.abs(tokenizer.decode(tokenizer(DATA)) - DATA[..., :4]) <= tolerances).all()


def test_padded_dimensions_cost_nothing_and_decode_as_zeros(tokenizer):
    ids = tokenizer(DATA)
    assert tokenizer.action_dim == 4 and tokenizer(DATA[..., :4]) == ids
    assert np.array_equal(tokenizer.decode(ids)[..., 2:], DATA[..., 2:])
    assert tokenizer.decode(ids, action_dim=32).shape == (200, FRAMES, 32)


def test_padded_frames_are_not_read_and_hold_the_last_real_one(tokenizer):
    lengths = torch.tensor([FRAMES, 3, 1])
    mask = torch.arange(FRAMES) < lengths[:, None]
    padded = torch.tensor(DATA[:3]).masked_fill(~mask[..., None], torch.nan)
    held = [
        chunk[np.arange(FRAMES).clip(max=length - 1)] for chunk, length in zip(DATA, lengths.tolist(), strict=False)
    ]
    assert tokenizer(padded, mask=mask) == tokenizer(padded, lengths=lengths) == tokenizer(held)
    assert padded[1, 3:].isnan().all()
    fitted = ChunkTokenizer.fit(padded, mask=mask, vocab_size=64)
    assert fitted(held) == ChunkTokenizer.fit(held, vocab_size=64)(held)


def test_ids_map_in_either_direction_and_rows_may_be_padded(tokenizer):
    (plain,) = tokenizer(DATA[0])
    expected = tokenizer.decode([plain])
    assert tokenizer.with_offset(10)(DATA[0]) == [[10 + token for token in plain]]
    descending = tokenizer.with_offset(257152 - 1 - 128, descending=True)
    (ids,) = descending(DATA[0])
    assert ids == [257152 - 1 - 128 - token for token in plain]
    for tail in ([], [EOS, 0, 0], [-100], [EOS, ids[0]]):
        assert np.array_equal(descending.decode(torch.tensor([ids + tail])), expected)
    assert np.array_equal(tokenizer.decode([[*plain, 0]], mask=[[1] * len(plain) + [0]]), expected)


def test_ids_that_do_not_decode_raise(tokenizer):
    tokenizer = tokenizer.with_offset(10)
    (ids,) = tokenizer(DATA[0])
    for row in ([], ids[:-1], ids + ids, [5, *ids], [*ids[:2], EOS, *ids[2:]]):
        with pytest.raises(InputError, match=r"Row 1 has .* not a chunk of 8 frames"):
            tokenizer.decode([ids, row])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t(DATA + 1), "Dimension 4 is padding"),
        (lambda t: t(DATA[..., :3]), "have 3 dimensions"),
        (lambda t: t(DATA * np.nan), "not a finite number"),
        (lambda t: t(DATA[:0]), "empty"),
        (lambda t: t(DATA[:2], lengths=[0, 3]), "1 to 8 real frames"),
        (lambda t: t(DATA[:2], lengths=[3]), "each of the 2 chunks"),
        (lambda t: t(DATA[0], mask=np.arange(FRAMES) > 3), "True for real"),
        (lambda t: t.decode(t(DATA[0])[0]), "must be a batch"),
        (lambda t: t.decode(t(DATA[0]), action_dim=3), "action_dim"),
        (lambda t: t.with_offset(100, descending=True), "at least 159"),
        (lambda t: t.logits_processor(prompt_length=0, eos_token_id=1), "with_offset"),
        (lambda t: t.logits_processor(prompt_length=0, eos_token_id=199, max_tokens=0), "max_tokens"),
        (lambda t: t.logits_processor(prompt_length=0, eos_token_id=199, max_step=-1), "max_step"),
        (lambda t: t.fit(DATA, tolerance=0), "tolerance"),
    ],
)
def test_wrong_arguments_are_named(tokenizer, call, message):
    with pytest.raises(InputError, match=message):
        call(tokenizer)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("options", [{}, {"max_tokens": 1}, {"max_tokens": 9}, {"time_horizon": 20}])
def test_random_logits_stay_within_the_fitted_data(tokenizer, seed, options):
    offset, descending = MAPPINGS[seed % 2]
    assert within_data(sample(tokenizer.with_offset(offset, descending=descending), seed, **options))


def test_the_bounds_can_be_changed(tokenizer):
    tokenizer = tokenizer.with_offset(10)
    assert not within_data(sample(tokenizer, 0, bounded=False, max_tokens=40))
    slow = sample(tokenizer, 0, max_step=0.03)
    assert 0 < np.abs(np.diff(slow, axis=1)).max() <= 0.03 and np.ptp(slow[:, 0, 0]) > 1


def test_the_bounds_allow_every_fitted_chunk(tokenizer):
    tokenizer = tokenizer.with_offset(10)
    processor = tokenizer.logits_processor(prompt_length=0, eos_token_id=EOS)
    rows = tokenizer(DATA)
    width = max(map(len, rows)) + 1
    ids = np.array([row + [EOS] * (width - len(row)) for row in rows])
    for place in range(width):
        scores = processor(ids[:, :place], np.zeros((len(ids), MODEL_VOCAB_SIZE)))
        assert (scores[np.arange(len(ids)), ids[:, place]] == 0).all()


@pytest.mark.parametrize(("offset", "descending"), MAPPINGS)
@pytest.mark.parametrize("search", [{"do_sample": True, "top_k": 0}, {"num_beams": 3, "num_return_sequences": 3}])
def test_a_model_with_random_weights_stays_within_the_fitted_data(tokenizer, offset, descending, search):
    torch.manual_seed(offset)
    tokenizer = tokenizer.with_offset(offset, descending=descending)
    config = GPT2Config(vocab_size=MODEL_VOCAB_SIZE, n_layer=1, n_embd=16, n_head=2, initializer_range=0.5)
    processor = pickle.loads(pickle.dumps(tokenizer.logits_processor(prompt_length=3, eos_token_id=EOS, max_tokens=30)))
    model, prompts = GPT2LMHeadModel(config).eval(), torch.randint(2, 10, (16, 3))
    options = {"max_new_tokens": 31, "eos_token_id": EOS, "pad_token_id": 0}
    output = model.generate(prompts, logits_processor=[processor], **options, **search)
    chunks = tokenizer.decode(output[:, 3:])
    assert within_data(chunks) and np.array_equal(tokenizer.decode(processor.chunks(output)), chunks)


def test_saving_and_pickling_keep_the_ids_and_the_bounds(tokenizer, tmp_path):
    mapped = tokenizer.with_offset(190, descending=True)
    mapped.save_pretrained(tmp_path)
    mapped.save_pretrained(tmp_path)
    for copy in (ChunkTokenizer.from_pretrained(tmp_path), pickle.loads(pickle.dumps(mapped))):
        assert copy(DATA) == mapped(DATA) and np.array_equal(sample(copy, 0, 8), sample(mapped, 0, 8))
    with pytest.raises(InputError, match="another tokenizer"):
        tokenizer.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path, overwrite=True)
    assert ChunkTokenizer.from_pretrained(tmp_path).token_ids == range(VOCAB_SIZE)


def test_a_newer_or_damaged_record_is_refused(tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path)
    path = tmp_path / "chunk-tokenizer.json"
    record = read_record(path, "chunk-tokenizer", 1)
    write_record(path, "chunk-tokenizer", 2, record)
    with pytest.raises(InputError, match="Upgrade"):
        ChunkTokenizer.from_pretrained(tmp_path)
    for change in ({"codec": "other"}, {"columns": record["columns"][1:]}, {"descending": True}, {"offset": "1"}):
        write_record(path, "chunk-tokenizer", 1, record | change)
        with pytest.raises(DamagedError):
            ChunkTokenizer.from_pretrained(tmp_path)


def test_it_does_not_import_torch():
    code = "import sys; from tokenloom.actions import ChunkTokenizer; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_example_beats_its_baseline():
    errors = runpy.run_path(ROOT / "examples/vla_tokens.py")["main"](steps=100)
    assert errors["the tokenizer alone"] <= 0.02 and errors["the model"] < errors["the mean chunk"]
