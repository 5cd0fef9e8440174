"""Check exported GGUF files against the real llama.cpp and Ollama, which are on PATH or in the folders of LLAMA_BIN.

pretrained   a model of each recipe, and then one tuned on chats: token ids, greedy text and chats, in each dtype
smollm2      the same in float32 for SmolLM2-135M-Instruct, tuned with LoRA
variants     tiny random models of each architecture, RoPE scaling and tokenizer: ids, prompts and log-probabilities
"""

import argparse
import logging
import sys
import tempfile
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from gguf_models import AWKWARD, VARIANTS, save_variant, texts
from helpers import write_jsonl
from pretrained import SMOLLM2, write_records
from servers import llama_server, ollama_create, ollama_server, program

from tokenloom import InputError, TrainConfig, export, load_artifact, train
from tokenloom.inference.text.generator import TextGenerator
from tokenloom.text.tokenizer import encode_prompt

ANSWERS = {"Who are you?": "I'm a small model.", "床前明月光": "疑是地上霜。", "In 2024? 👍🏽": "1234567 👩‍👩‍👧‍👦"}
SYSTEM = {"role": "system", "content": "Be brief."}
HISTORY = [{"role": "user", "content": "Who are you?"}, {"role": "assistant", "content": ANSWERS["Who are you?"]}]
QUESTIONS = [{"role": "user", "content": question} for question in ANSWERS]
CHATS = [*([question] for question in QUESTIONS), [SYSTEM, QUESTIONS[0]], [*HISTORY, QUESTIONS[1]]]
CHATS += [[SYSTEM, *HISTORY, *HISTORY, QUESTIONS[2]], [*HISTORY, SYSTEM, QUESTIONS[1]]]
PROMPTS = ["the old cat", "In 2024, 1234567 of", "床前明月光，", "👩‍👩‍👧‍👦 family, 👍🏽,"]
MAX_TOKENS = 48
OLLAMA_OPTIONS = {"temperature": 0, "num_thread": 1, "num_gpu": 0, "num_ctx": 512}
# The largest error in a log-probability. Ollama's KV cache is float16, whatever the weights are.
# Q8_0 rounds the activations too, which is coarse in a model this narrow. A wrong tensor is off by about 10.
TOLERANCES = {"float32": 0.002, "float16": 0.02, "bfloat16": 0.2, "q8_0": 0.6}
OLLAMA_TOLERANCE = 0.05


class Comparison:
    """One model as we run it, beside its GGUF file in llama.cpp and in Ollama."""

    def __init__(self, path, folder, ollama, dtype="float32"):
        self.name, self.dtype, self.folder, self.ollama = f"{Path(path).name}-{dtype}".lower(), dtype, folder, ollama
        self.file = folder / f"{self.name}.gguf"
        export(path, self.file, format="gguf", dtype=dtype)
        ollama_create(ollama, self.name, self.file.with_suffix(".Modelfile"))
        artifact = load_artifact(path, "training")
        self.network, self.tokenizer = artifact.model.eval(), artifact.tokenizer
        self.generator = TextGenerator(self.network, self.tokenizer, None, fast=False)
        self.count, self.differences = 0, []

    def run(self, writes=False, chats=False):
        """Print the outcome, and return whether all agreed. Only a trained model `writes` text or `chats`."""
        with llama_server(self.file, self.folder) as llama:
            self.compare_ids(llama)
            self.compare_prompts(llama)
            gaps = self.compare_log_probabilities(llama)
            if writes:
                self.compare_greedy_text(llama)
            if chats:
                self.compare_replies(llama)
        agreed = f"{self.count - len(self.differences)} of {self.count} agree"
        print(f"{self.name}: {agreed}; log-probabilities within {gaps[0]:.1e} (llama.cpp), {gaps[1]:.1e} (Ollama)")
        print("".join(f"  DIFFERS: {line}\n" for line in self.differences), end="", flush=True)
        return not self.differences

    def same(self, what, ours, theirs):
        self.count += 1
        if ours != theirs:
            self.differences.append(f"{what}\n    ours:   {ours!r:.400}\n    theirs: {theirs!r:.400}")

    def ask_ollama(self, route, tokens, **body):
        options = OLLAMA_OPTIONS | {"num_predict": tokens}
        return self.ollama.ask(route, model=self.name, stream=False, options=options, **body)

    def compare_ids(self, llama):
        for text in [*AWKWARD, "a <plain> b"]:
            ours = encode_prompt(self.tokenizer, text)
            self.same(
                f"llama.cpp's ids of {text!r}", ours, llama.ask("/tokenize", content=text, add_special=True)["tokens"]
            )
            counted = self.ask_ollama("/api/generate", 1, prompt=text, raw=True)["prompt_eval_count"]
            self.same(f"Ollama's number of tokens in {text!r}", len(ours), counted)

    def rendered(self, route, **body):
        return self.ask_ollama(route, 1, _debug_render_only=True, **body)["_debug_info"]["rendered_template"]

    def compare_prompts(self, llama):
        if is_base := "{{ .Prompt }}" in self.file.with_suffix(".Modelfile").read_text():
            self.same("Ollama's plain prompt", "It was", self.rendered("/api/generate", prompt="It was"))
        for chat in CHATS:
            try:
                ours = self.generator.chat_prompt(chat)
            except InputError:  # The template of a user's model may refuse a system message.
                continue
            applied = llama.ask("/apply-template", messages=chat)["prompt"]
            prompts = {"llama.cpp": applied}
            if not is_base:
                prompts["Ollama"] = self.rendered("/api/chat", messages=chat)
            for engine, prompt in prompts.items():
                theirs = llama.ask("/tokenize", content=prompt, add_special=True)["tokens"]
                self.same(f"{engine}'s prompt {prompt!r}", ours, theirs)

    @torch.no_grad()
    def compare_log_probabilities(self, llama):
        """Those of the five likeliest tokens after a long text, in which an error in RoPE would show."""
        text = " ".join(AWKWARD[:5])
        while len(ids := encode_prompt(self.tokenizer, text)) >= self.network.config.positions:
            text = text[:-1]
        ours = self.network(torch.tensor([ids]))[0][0, -1, : self.tokenizer.vocab_size].log_softmax(-1)
        # A grammar has the sampled token be a whole character, without which the servers report nothing.
        answer = llama.ask("/completion", prompt=ids, n_predict=1, n_probs=5, temperature=0, grammar='root ::= "a"')
        likeliest = answer["completion_probabilities"][0]["top_logprobs"]
        llama_gap = max(abs(each["logprob"] - float(ours[each["id"]])) for each in likeliest)
        answer = self.ask_ollama(
            "/api/generate", 1, prompt=text, raw=True, format="json", logprobs=True, top_logprobs=5
        )
        theirs = torch.tensor([each["logprob"] for each in answer["logprobs"][0]["top_logprobs"]])
        ollama_gap = float((theirs - ours.topk(5).values).abs().max())
        self.same("llama.cpp's log-probabilities are close", True, llama_gap < TOLERANCES[self.dtype])
        self.same("Ollama's log-probabilities are close", True, ollama_gap < TOLERANCES[self.dtype] + OLLAMA_TOLERANCE)
        return llama_gap, ollama_gap

    def compare_greedy_text(self, llama):
        for prompt in PROMPTS:
            generations = self.generator.generations([encode_prompt(self.tokenizer, prompt)], 24, temperature=0)
            (ours,) = self.generator.complete(generations)
            theirs = llama.ask("/completion", prompt=prompt, n_predict=24, temperature=0)["content"]
            # The last token may end within a character.
            self.same(f"llama.cpp's text after {prompt!r}", ours.rstrip("\ufffd"), theirs.rstrip("\ufffd"))

    def compare_replies(self, llama):
        """Each reply must be ours, after as many prompt tokens, and must stop at the end of its turn."""
        for chat in CHATS:
            ids = self.generator.chat_prompt(chat)
            (reply,) = self.generator.complete(self.generator.replies([ids], max_tokens=MAX_TOKENS, temperature=0))
            ours = reply, len(ids), "stop"
            answer = llama.ask("/v1/chat/completions", messages=chat, max_tokens=MAX_TOKENS, temperature=0)
            (choice,) = answer["choices"]
            theirs = choice["message"]["content"], answer["usage"]["prompt_tokens"], choice["finish_reason"]
            self.same(f"llama.cpp's reply to {chat}", ours, theirs)
            answer = self.ask_ollama("/api/chat", MAX_TOKENS, messages=chat)
            theirs = answer["message"]["content"], answer["prompt_eval_count"], answer["done_reason"]
            self.same(f"Ollama's reply to {chat}", ours, theirs)


def trained(out, data, settings):
    common = {"out": out, "data.path": data, "workers": 1, "device": "cpu", "samples.tokens": 1}
    train(TrainConfig().override(common | settings))
    return out


def write_chats(folder):
    chats = [[*chat, {"role": "assistant", "content": ANSWERS[chat[-1]["content"]]}] for chat in CHATS]
    return write_records(folder / "chats.jsonl", [{"messages": chat} for chat in chats * 10])


def pretrained(folder, ollama):
    corpus = write_jsonl(folder / "corpus.jsonl", texts(1000))
    shape = {"model.layers": 2, "model.width": 64, "model.context": 64, "model.max_context": 512}
    for recipe in ("classic", "tuned"):
        settings = shape | {"train.steps": 100, "train.batch_size": 8, "train.recipe": recipe}
        base = trained(folder / f"pretrained-{recipe}", corpus, settings)
        yield Comparison(base, folder, ollama).run(writes=True)
    tuned = trained(folder / "tuned", write_chats(folder), {"init": base, "train.steps": 100, "train.batch_size": 6})
    for dtype in TOLERANCES:
        yield Comparison(tuned, folder, ollama, dtype).run(writes=dtype == "float32", chats=True)


def smollm2(folder, ollama):
    settings = {"init": SMOLLM2, "lora.rank": 8, "train.steps": 8, "train.batch_size": 3, "optimizer.lr": 0.002}
    tuned = trained(folder / "smollm2", write_chats(folder), settings)
    yield Comparison(tuned, folder, ollama).run(writes=True, chats=True)


def variants(folder, ollama):
    for name in VARIANTS:
        yield Comparison(save_variant(folder / name, name), folder, ollama).run()


CASES = {case.__name__: case for case in (pretrained, smollm2, variants)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)} (default: all)")
    parser.add_argument("--model", help="a run or a Hugging Face model to check. Cases then run only if they are named")
    options = parser.parse_args()
    for case in options.cases:
        if case not in CASES:
            parser.error(f"there is no case {case!r}; choose from {', '.join(CASES)}")
    for name in ("llama-server", "ollama"):
        program(name)
    logging.basicConfig(level=logging.WARNING, format="  warning: %(message)s")
    torch.set_num_threads(1)

    with tempfile.TemporaryDirectory(prefix="tokenloom-gguf-") as scratch, ollama_server(Path(scratch)) as ollama:
        results = [Comparison(options.model, Path(scratch), ollama).run()] if options.model else []
        for case in options.cases or ([] if options.model else CASES):
            results += CASES[case](Path(scratch), ollama)
    if not all(results):
        sys.exit(f"{results.count(False)} of {len(results)} files differ.")


if __name__ == "__main__":
    main()
