"""One entry of a response's `choices`, made from a generation's text: whole, or a piece at a time for a stream."""

import json
import secrets
from abc import ABC, abstractmethod
from typing import Any

from tokenloom.inference.text.batcher import Generation
from tokenloom.inference.text.detokenize import bytes_of_token
from tokenloom.inference.text.scoring import TokenScore
from tokenloom.serve.text.engine import Update
from tokenloom.serve.text.tools import OfferedTools
from tokenloom.text.tokenizer import Tokenizer
from tokenloom.text.tool_calls import CallParser, ToolCall

_LEAST_LOGPROB = -9999.0  # JSON has no -inf, and this is what OpenAI sends in its place.


class Choice(ABC):
    def __init__(self, generation: Generation, tokenizer: Tokenizer) -> None:
        self.generation, self._tokenizer = generation, tokenizer
        self._tokens_sent, self._is_first = 0, True

    def entry(self, update: Update, streaming: bool) -> dict[str, Any]:
        """The entry for what was generated since the last one."""
        scores = self.generation.scores[self._tokens_sent : update.tokens]
        entry: dict[str, Any] = {"index": update.position, "logprobs": None, "finish_reason": update.finish_reason}
        entry |= self._content(update, streaming)
        if self.generation.top_logprobs is not None:
            entry["logprobs"] = self._logprobs(scores, bool(update.finish_reason))
        self._tokens_sent, self._is_first = update.tokens, False
        return entry

    @abstractmethod
    def _content(self, update: Update, streaming: bool) -> dict[str, Any]: ...

    @abstractmethod
    def _logprobs(self, scores: list[TokenScore], is_last: bool) -> dict[str, Any]: ...

    def _spelling(self, token: int) -> str:
        """A token that is only part of a character is spelled as OpenAI does, as in `bytes:\\xe4\\xb8`."""
        data = bytes_of_token(self._tokenizer, token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class CompletionChoice(Choice):
    def __init__(self, generation: Generation, tokenizer: Tokenizer, echo: str | None) -> None:
        """`echo` is the prompt's text, if that is to be sent back."""
        super().__init__(generation, tokenizer)
        self._echo, self._offset = echo, 0

    def _content(self, update: Update, streaming: bool) -> dict[str, Any]:
        return {"text": self._echo + update.text if self._echo and self._is_first else update.text}

    def _logprobs(self, scores: list[TokenScore], is_last: bool) -> dict[str, Any]:
        """The EOS token is listed too, since lm-evaluation-harness takes the last entry for the generated one."""
        unscored: list[int] = []
        if self._echo is not None and self._is_first:  # Nothing predicts a prompt's first token.
            # A BOS token before the prompt is no part of the text.
            self._offset = min(0, len(self._echo) - len(self._tokenizer.decode(self.generation.prompt)))
            unscored, scores = self.generation.prompt[:1], self.generation.prompt_scores + scores
        ids, offsets = unscored + [score.id for score in scores], []
        for token in ids:
            offsets.append(max(0, self._offset))
            # In UTF-8, each byte that is not of the form 10xxxxxx begins a character.
            self._offset += sum(byte >> 6 != 2 for byte in bytes_of_token(self._tokenizer, token))
        return {
            "tokens": list(map(self._spelling, ids)),
            "token_logprobs": [None] * len(unscored) + [max(score.logprob, _LEAST_LOGPROB) for score in scores],
            "top_logprobs": [None] * len(unscored) + list(map(self._likeliest, scores)),
            "text_offset": offsets,
        }

    def _likeliest(self, score: TokenScore) -> dict[str, float]:
        """The token itself is always among them. Of two that are spelled alike, the likelier counts."""
        likeliest: dict[str, float] = {}
        for token, logprob in (*score.top, (score.id, score.logprob)):
            likeliest.setdefault(self._spelling(token), max(logprob, _LEAST_LOGPROB))
        return likeliest


class ChatChoice(Choice):
    def __init__(self, generation: Generation, tokenizer: Tokenizer, tools: OfferedTools | None) -> None:
        super().__init__(generation, tokenizer)
        self._parser = CallParser(tools.format, tools.names, tools.beginning) if tools else None
        self._most_calls = None if tools is None or tools.parallel else 1

    def _content(self, update: Update, streaming: bool) -> dict[str, Any]:
        text, key = update.text, "delta" if streaming else "message"
        calls: list[ToolCall] = []
        if self._parser:
            text = self._parser.push(text)
            if update.finish_reason:
                rest, calls = self._parser.finish()
                text += rest
        # Clients concatenate the deltas, so the role is sent once.
        message = {"role": "assistant", "content": text} if self._is_first else {"content": text}
        if not calls:
            return {key: message}
        entries = [_call_entry(call) for call in calls[: self._most_calls]]
        if streaming:
            entries = [{"index": index} | entry for index, entry in enumerate(entries)]
        reason = "tool_calls" if update.finish_reason == "stop" else update.finish_reason
        return {key: {**message, "content": text or None, "tool_calls": entries}, "finish_reason": reason}

    def _logprobs(self, scores: list[TokenScore], is_last: bool) -> dict[str, Any]:
        if is_last and self.generation.met_end_token:  # The end of the turn is no part of the message.
            scores = scores[:-1]
        return {
            "content": [
                self._token(score.id, score.logprob) | {"top_logprobs": [self._token(*each) for each in score.top]}
                for score in scores
            ]
        }

    def _token(self, token: int, logprob: float) -> dict[str, Any]:
        data = bytes_of_token(self._tokenizer, token)
        return {"token": self._spelling(token), "logprob": max(logprob, _LEAST_LOGPROB), "bytes": list(data)}


def _call_entry(call: ToolCall) -> dict[str, Any]:
    # A lone surrogate, which JSON can spell, stays escaped.
    arguments = json.dumps(call.arguments, ensure_ascii=False).encode(errors="backslashreplace").decode()
    function = {"name": call.name, "arguments": arguments}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
