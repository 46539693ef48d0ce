"""Adapt the `tokenizer` argument to the `Tokenizer` interface.

Supports tokenizers, transformers, sentencepiece and tiktoken objects, their files, and the wrapper classes that
training frameworks put around them.
"""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, cast

from ppl_callbacks.patching import import_optional
from ppl_callbacks.tokenization.base import SPACE_MARKER, ByteTokenizer, CharacterTokenizer, EncodedText, Tokenizer

_MAX_SEARCH_DEPTH = 3  # torchtune nests its tokenizer two attributes deep
_SAMPLE_TEXT = " The  Café's 12345 ﬁsh,\n\tdon't: 日本語 🐕 "
_SUPPORTED_TYPES = (
    "a transformers tokenizer or its name, a tokenizers.Tokenizer, a sentencepiece processor, a tiktoken encoding, "
    "the path of a tokenizer.json or a sentencepiece model, 'bytes', or a dict of character to id"
)


def adapt_tokenizer(tokenizer: Any) -> Tokenizer:
    """Return the adapter for any documented type of `tokenizer`."""
    if isinstance(tokenizer, Tokenizer):
        return tokenizer
    if isinstance(tokenizer, Mapping):
        return CharacterTokenizer(tokenizer)
    if isinstance(tokenizer, str) and tokenizer == "bytes":
        return ByteTokenizer()
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = _load_tokenizer(tokenizer)
    create_adapter = _find_adapter_factory(tokenizer) or _unwrap_tokenizer
    return create_adapter(tokenizer)


def _load_tokenizer(name_or_path: str | os.PathLike[str]) -> Any:
    path = Path(name_or_path).expanduser()
    if path.is_file():
        return _load_tokenizer_file(path)
    if not path.is_dir() and not _could_be_hub_name(name_or_path):
        raise FileNotFoundError(f"No tokenizer file or directory exists at {path.absolute()}.")
    return import_optional("transformers", "hf").AutoTokenizer.from_pretrained(path if path.is_dir() else name_or_path)


def _could_be_hub_name(name: str | os.PathLike[str]) -> bool:
    if not isinstance(name, str):
        return False
    return name.count("/") < 2 and not name.startswith(("/", ".", "~")) and not name.endswith((".json", ".model", "/"))


def _load_tokenizer_file(path: Path) -> Any:
    if path.suffix == ".json":
        file_type = "tokenizer.json"
        load_file = import_optional("tokenizers", "hf").Tokenizer.from_file
    else:
        file_type = "sentencepiece model"
        load_file = import_optional("sentencepiece", "sentencepiece").SentencePieceProcessor
    try:
        return load_file(str(path))
    except Exception as error:  # tokenizers raises the base Exception class
        raise ValueError(
            f"{path} is not a valid {file_type} ({error}). "
            "Pass its directory, or load the tokenizer yourself and pass the object."
        ) from error


def _find_adapter_factory(tokenizer: Any) -> Callable[[Any], Tokenizer] | None:
    """Return the callable that adapts `tokenizer`, or None if it is not from a supported library."""
    # Match by class, because wrappers copy method names, and by class name, because each library is optional.
    factories: dict[tuple[str, str], Callable[[Any], Tokenizer]] = {
        ("transformers", "PreTrainedTokenizerBase"): _adapt_hf_tokenizer,
        ("tokenizers", "Tokenizer"): _FastAdapter,
        ("sentencepiece", "SentencePieceProcessor"): _SentencePieceAdapter,
        ("tiktoken", "Encoding"): _TiktokenAdapter,
    }
    class_keys = ((base.__module__.partition(".")[0], base.__name__) for base in type(tokenizer).__mro__)
    return next((factories[key] for key in class_keys if key in factories), None)


def _adapt_hf_tokenizer(hf_tokenizer: Any) -> Tokenizer:
    if hasattr(hf_tokenizer, "backend_tokenizer"):
        return _FastAdapter(hf_tokenizer.backend_tokenizer, hf_tokenizer)
    return _SlowAdapter(hf_tokenizer)


def _attach_hf_tokenizer(adapter: Tokenizer, hf_tokenizer: Any) -> None:
    """Store `hf_tokenizer` on `adapter`, and copy its special token ids."""
    added_special_ids = [token_id for token_id, token in hf_tokenizer.added_tokens_decoder.items() if token.special]
    adapter.hf_tokenizer = hf_tokenizer
    adapter.special_ids = {*added_special_ids, *hf_tokenizer.all_special_ids}
    adapter.bos_id = hf_tokenizer.bos_token_id
    adapter.eos_id = hf_tokenizer.eos_token_id
    adapter.pad_id = hf_tokenizer.pad_token_id


def _decode_sentencepiece_token(token: str) -> bytes:
    """Return the bytes of a SentencePiece-style token, such as `▁the` or `<0x0A>`."""
    if len(token) == 6 and token.startswith("<0x") and token.endswith(">"):
        return bytes.fromhex(token[3:5])
    return token.replace(SPACE_MARKER, " ").encode()


class _FastAdapter(Tokenizer):
    """Adapts a `tokenizers.Tokenizer`, standalone or as the backend of `hf_tokenizer`."""

    def __init__(self, original: Any, hf_tokenizer: Any = None) -> None:
        self._backend = backend = _copy_backend(original)
        self._split_special_tokens = bool(getattr(hf_tokenizer, "split_special_tokens", False))
        backend.encode_special_tokens = self._split_special_tokens
        model, pipeline = backend.model, (original.normalizer, original.pre_tokenizer, original.decoder)
        self._pipeline_json = b"".join(stage.__getstate__() for stage in pipeline if stage is not None).decode()
        self._subword_prefix = getattr(model, "continuing_subword_prefix", None) or ""
        self._word_suffix = getattr(model, "end_of_word_suffix", None) or ""
        self._is_word_level = type(model).__name__ == "WordLevel"
        self.vocab_size = max(backend.get_vocab().values()) + 1
        self.uses_space_marker = SPACE_MARKER in self._pipeline_json
        self.unknown_id = _get_unknown_id(backend)
        prefix_id = _find_prefix_id(backend, original.post_processor)
        if hf_tokenizer is not None:
            _attach_hf_tokenizer(self, hf_tokenizer)
        else:
            special_tokens = {
                token.content: token_id
                for token_id, token in backend.get_added_tokens_decoder().items()
                if token.special
            }
            self._infer_special_ids(special_tokens)
            if prefix_id is not None:
                self.bos_id = prefix_id
            padding = original.padding or {}
            self.pad_id = special_tokens.get(padding.get("pad_token"), self.pad_id)
        self.adds_bos = prefix_id is not None and prefix_id == self.bos_id
        self._encodable_characters: set[str] = set()
        # transformers builds such a tokenizer from a directory without tokenizer files.
        if self.vocab_size <= len(set(self.special_ids)):
            raise ValueError(
                "tokenizer has no vocabulary other than special tokens. "
                "If it was loaded from a checkpoint directory, load it from another source."
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._backend.encode_special_tokens = self._split_special_tokens  # the backend does not pickle this flag

    def encode_texts(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_with_offsets(self, texts: list[str]) -> list[EncodedText]:
        encodings = self._backend.encode_batch(texts, add_special_tokens=False)
        return [(encoding.ids, [end for _, end in encoding.offsets]) for encoding in encodings]

    def find_dropped_characters(self, text: str) -> list[str]:
        if self.unknown_id is not None or getattr(self._backend.model, "byte_fallback", False):
            return []
        unchecked = set(text) - self._encodable_characters
        dropped = [character for character in unchecked if not self._can_encode(character)]
        self._encodable_characters |= unchecked.difference(dropped)
        return dropped

    def _can_encode(self, character: str) -> bool:
        backend = self._backend
        text = backend.normalizer.normalize_str(character) if backend.normalizer else character
        words = [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)] if backend.pre_tokenizer else [text]
        spans = (token.offsets for word in words for token in backend.model.tokenize(word))
        return bool(sum(end - start for start, end in spans) >= len("".join(words).encode()))

    def _build_token_bytes(self) -> list[bytes]:
        tokens = [self._backend.id_to_token(token_id) or "" for token_id in range(self.vocab_size)]
        if '"ByteLevel"' in self._pipeline_json:
            # GPT-2's alphabet maps printable bytes to themselves, and the others to code points above U+00FF.
            printable_bytes = [*range(33, 127), *range(161, 173), *range(174, 256)]
            byte_by_code_point = dict(enumerate(sorted(set(range(256)) - set(printable_bytes)), 256))
            token_bytes = [token.translate(byte_by_code_point).encode("latin-1", "replace") for token in tokens]
        elif prefix := self._subword_prefix:
            token_bytes = [
                (token.removeprefix(prefix) if token.startswith(prefix) else " " + token).encode() for token in tokens
            ]
        elif self._is_word_level and not self.uses_space_marker and " " not in tokens:
            token_bytes = [f" {token}".encode() for token in tokens]
        else:
            token_bytes = [_decode_sentencepiece_token(token) for token in tokens]
        if self._word_suffix:
            token_bytes = [token.replace(self._word_suffix.encode(), b" ") for token in token_bytes]
        decode_token = _decode_sentencepiece_token if self.uses_space_marker else str.encode
        for token_id, token in self._backend.get_added_tokens_decoder().items():
            token_bytes[token_id] = decode_token(token.content)
        return token_bytes


def _copy_backend(original: Any) -> Any:
    """Return a copy without truncation, padding, BPE dropout or the post-processor, which may trim offsets."""
    shallow_copy, added_tokens = type(original)(original.model), original.get_added_tokens_decoder()
    shallow_copy.normalizer, shallow_copy.pre_tokenizer = original.normalizer, original.pre_tokenizer
    shallow_copy.add_tokens([added_tokens[token_id] for token_id in sorted(added_tokens)])
    if shallow_copy.get_added_tokens_decoder() == added_tokens and not getattr(original.model, "dropout", None):
        return shallow_copy  # shares the vocabulary, which can take most of a second to copy
    config = json.loads(original.to_str()) | dict.fromkeys(("truncation", "padding", "post_processor"))
    config["model"].pop("dropout", None)
    return type(original).from_str(json.dumps(config))


def _get_unknown_id(backend: Any) -> int | None:
    model = backend.model
    if hasattr(model, "unk_token"):
        return cast(int | None, backend.token_to_id(model.unk_token)) if model.unk_token else None
    return cast(int | None, json.loads(model.__getstate__())["unk_id"])  # Unigram has no attribute for it


def _find_prefix_id(backend: Any, post_processor: Any) -> int | None:
    """Return the id of the special token that `post_processor` prepends to a text, if any."""
    if post_processor is None:
        return None
    encoding = post_processor.process(backend.encode("a"))
    return int(encoding.ids[0]) if encoding.special_tokens_mask[:1] == [1] else None


class _SlowAdapter(Tokenizer):
    """Adapts a pure-Python transformers tokenizer, which reports no offsets."""

    def __init__(self, hf_tokenizer: Any) -> None:
        self.vocab_size = max(hf_tokenizer.get_vocab().values()) + 1
        self.uses_space_marker = hasattr(hf_tokenizer, "sp_model")
        _attach_hf_tokenizer(self, hf_tokenizer)
        self.adds_bos = hf_tokenizer.encode("a")[:1] == [self.bos_id]
        if hf_tokenizer.unk_token_id not in (self.bos_id, self.eos_id):
            self.unknown_id = hf_tokenizer.unk_token_id

    def encode_texts(self, texts: list[str]) -> list[list[int]]:
        return [self.hf_tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts]

    def encode_with_offsets(self, texts: list[str]) -> list[EncodedText]:
        encodings = super().encode_with_offsets(texts)
        for text, (ids, _) in zip(texts, encodings, strict=True):
            if self.decode_bytes(ids).removeprefix(b" ") != text.encode().removeprefix(b" "):
                raise ValueError(
                    f"Cannot count the bytes of {text[:40]!r}: {type(self.hf_tokenizer).__name__} changes the text "
                    "and reports no offsets. Pass its fast version or its sentencepiece processor as tokenizer."
                )
        return encodings

    def _build_token_bytes(self) -> list[bytes]:
        tokens = [token or "" for token in self.hf_tokenizer.convert_ids_to_tokens(list(range(self.vocab_size)))]
        if self.uses_space_marker:
            return [_decode_sentencepiece_token(token) for token in tokens]
        # A single byte of a multibyte character decodes to ""; byte-level vocabularies store it as Latin-1.
        return [
            self.hf_tokenizer.convert_tokens_to_string([token]).encode() or token.encode("latin-1", "replace")
            for token in tokens
        ]


class _SentencePieceAdapter(Tokenizer):
    """Adapts a `sentencepiece.SentencePieceProcessor`."""

    uses_space_marker = True

    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self.vocab_size = processor.get_piece_size()
        role_ids = (processor.bos_id(), processor.eos_id(), processor.unk_id(), processor.pad_id())
        self.bos_id, self.eos_id, self.unknown_id, self.pad_id = (i if i >= 0 else None for i in role_ids)
        self.special_ids = [token_id for token_id in range(self.vocab_size) if processor.is_control(token_id)]
        self.adds_bos = self.bos_id is not None
        self._encode_options = dict.fromkeys(("add_bos", "add_eos", "reverse", "enable_sampling"), False)

    def encode_texts(self, texts: list[str]) -> list[list[int]]:
        return list(self._processor.encode(texts, out_type=int, **self._encode_options))

    def encode_with_offsets(self, texts: list[str]) -> list[EncodedText]:
        encodings: list[EncodedText] = []
        for mapping in self._processor.encode(texts, out_type="offset_mapping", **self._encode_options):
            # When a character is split into byte tokens, all but the last have an empty span at its start.
            spans = zip(mapping["ids"], mapping["offsets"], strict=True)
            end_offsets = [max(end, start + self._processor.is_byte(token_id)) for token_id, (start, end) in spans]
            encodings.append((mapping["ids"], end_offsets))
        return encodings

    def _build_token_bytes(self) -> list[bytes]:
        return [_decode_sentencepiece_token(self._processor.id_to_piece(i)) for i in range(self.vocab_size)]


class _TiktokenAdapter(Tokenizer):
    """Adapts a `tiktoken.Encoding`."""

    def __init__(self, encoding: Any) -> None:
        self._encoding = encoding
        self.vocab_size = encoding.n_vocab
        self._infer_special_ids({name: encoding.encode_single_token(name) for name in encoding.special_tokens_set})

    def encode_texts(self, texts: list[str]) -> list[list[int]]:
        return [self._encoding.encode(text, allowed_special="all") for text in texts]

    def _build_token_bytes(self) -> list[bytes]:
        token_bytes = [b""] * self.vocab_size  # the ids may not be contiguous
        for token in (*self._encoding.token_byte_values(), *map(str.encode, self._encoding.special_tokens_set)):
            token_bytes[self._encoding.encode_single_token(token)] = token
        return token_bytes


def _unwrap_tokenizer(wrapper: Any) -> Tokenizer:
    """Return an adapter for the nested tokenizer that matches `wrapper.encode`, with the wrapper's special ids."""
    class_name = type(wrapper).__name__
    message = f"tokenizer must be {_SUPPORTED_TYPES}; got {class_name}."
    for attribute_path, adapter in _iter_nested_adapters(wrapper):
        _copy_wrapper_special_ids(adapter, wrapper)
        if attribute_path == ".tokenizer" and not hasattr(wrapper, "encode"):  # a transformers processor
            return adapter
        try:
            encoding = wrapper.encode(_SAMPLE_TEXT)
            wrapper_ids = [int(token_id) for token_id in getattr(encoding, "ids", encoding)]
        except Exception as error:  # a wrapper can raise any exception type
            reason = f"could not be verified against {class_name}.encode(text) ({error})"
        else:
            adapter_ids = adapter.encode_texts([_SAMPLE_TEXT])[0]
            if _remove_special_ids(wrapper_ids, adapter) == _remove_special_ids(adapter_ids, adapter):
                adapter.adds_bos = wrapper_ids[:1] == [adapter.bos_id]
                return adapter
            reason = f"returns different ids from {class_name}.encode"
        message = (
            f"The tokenizer inside {class_name} {reason}. If the model uses its ids, pass tokenizer{attribute_path} "
            "directly. Otherwise pass rows of ids and no tokenizer, which gives perplexity but no bits per byte."
        )
    raise TypeError(message)


def _iter_nested_adapters(wrapper: Any) -> Iterator[tuple[str, Tokenizer]]:
    """Yield the attribute path and the adapter of each supported tokenizer under `wrapper`, breadth first."""
    frontier, visited_ids = [("", wrapper)], {id(wrapper)}
    for _ in range(_MAX_SEARCH_DEPTH):
        children = [
            (f"{path}.{name}", value) for path, parent in frontier for name, value in _get_attributes(parent).items()
        ]
        frontier = []
        for path, value in children:
            if id(value) in visited_ids:
                continue
            visited_ids.add(id(value))
            if create_adapter := _find_adapter_factory(value):
                yield path, create_adapter(value)
            else:
                frontier.append((path, value))


def _get_attributes(instance: Any) -> dict[str, Any]:
    """Return the stored attributes of `instance`. Properties run code, so only `tokenizer` is read among them."""
    slot_names = (name for base in type(instance).__mro__ for name in vars(base).get("__slots__", ()))
    names = ["tokenizer", *slot_names] if hasattr(type(instance), "tokenizer") else slot_names
    return {name: getattr(instance, name, None) for name in names} | dict(getattr(instance, "__dict__", {}))


def _copy_wrapper_special_ids(adapter: Tokenizer, wrapper: Any) -> None:
    bos_id, eos_id, pad_id = (_get_wrapper_token_id(wrapper, role) for role in ("bos", "eos", "pad"))
    adapter.bos_id = adapter.bos_id if bos_id is None else bos_id
    adapter.eos_id = adapter.eos_id if eos_id is None else eos_id
    adapter.special_ids = {
        *adapter.special_ids,
        *(token_id for token_id in (bos_id, eos_id) if token_id is not None and token_id < adapter.vocab_size),
    }
    # Some wrappers pad with id 0 even if it is a text token, which must never be treated as padding.
    if pad_id is not None and (pad_id >= adapter.vocab_size or pad_id in adapter.special_ids):
        adapter.pad_id = pad_id


def _get_wrapper_token_id(wrapper: Any, role: str) -> int | None:
    for name in (f"{role}_id", f"{role}_token_id", f"get_{role}_token_id"):
        value = getattr(wrapper, name, None)
        value = value() if callable(value) else value
        if isinstance(value, Integral) and int(value) >= 0:
            return int(value)
    return None


def _remove_special_ids(ids: Sequence[int], adapter: Tokenizer) -> list[int]:
    special_ids = {*adapter.special_ids, adapter.bos_id, adapter.eos_id}
    return [token_id for token_id in ids if token_id not in special_ids]
