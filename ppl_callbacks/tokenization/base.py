"""The `Tokenizer` interface, and its byte and character implementations, which need no library."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppl_callbacks.data.documents import SpecialIds

type EncodedText = tuple[Sequence[int], Sequence[int]]  # token ids, and the character offset at which each token ends

SPACE_MARKER = "▁"

# A bare vocabulary does not declare the roles of its special tokens, so they are inferred from these names.
_BOS_NAMES = ("<s>", "<bos>", "[BOS]", "<|bos|>", "<|begin_of_text|>")
_EOS_NAMES = ("<|endoftext|>", "</s>", "<eos>", "[EOS]", "<|eos|>", "<|end_of_text|>")
_PAD_NAMES = ("<pad>", "[PAD]", "<|pad|>", "<|padding|>", "<|finetune_right_pad_id|>")
_UNKNOWN_NAMES = ("<unk>", "<UNK>", "[UNK]", "<|unk|>")
_VOCABULARY_KEY_PATTERN = re.compile(r".|<.+>|\[.+\]", re.DOTALL)  # a character, or a special token in brackets


class Tokenizer(ABC):
    """Encodes text to ids with offsets, decodes ids to bytes, and identifies the special tokens."""

    vocab_size: int
    bos_id: int | None = None
    eos_id: int | None = None
    pad_id: int | None = None
    unknown_id: int | None = None
    special_ids: Iterable[int] = ()
    adds_bos: bool = False
    uses_space_marker: bool = False  # a space is written as SPACE_MARKER
    has_single_byte_tokens: bool = False  # every token is exactly one byte
    hf_tokenizer: Any = None  # the transformers tokenizer, which holds the chat template

    @abstractmethod
    def encode_texts(self, texts: list[str]) -> Sequence[Sequence[int]]:
        """Return the token ids of each text, without adding special tokens."""

    def encode_with_offsets(self, texts: list[str]) -> list[EncodedText]:
        """Return each text's ids and end offsets. This default derives the offsets from `token_bytes`."""
        return [
            (ids, self._compute_end_offsets(text, ids))
            for text, ids in zip(texts, self.encode_texts(texts), strict=True)
        ]

    def decode_bytes(self, ids: Iterable[int]) -> bytes:
        """Return the bytes of `ids`, including those of special tokens. Ids beyond the vocabulary are skipped."""
        return b"".join(self.token_bytes[token_id] for token_id in ids if token_id < self.vocab_size)

    def find_dropped_characters(self, text: str) -> list[str]:
        """Return the characters of `text` that produce no token, not even the unknown token."""
        return []

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """The bytes that each id decodes to in the middle of a document."""
        return self._build_token_bytes()

    @cached_property
    def special_mask(self) -> NDArray[np.bool_]:
        """Whether each id represents no text. An extra last entry, True, covers the ids of a padded vocabulary."""
        mask = np.zeros(self.vocab_size + 1, bool)
        mask[[i for i in (*self.special_ids, self.unknown_id, self.vocab_size) if i is not None]] = True
        return mask

    @abstractmethod
    def _build_token_bytes(self) -> list[bytes]: ...

    @cached_property
    def _token_byte_lengths(self) -> NDArray[np.int64]:
        return np.array([len(token) for token in self.token_bytes])

    def _compute_end_offsets(self, text: str, ids: Sequence[int]) -> list[int]:
        text_bytes = np.frombuffer(text.encode(), np.uint8)
        byte_ends = np.cumsum(self._token_byte_lengths[np.asarray(ids, np.int64)])
        if len(ids):
            byte_ends -= byte_ends[-1] - len(text_bytes)  # any excess is a dummy prefix
        character_starts = np.flatnonzero(text_bytes & 0xC0 != 0x80)
        end_offsets: list[int] = np.searchsorted(character_starts, byte_ends).tolist()
        return end_offsets

    def _infer_special_ids(self, special_tokens: Mapping[str, int]) -> None:
        self.special_ids = list(special_tokens.values())
        self.bos_id, self.eos_id, self.pad_id = (
            _find_token_id(special_tokens, names) for names in (_BOS_NAMES, _EOS_NAMES, _PAD_NAMES)
        )


class ByteTokenizer(Tokenizer):
    """Uses the value of each UTF-8 byte as its id."""

    vocab_size = 256
    has_single_byte_tokens = True

    def encode_texts(self, texts: list[str]) -> list[list[int]]:
        return [list(text.encode()) for text in texts]

    def _build_token_bytes(self) -> list[bytes]:
        return [bytes([byte]) for byte in range(self.vocab_size)]


class CharacterTokenizer(Tokenizer):
    """Maps characters to ids with a dict. A missing character becomes the unknown token, if any, or is dropped."""

    def __init__(self, vocabulary: Mapping[Any, Any]) -> None:
        _validate_vocabulary(vocabulary)
        self._vocabulary = {token: int(token_id) for token, token_id in vocabulary.items()}
        self.vocab_size = max(self._vocabulary.values()) + 1
        special_tokens = {token: token_id for token, token_id in self._vocabulary.items() if len(token) > 1}
        self._infer_special_ids(special_tokens)
        self.unknown_id = _find_token_id(special_tokens, _UNKNOWN_NAMES)
        unused_ids = set(range(self.vocab_size)).difference(self._vocabulary.values())
        self.special_ids = [*special_tokens.values(), *unused_ids]

    def encode_texts(self, texts: list[str]) -> list[list[int]]:
        return [[token_id for token_id in self._lookup_ids(text) if token_id is not None] for text in texts]

    def encode_with_offsets(self, texts: list[str]) -> list[EncodedText]:
        end_offsets = (
            [end for end, token_id in enumerate(self._lookup_ids(text), 1) if token_id is not None] for text in texts
        )
        return list(zip(self.encode_texts(texts), end_offsets, strict=True))

    def find_dropped_characters(self, text: str) -> list[str]:
        return list(set(text).difference(self._vocabulary)) if self.unknown_id is None else []

    def _lookup_ids(self, text: str) -> list[int | None]:
        return [self._vocabulary.get(character, self.unknown_id) for character in text]

    def _build_token_bytes(self) -> list[bytes]:
        bytes_by_id = {token_id: token.encode() for token, token_id in self._vocabulary.items()}
        return [bytes_by_id.get(token_id, b"") for token_id in range(self.vocab_size)]


def get_special_ids(tokenizer: Tokenizer | None) -> SpecialIds:
    """Return the BOS, EOS and padding ids, which the data readers need."""
    return SpecialIds() if tokenizer is None else SpecialIds(tokenizer.bos_id, tokenizer.eos_id, tokenizer.pad_id)


def compute_special_mask(ids: NDArray[Any], tokenizer: Tokenizer | None) -> NDArray[np.bool_]:
    """Return whether each of `ids` represents no text. All False if `tokenizer` is None."""
    if tokenizer is None:
        return np.zeros(len(ids), bool)
    chunks = np.array_split(ids, 16)  # bounds memory: `take` converts its indices to int64
    return np.concatenate([tokenizer.special_mask.take(chunk, mode="clip") for chunk in chunks])


def _find_token_id(special_tokens: Mapping[str, int], names: Sequence[str]) -> int | None:
    """Return the id of the first of `names` that is in `special_tokens`."""
    return next((special_tokens[name] for name in names if name in special_tokens), None)


def _validate_vocabulary(vocabulary: Mapping[Any, Any]) -> None:
    requirement = "A dict passed as tokenizer must map each character to a unique id, such as {'a': 0, 'b': 1}"
    for token, token_id in vocabulary.items():
        is_valid_token = isinstance(token, str) and _VOCABULARY_KEY_PATTERN.fullmatch(token)
        if not (is_valid_token and isinstance(token_id, Integral) and int(token_id) >= 0):
            raise ValueError(f"{requirement}; got {token!r}: {token_id!r:.40}.")
    if not any(len(token) == 1 for token in vocabulary):
        raise ValueError(f"{requirement}; got no single-character keys.")
    ((duplicate_id, token_count),) = Counter(vocabulary.values()).most_common(1)
    if token_count > 1:
        tokens = [token for token, token_id in vocabulary.items() if token_id == duplicate_id]
        raise ValueError(f"{requirement}; got id {duplicate_id} for each of {tokens[:5]}.")
