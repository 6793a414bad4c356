"""Ask a language model for attribute bases, in ATPrompt's two steps: describe each class, then name what they share."""

import json
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

import xxhash

from atprompt.console import progress
from atprompt.errors import UserError, optional, require
from atprompt.files import cache_folder, write_json

ATTEMPTS = 3  # at a usable reply. The client itself tries each request as often on a timeout or a rate limit.
BATCHES_PER_SUMMARY = 5
ONE_WORD = r"[^\W\d_]{2,24}(-[^\W\d_]{2,24})?"
REJECTED = (400, 422)  # the statuses of a request that the server does not accept as it stands

DESCRIBE = (
    "Here are {count} classes of an image dataset:\n{lines}\n\n"
    "Think step by step about each one's appearance, habits and use, then write one descriptive sentence for it. "
    'Reply in JSON: {{"reasoning": "your thoughts, briefly", "descriptions": [{count} sentences, in the same order]}}.'
)
SUMMARISE = (
    "These lines describe the classes of an image dataset:\n{lines}\n\n"
    "Name {count} general attributes by which such classes differ. Each must be a single noun that applies to all "
    'of them, independent of the others, and not a class name. Reply in JSON: {{"attributes": [{count} nouns]}}.'
)


class UnusableReply(Exception):
    """What is wrong with a reply that asking again may mend, and what the user can do if it does not."""

    def __init__(self, problem: str, fix: str = "Lower --batch-size, or use a larger model.") -> None:
        super().__init__(problem)
        self.fix = fix


class LanguageModel:
    """An OpenAI-compatible endpoint. Good replies are kept in the cache, and every exchange in `transcript`."""

    def __init__(self, base_url: str, model: str, timeout: float) -> None:
        require(
            _is_endpoint(base_url),
            "--base-url must look like http://localhost:8080/v1. A key belongs in OPENAI_API_KEY, not in the address.",
        )
        self.base_url, self.model, self.timeout = base_url.rstrip("/"), model, timeout
        self.key = os.environ.get("OPENAI_API_KEY", "").strip()
        require(self.key.isascii(), "OPENAI_API_KEY has characters that no key has, such as curly quotes. Correct it.")
        self.transcript: list[dict[str, str]] = []
        self.takes_schema = True  # until the server rejects one

    def ask(self, question: str, fields: dict[str, Any], read: Callable[[Any], list[str]]) -> list[str]:
        """The answer to `question`, from a JSON reply with `fields`, which map names to their schemas.

        `read` turns that JSON into the answer, or raises UnusableReply.
        """
        name = xxhash.xxh3_128_hexdigest(json.dumps([self.base_url, self.model, question]).encode())
        kept = cache_folder() / "replies" / f"{name}.json"
        with suppress(OSError, ValueError, KeyError, TypeError, UnusableReply):
            return self._accept(question, json.loads(kept.read_bytes())["reply"], read)

        message = question
        for _ in range(ATTEMPTS):
            try:
                answer = self._accept(question, self._reply(message, fields), read)
            except UnusableReply as error:
                unusable = error
                message = f"{question}\n\nAn earlier reply was unusable: {error}."
            else:
                write_json(kept, {"base_url": self.base_url, "model": self.model, **self.transcript[-1]})
                return answer
        raise UserError(f"{self.model} gave no usable reply in {ATTEMPTS} attempts: {unusable}. {unusable.fix}")

    def _accept(self, question: str, reply: str, read: Callable[[Any], list[str]]) -> list[str]:
        after_thoughts = reply.rpartition("</think>")[2]
        without_fence = after_thoughts[after_thoughts.find("{") : after_thoughts.rfind("}") + 1]
        try:
            answer = read(json.loads(without_fence))
        except ValueError, KeyError:
            raise UnusableReply("it is not the JSON that was asked for") from None
        self.transcript.append({"question": question, "reply": reply})
        return answer

    def _reply(self, message: str, fields: dict[str, Any]) -> str:
        """The text of the model's reply."""
        choices = getattr(self._request(message, fields), "choices", None)
        if not choices or not getattr(choices[0], "message", None):
            raise UnusableReply("it is no chat completion", "Check --base-url, which usually ends in /v1.")
        reply, ending = choices[0].message, choices[0].finish_reason
        if reply.refusal or ending == "content_filter":
            reason = self._redact(str(reply.refusal or "its content filter stopped the reply"))[:300].rstrip(".")
            raise UserError(f"{self.model} refused: {reason}. Reword the class names, or use another model.")

        text = reply.content if isinstance(reply.content, str) else ""
        thought_apart = getattr(reply, "reasoning_content", None) or getattr(reply, "reasoning", None)
        if ("<think>" in text and "</think>" not in text) or (thought_apart and not text):
            fix = "Turn the model's thinking off, or raise the server's limit on tokens."
            raise UnusableReply("it ended while the model was still thinking", fix)
        if ending == "length":
            raise UnusableReply("it was cut off", "Lower --batch-size, or raise the server's limit on tokens.")
        return self._redact(text)

    def _request(self, message: str, fields: dict[str, Any]) -> Any:
        """The server's response. The questions spell out their JSON, so a schema that it rejects is left out."""
        openai = optional("openai", "llm")
        request: dict[str, Any] = {"model": self.model, "messages": [{"role": "user", "content": message}]}
        if self.takes_schema:
            schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
            named_schema = {"name": "answer", "strict": True, "schema": schema}
            request["response_format"] = {"type": "json_schema", "json_schema": named_schema}
        try:
            client = openai.OpenAI(
                base_url=self.base_url, api_key=self.key or "none", timeout=self.timeout, max_retries=ATTEMPTS - 1
            )
        except TypeError as error:  # before 1.55.3, it passes httpx an argument that 0.28 dropped
            raise UserError(f"openai {openai.__version__} cannot start ({error}). Run: pip install -U openai") from None
        try:
            with client:
                return client.chat.completions.create(**request)
        except json.JSONDecodeError:
            return None
        except openai.OpenAIError as error:
            if self.takes_schema and getattr(error, "status_code", None) in REJECTED:
                self.takes_schema = False
                return self._request(message, fields)
            cause = self._redact(str(error))[:300].rstrip(".")
            raise UserError(f"The request to {self.base_url} failed: {cause}. {_fix(openai, error)}") from None

    def _redact(self, text: str) -> str:
        """Servers may echo the key. A short one is a placeholder, and could be part of any word."""
        return text.replace(self.key, "[key]") if len(self.key) >= 8 else text


def _is_endpoint(url: str) -> bool:
    """Whether it is a well-formed web address that carries no secret."""
    try:
        address = urlsplit(url)
        has_host = bool(address.hostname) and address.port != 0  # reading the port checks it
    except ValueError:
        return False
    return address.scheme in ("http", "https") and has_host and not (address.username or address.query)


def _fix(openai: ModuleType, error: Exception) -> str:
    """What the user can do about a failed request."""
    status = getattr(error, "status_code", None)
    if isinstance(error, openai.APITimeoutError):
        return "Raise --timeout, or lower --batch-size."
    if status == 402 or getattr(error, "code", None) == "insufficient_quota":  # the latter comes as a 429
        return "The account's quota is used up. Add credit or use another key: replies so far are kept."
    if status == 429:
        return "Wait for the rate limit, and run this again: replies so far are kept."
    if status in (401, 403):
        return "Check OPENAI_API_KEY, and that it may use this model."
    if status in REJECTED:
        return "It was rejected without a JSON schema too. Check --model, or if it is too long, lower --batch-size."
    return "Check --base-url and --model, and that the server is running."


def _strings(count: int, **rules: str) -> dict[str, Any]:
    return {"type": "array", "items": {"type": "string", **rules}, "minItems": count, "maxItems": count}


def _texts(values: Any, count: int) -> list[str]:
    if (
        not isinstance(values, list)
        or len(values) != count
        or not all(isinstance(v, str) and v.strip() for v in values)
    ):
        raise UnusableReply(f"it must list exactly {count} texts")
    return [" ".join(value.split()) for value in values]


def describe(model: LanguageModel, names: Sequence[str]) -> list[str]:
    question = DESCRIBE.format(count=len(names), lines="\n".join(f"- {name.replace('_', ' ')}" for name in names))
    fields = {"reasoning": {"type": "string"}, "descriptions": _strings(len(names))}
    sentences = model.ask(question, fields, lambda reply: _texts(reply["descriptions"], len(names)))
    return [f"{name.replace('_', ' ')}: {sentence}" for name, sentence in zip(names, sentences)]


def summarise(model: LanguageModel, lines: Sequence[str], count: int) -> list[str]:
    def read(reply: Any) -> list[str]:
        words = [word.lower() for word in _texts(reply["attributes"], count)]
        if len(set(words)) < count or not all(re.fullmatch(ONE_WORD, word) for word in words):
            raise UnusableReply("the attributes must be single words, all different")
        return words

    question = SUMMARISE.format(count=count, lines="\n".join(f"- {line}" for line in lines))
    return model.ask(question, {"attributes": _strings(count, pattern="^[a-z]{2,24}$")}, read)


def query_bases(model: LanguageModel, names: Sequence[str], count: int, batch: int) -> list[str]:
    """Descriptions too many for one request are summarised group by group, and the groups' answers once more."""
    lines, group = [], max(2, batch * BATCHES_PER_SUMMARY)
    with progress("Describing", len(names), unit="class") as bar:
        for start in range(0, len(names), batch):
            lines += describe(model, names[start : start + batch])
            bar.update(len(lines) - start)
    while len(lines) > group:
        answers = [summarise(model, lines[start : start + group], count) for start in range(0, len(lines), group)]
        lines = [f"Some of the classes differ in {', '.join(words)}." for words in answers]
    return summarise(model, lines, count)
