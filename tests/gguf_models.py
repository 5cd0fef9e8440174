"""Tiny random models with each kind of attention, RoPE scaling and tokenizer that a GGUF file can hold."""

import json
import random

import tokenizers
from helpers import random_model, sentences
from pretrained import CHATML
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers

from tokenloom.models.config import RopeScaling
from tokenloom.models.gpt import hugging_face
from tokenloom.text.files import export_tokenizer
from tokenloom.text.fit import byte_tokenizer, fit_bpe, fit_chars
from tokenloom.text.tokenizer import Conventions, JsonTokenizer

AWKWARD = [
    "  two  spaces,   three\tand a tab    ",
    "one\n\ntwo\n\n\n  three \r\n\r\nfour:\n",
    "In 2024, 1234567 of them paid $3.14159 , didn 't they ?",
    "I'm sure they'll say it's DON'T, and we'd've",
    "床前明月光，疑是地上霜。举头望明月，低头思故乡。１２３",
    "👩‍👩‍👧‍👦 family, 👍🏽, 🇯🇵 and ❤️‍🔥!",
    "café naïve Привет مرحبا नमस्ते 한국어 ½ a\u00a0b\u3000c",
    "def f(x):\n    return {'a': x[0]}  # ok...\n\n",
]
LLAMA3_REGEX = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_REGEX = LLAMA3_REGEX.replace("{1,3}", "")
# It has a default system prompt with quotes and braces, a generation block, and an end of turn that is not the EOS.
OWN_TEMPLATE = (
    "{{ bos_token }}{% if messages[0].role != 'system' %}[system] Say \"\"\"\\\\ {{ '{{' }} 你好\u200d👍\n{% endif %}"
    "{% for m in messages %}[{{ m.role }}] {% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|done|>"
    "{% endgeneration %}{% else %}{{ m.content }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)


def texts(count=300):
    rng = random.Random(0)
    return [f"{sentence} {rng.choice(AWKWARD)}" for sentence in sentences(count)]


def split_by(regex):
    steps = [pre_tokenizers.Split(Regex(regex), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    return pre_tokenizers.Sequence(steps)


def with_template(backend, template, bos=False):
    backend.add_special_tokens(["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|done|>"])
    backend.add_tokens([tokenizers.AddedToken("<plain>", normalized=False)])
    if bos:
        special = [("<s>", backend.token_to_id("<s>"))]
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=special)
    return JsonTokenizer(backend, backend.token_to_id("</s>"), Conventions(template, "<s>" if bos else None))


def byte_level(pre_tokenizer, template=CHATML, bos=False, **options):
    backend = tokenizers.Tokenizer(models.BPE(**options))
    backend.pre_tokenizer, backend.decoder = pre_tokenizer, decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=500, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(texts(), trainer)
    return with_template(backend, template, bos)


def sentencepiece():
    """As Llama 2's: each way to join two tokens into a third is a merge, and unknown characters fall back to bytes."""
    fitted = tokenizers.Tokenizer(models.BPE())
    fitted.pre_tokenizer = pre_tokenizers.Metaspace()
    fitted.train_from_iterator(sentences(100), trainers.BpeTrainer(vocab_size=80, show_progress=False))
    pieces = sorted(fitted.get_vocab(), key=fitted.token_to_id)
    splits = [(piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece))]
    merges = [pair for pair in splits if set(pair) <= set(pieces)]
    tokens = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    vocab = {token: index for index, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return with_template(backend, CHATML, bos=True)


TOKENIZERS = {
    "bpe": lambda: fit_bpe(texts(), 500),
    "byte": byte_tokenizer,
    "char": lambda: fit_chars([*AWKWARD, "".join(map(chr, range(32, 127)))]),
    "smollm": lambda: byte_level(
        pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])
    ),
    "llama3": lambda: byte_level(split_by(LLAMA3_REGEX), bos=True, ignore_merges=True),
    "llama3-merges": lambda: byte_level(split_by(LLAMA3_REGEX), OWN_TEMPLATE, bos=True),
    "qwen": lambda: byte_level(split_by(QWEN_REGEX), OWN_TEMPLATE),
    "sentencepiece": sentencepiece,
}
LINEAR = RopeScaling("linear", 4)
LLAMA3 = RopeScaling("llama3", 8, 64, 1, 4)
YARN = RopeScaling("yarn", 4, 128, attention_factor=1.3)
OWN_YARN = RopeScaling("yarn", 4, 128, 2, 8, 1.3)
LLAMA, QWEN2 = {"qk_norm": False}, {"qk_norm": False, "qkv_bias": True}
# Each has the architecture that it is written as, its tokenizer, and its settings.
VARIANTS = {
    "llama": ("llama", "smollm", LLAMA | {"tied": False, "head_width": 32}),
    "llama-linear": ("llama", "sentencepiece", LLAMA | {"rope_scaling": LINEAR}),
    "llama-llama3": ("llama", "llama3", LLAMA | {"rope_scaling": LLAMA3}),
    "llama-yarn": ("llama", "llama3-merges", LLAMA | {"rope_scaling": YARN}),
    "llama-own-yarn": ("llama", "bpe", LLAMA | {"rope_scaling": OWN_YARN}),
    "qwen2": ("qwen2", "qwen", QWEN2 | {"tied": False, "rope_scaling": YARN}),
    "qwen2-llama3": ("llama", "qwen", QWEN2 | {"rope_scaling": LLAMA3}),
    "qwen3-yarn": ("qwen3", "qwen", {"tied": False, "head_width": 32, "rope_scaling": YARN}),
    "qwen3-bytes": ("qwen3", "byte", {"rope_scaling": LINEAR}),
    "own-bpe": ("openelm", "bpe", {"head_width": 32, "rope_scaling": YARN}),
    "own-chars": ("openelm", "char", {}),
}


def save_random(folder, tokenizer, **settings):
    """A Hugging Face folder with grouped-query attention, whose vocabulary is larger than its tokenizer's."""
    model = random_model("gpt", **{"width": 64, "context": 512, "vocab_size": tokenizer.vocab_size + 7} | settings)
    folder.mkdir()
    config = hugging_face.write_config(model.config)
    (folder / "config.json").write_text(json.dumps(config))
    hugging_face.write_weights(model, folder)
    export_tokenizer(folder, tokenizer, config["model_type"], sorted(tokenizer.stop_ids), model.config.positions)
    return folder


def save_variant(folder, name):
    _, tokenizer, settings = VARIANTS[name]
    return save_random(folder, TOKENIZERS[tokenizer](), **settings)
