"""What published models leave unsaid is read as transformers reads it."""

import json

import numpy as np
import pytest
import transformers
from pretrained import CHATML, save_tiny, tokenized

from tokenloom import Conversation, export, load
from tokenloom.models.gpt.hugging_face import read_config
from tokenloom.sources.text.messages import Chat, as_messages
from tokenloom.text.files import open_tokenizer

SHAPE = {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 8, "num_attention_heads": 64, "vocab_size": 9}


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("given", [{}, {"num_key_value_heads": None}])
def test_key_value_heads_that_are_not_given(family, given):
    theirs = transformers.AutoConfig.for_model(family, **SHAPE | given)
    assert read_config({"model_type": family} | SHAPE | given).kv_heads == theirs.num_key_value_heads


def test_an_original_context_at_the_top_level():
    given = {"original_max_position_embeddings": 64, "rope_scaling": {"rope_type": "yarn", "factor": 2.0}}
    assert read_config({"model_type": "llama"} | SHAPE | given).rope_scaling.original_context == 64


def test_without_generation_settings_the_ends_are_those_of_the_config(tmp_path):
    (save_tiny(tmp_path) / "generation_config.json").unlink()
    edit(tmp_path / "config.json", eos_token_id=[5, 6])
    assert open_tokenizer(str(tmp_path)).stop_ids >= {5, 6}


def test_a_base_models_reply_ends_with_its_turn(tmp_path):
    edit(save_tiny(tmp_path) / "tokenizer_config.json", eos_token="<|endoftext|>")
    edit(tmp_path / "generation_config.json", eos_token_id=None)
    model = load(tmp_path)
    end = model.tokenizer.backend.token_to_id("<|im_end|>")
    options = {"max_tokens": 2, "sampler": lambda *_: end}
    assert model.chat([{"role": "user", "content": "a"}], **options) == ""
    assert not list(Conversation(model).say("a", **options))
    assert model.generate("a", **options) == 2 * "<|im_end|>"
    export(tmp_path, tmp_path / "out")
    assert end in transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id


def test_a_reply_that_was_left_takes_nothing_from_the_next(base):
    conversation = Conversation(model := load(base))
    options = {"max_tokens": 4, "sampler": lambda *_: model.tokenizer.encode("a")[0]}
    first, second = conversation.say("a", **options), conversation.say("b", **options)
    assert (next(first), next(second), list(first), "".join(second)) == ("a", "a", [], "aaa")


def test_reasoning_reaches_the_template(tmp_path):
    template = CHATML.replace("{{ m.content", "{{ m.reasoning_content }}{{ m.content")
    tokenizer = open_tokenizer(str(save_tiny(tmp_path, template=template)))
    turns = [{"role": "user", "content": "q"}, {"role": "assistant", "reasoning_content": "so: ", "content": "a"}]
    ids, scored = tokenized(tokenizer, Chat(as_messages(turns)))
    assert tokenizer.decode(np.array(ids)[scored]) == "so: a<|im_end|>"
