"""Ask a language model for attribute bases, in ATPrompt's two steps: describe each class, then name what they share."""

import json
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import xxhash

from atprompt.console import progress
from atprompt.errors import UserError, optional, require
from atprompt.files import cache_folder, write_json

ATTEMPTS = 3  # at a usable reply. The client itself tries each request as often on a timeout or a rate limit.
BATCHES_PER_SUMMARY = 5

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


class LanguageModel:
    """An OpenAI-compatible endpoint. Good replies are kept in the cache, and every exchange in `transcript`."""

    def __init__(self, base_url: str, model: str, timeout: float) -> None:
        address = urlsplit(base_url)
        require(
            address.scheme in ("http", "https") and address.hostname and not (address.username or address.query),
            "--base-url must look like http://localhost:8080/v1. A key belongs in OPENAI_API_KEY, not in the address.",
        )
        self.base_url, self.model, self.timeout = base_url.rstrip("/"), model, timeout
        self.key = os.environ.get("OPENAI_API_KEY", "").strip()
        self.transcript: list[dict[str, str]] = []

    def ask(self, question: str, schema: dict[str, Any], read: Callable[[Any], list[str]]) -> list[str]:
        """`read` turns the reply's JSON into the answer, or raises ValueError with what is wrong."""
        name = xxhash.xxh3_128_hexdigest(json.dumps([self.base_url, self.model, question]).encode())
        kept, messages, problem = (
            cache_folder() / "replies" / f"{name}.json",
            [{"role": "user", "content": question}],
            "",
        )

        def accept(reply: str) -> list[str]:
            answer = read(json.loads(reply[reply.find("{") : reply.rfind("}") + 1]))  # some servers add a code fence
            self.transcript.append({"question": question, "reply": reply})
            return answer

        with suppress(OSError, ValueError, KeyError, TypeError):
            return accept(json.loads(kept.read_bytes())["reply"])
        for _ in range(ATTEMPTS):
            try:
                answer = accept(self._complete(messages, schema))
            except UserError:
                raise
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                problem = self._redact(
                    str(error) if type(error) is ValueError else "it is not the JSON that was asked for"
                )
                messages = [{"role": "user", "content": f"{question}\n\nAn earlier reply was unusable: {problem}."}]
            else:
                write_json(kept, {"base_url": self.base_url, "model": self.model, **self.transcript[-1]})
                return answer
        raise UserError(
            f"{self.model} gave no usable reply in {ATTEMPTS} attempts: {problem}. "
            "Lower --batch-size, or use a larger model."
        )

    def _complete(self, messages: list[dict[str, str]], fields: dict[str, Any]) -> str:
        openai = optional("openai", "llm")
        schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
        shape = {"type": "json_schema", "json_schema": {"name": "answer", "strict": True, "schema": schema}}
        try:
            with openai.OpenAI(
                base_url=self.base_url, api_key=self.key or "none", timeout=self.timeout, max_retries=ATTEMPTS - 1
            ) as client:
                choice = client.chat.completions.create(
                    model=self.model, messages=messages, response_format=shape
                ).choices[0]
        except openai.OpenAIError as error:
            fix = {
                openai.APITimeoutError: "Raise --timeout, or lower --batch-size.",
                openai.RateLimitError: "Wait for the rate limit, and run this again: replies so far are kept.",
                openai.AuthenticationError: "Check OPENAI_API_KEY.",
            }.get(type(error), "Check --base-url and --model, and that the server is running.")
            raise UserError(
                f"The request to {self.base_url} failed: {self._redact(str(error))[:300].rstrip('.')}. {fix}"
            ) from None
        if choice.finish_reason == "length":
            raise ValueError("it was cut off")
        return self._redact(choice.message.content)

    def _redact(self, text: str) -> str:
        """Servers may echo the key. A short one is a placeholder, and could be part of any word."""
        return text.replace(self.key, "[key]") if len(self.key) >= 8 else text


def _strings(count: int, **rules: str) -> dict[str, Any]:
    return {"type": "array", "items": {"type": "string", **rules}, "minItems": count, "maxItems": count}


def _texts(values: Any, count: int) -> list[str]:
    if (
        not isinstance(values, list)
        or len(values) != count
        or not all(isinstance(v, str) and v.strip() for v in values)
    ):
        raise ValueError(f"it must list exactly {count} texts")
    return [" ".join(value.split()) for value in values]


def describe(model: LanguageModel, names: Sequence[str]) -> list[str]:
    question = DESCRIBE.format(count=len(names), lines="\n".join(f"- {name.replace('_', ' ')}" for name in names))
    fields = {"reasoning": {"type": "string"}, "descriptions": _strings(len(names))}
    sentences = model.ask(question, fields, lambda reply: _texts(reply["descriptions"], len(names)))
    return [f"{name.replace('_', ' ')}: {sentence}" for name, sentence in zip(names, sentences)]


def summarise(model: LanguageModel, lines: Sequence[str], count: int) -> list[str]:
    def read(reply: Any) -> list[str]:
        words = [word.lower() for word in _texts(reply["attributes"], count)]
        if len(set(words)) < count or not all(
            re.fullmatch(r"[^\W\d_]{2,24}(-[^\W\d_]{2,24})?", word) for word in words
        ):
            raise ValueError("the attributes must be single words, all different")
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
