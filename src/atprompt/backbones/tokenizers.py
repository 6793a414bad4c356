"""Each backbone's own tokenizer, in the form that prompts need: pieces of a sentence, and the frame around them."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from atprompt.backbones import hub, library
from atprompt.backbones.sources import Source, locate
from atprompt.errors import optional, require
from atprompt.files import read_json

PROBE = "a"  # a word that is one token in every vocabulary
SIGLIP_FILES = ("tokenizer.json", "tokenizer_config.json")


class Tokenizer:
    """Built from a library's functions, whose conventions it learns from one example.

    Args:
        encode: A text's tokens, without any special ones.
        decode: The reverse.
        example: The whole row, with start, end and padding, that the model is given for the text PROBE.
        size: Of the vocabulary.
    """

    def __init__(
        self, encode: Callable[[str], list[int]], decode: Callable[[list[int]], str], example: Sequence[int], size: int
    ) -> None:
        self._encode, self._decode, self.size, self.length = encode, decode, size, len(example)
        self._probe = tuple(encode(PROBE))
        at = list(example).index(self._probe[0])
        after = list(example[at + len(self._probe) :])
        self._padding = Counter(after).most_common(1)[0][0]
        first_padding = after.index(self._padding)
        self.start, self.end = tuple(example[:at]), tuple(after[:first_padding])
        self._tail = tuple(token for token in after[first_padding:] if token != self._padding)  # a class token
        self._word = lru_cache(maxsize=2**17)(self._later_word)

    @property
    def room(self) -> int:
        """The most tokens that fit between start and end."""
        return self.length - len(self.start + self.end + self._tail)

    def __call__(self, text: str, opens: bool = False) -> tuple[int, ...]:
        """The tokens of `text`, without truncation. Some vocabularies spell the word that `opens` a sentence apart."""
        words = text.split()
        first: tuple[int, ...] = ()
        while opens and words and not first:  # a tokenizer may clean a whole word away
            first = tuple(self._encode(words.pop(0)))
        return first + tuple(token for word in words for token in self._word(word))

    def _later_word(self, word: str) -> list[int]:
        return self._encode(f"{PROBE} {word}")[len(self._probe) :]

    def decode(self, tokens: Sequence[int]) -> str:
        return self._decode(list(tokens)).strip()

    def padded(self, tokens: tuple[int, ...]) -> tuple[int, ...]:
        """The whole row for these tokens, as the model was trained on it."""
        return self.start + tokens + self.end + (self._padding,) * (self.room - len(tokens)) + self._tail


def tokenizer_of(name: str) -> Tokenizer:
    """The tokenizer of the backbone `name`. It reads no weights."""
    source = locate(name)
    require(
        not source.is_timm,
        f"{name} has only an image tower, and this method reads class names. "
        "Use a backbone with a text tower, such as SigLIP2-B/16, or a method that needs none.",
    )
    text = source.text_config
    if text.keys() & {"hf_tokenizer_name", "tokenizer_type", "tokenizer_kwargs"}:
        return _other_tokenizer(name)
    return _clip_tokenizer(text.get("context_length", 77))


@cache
def _clip_tokenizer(length: int) -> Tokenizer:
    return _wrapped(library.module("tokenizer").SimpleTokenizer(context_length=length))


def _wrapped(theirs: Any) -> Tokenizer:
    return Tokenizer(theirs.encode, theirs.decode, theirs([PROBE])[0].tolist(), theirs.vocab_size)


@cache
def _other_tokenizer(name: str) -> Tokenizer:
    source = locate(name)
    text = source.text_config
    if "hf_tokenizer_name" not in text:
        import open_clip

        return _wrapped(open_clip.get_tokenizer(source.architecture or f"local-dir:{source.folder}"))
    options = {key: value for key, value in text.get("tokenizer_kwargs", {}).items() if key != "trust_remote_code"}
    length = text.get("context_length", 77)
    if options == {"clean": "canonicalize"}:
        return _siglip_tokenizer(_tokenizer_folder(source, SIGLIP_FILES), length)
    optional("transformers", "hf")
    folder = _tokenizer_folder(source)
    hub.refuse_remote_code(folder)
    mode = text.get("tokenizer_mode")
    return _wrapped(library.module("tokenizer").HFTokenizer(str(folder), length, tokenizer_mode=mode, **options))


def _tokenizer_folder(source: Source, enough: Sequence[str] = ()) -> Path:
    if source.file and source.folder and (source.folder / "tokenizer_config.json").is_file():
        return source.folder
    return hub.descriptions(source.text_config["hf_tokenizer_name"], enough)


def _siglip_tokenizer(folder: Path, length: int) -> Tokenizer:
    """Straight from `tokenizer.json`, which spares the default backbone an installation of transformers."""
    import tokenizers

    theirs = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    clean = library.module("tokenizer").get_clean_fn("canonicalize")
    padding = read_json(folder / "tokenizer_config.json")["pad_token"]
    padding = padding["content"] if isinstance(padding, dict) else padding
    theirs.enable_padding(length=length, pad_id=theirs.token_to_id(padding))
    example = theirs.encode(PROBE).ids
    theirs.no_padding()
    theirs.no_truncation()

    def encode(text: str) -> list[int]:
        return theirs.encode(clean(text), add_special_tokens=False).ids

    return Tokenizer(encode, theirs.decode, example, theirs.get_vocab_size())
