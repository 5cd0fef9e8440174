"""Tiny random models as transformers saves them, and the one real model that tests use."""

import json

import numpy as np
import pytest
import torch
import transformers
from helpers import sentences
from tokenizers import processors

from tokenloom import InputError
from tokenloom.sources.io.notes import Notes
from tokenloom.storage import hub
from tokenloom.text.chat import ChatFormat
from tokenloom.text.fit import fit_bpe

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATML = (
    "{{ bos_token }}{% for m in messages %}"
    "<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# The same text, with the marks from which transformers makes its own mask.
MARKED = CHATML.replace(
    "{{ m.content | trim }}<|im_end|>",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content | trim }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content | trim }}<|im_end|>{% endif %}",
)


def save_tiny(folder, family="llama", template=CHATML, **changes):
    backend = fit_bpe(sentences(200), 300).backend
    backend.add_special_tokens(["<s>", "<|im_start|>", "<|im_end|>"])
    backend.encode_special_tokens = False
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", backend.token_to_id("<s>"))]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="<|im_end|>", chat_template=template
    )
    shape = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    shape |= {
        "num_key_value_heads": 2,
        "vocab_size": 320,
        "max_position_embeddings": 128,
        "eos_token_id": tokenizer.eos_token_id,
    }
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **shape | changes))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size="40KB")
    tokenizer.save_pretrained(folder)
    return folder


def from_base(base):
    """The changes that make `helpers.tiny` fine-tune this model."""
    return {"init": base} | dict.fromkeys(
        ("tokenizer.kind", "model.layers", "model.width", "model.heads", "model.context")
    )


def theirs(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def logit_gap(ours, other, length=40):
    ids = torch.arange(2 * length).view(2, length) * 7 % ours.config.vocab_size
    with torch.no_grad():
        return float((ours(ids)[0] - other(ids).logits).abs().max())


def greedy(model, tokenizer, prompt, count):
    ids = torch.tensor([tokenizer(prompt).input_ids])
    unwritable = list(range(len(tokenizer), model.config.vocab_size)) or model.generation_config.suppress_tokens
    written = model.generate(ids, max_new_tokens=count, do_sample=False, suppress_tokens=unwritable)[0, ids.shape[1] :]
    return tokenizer.decode([token for token in written.tolist() if token != tokenizer.eos_token_id])


def tokenized(tokenizer, chat):
    """The ids and the loss mask of a chat that is one sequence."""
    (sequence,) = ChatFormat(tokenizer).sequences(chat, Notes())
    return sequence.ids, np.array(sequence.scored, bool)


def smollm2():
    try:
        hub.fetch_file(SMOLLM2, "model.safetensors")
    except InputError as error:
        pytest.skip(str(error))
    return SMOLLM2


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
