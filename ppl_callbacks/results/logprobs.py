"""Build a `Result` from the token log-probabilities that a serving API returns."""

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, NamedTuple

from ppl_callbacks.config import validate_count
from ppl_callbacks.data.documents import compute_fingerprint
from ppl_callbacks.results.result import Result


class _Token(NamedTuple):
    logprob: Any
    data: bytes  # empty for a special token, or if the token's text is not given


def from_logprobs(logprobs: Any, text: str | None = None, *, skip: int = 0, prompt: str | None = None) -> Result:
    """Score one response from its natural-log probabilities.

    Args:
        logprobs: A list of numbers; or an OpenAI chat or completions response, one of its choices, or that
            choice's `logprobs`, as a dict or a client's object. A null first entry is not scored.
        text: The text of the scored tokens. Bits per byte needs it only if `logprobs` does not contain the tokens.
        skip: The number of leading tokens that are an echoed prompt.
        prompt: The echoed prompt itself, instead of `skip`. A token that spans its end is scored.
    """
    validate_count("skip", skip, 0)
    tokens = _parse_tokens(logprobs.model_dump() if hasattr(logprobs, "model_dump") else logprobs)
    if prompt is not None:
        if skip:
            raise ValueError("Pass either skip= or prompt=, not both.")
        skip = _count_prompt_tokens(tokens, prompt.encode())
    if not skip and tokens and tokens[0].logprob is None:
        skip = 1
    scored_tokens = tokens[skip:]
    if not scored_tokens:
        raise ValueError(f"Nothing to score: logprobs has {len(tokens)} tokens, of which {skip} are skipped.")
    for index, token in enumerate(scored_tokens, skip):
        if not isinstance(token.logprob, Real) or not float(token.logprob) <= 1e-4:
            raise ValueError(f"Entry {index} of logprobs must be a log-probability, at most 0; got {token.logprob!r}.")
    text_bytes = b"".join(token.data for token in scored_tokens) if text is None else text.encode()
    # If the text comes from the tokens, a token without bytes is a special token.
    text_tokens = [token for token in scored_tokens if token.data] if text is None and text_bytes else scored_tokens
    decoded_text = text_bytes.decode(errors="replace")
    return Result(
        nats=-math.fsum(token.logprob for token in scored_tokens),
        text_nats=-math.fsum(token.logprob for token in text_tokens),
        tokens=len(scored_tokens),
        bytes=len(text_bytes),
        characters=len(decoded_text),
        words=len(decoded_text.split()),
        fingerprint=compute_fingerprint([decoded_text, [token.data.hex() for token in tokens], skip]),
        text_fingerprint=compute_fingerprint([decoded_text]),
    )


def _parse_tokens(source: Any) -> list[_Token]:
    if isinstance(source, Mapping):
        if "choices" in source:
            if len(source["choices"]) != 1:
                raise ValueError(f"logprobs must have 1 choice, got {len(source['choices'])}. Pass one at a time.")
            return _parse_tokens(source["choices"][0])
        if (logprobs := source.get("token_logprobs")) is not None:
            texts = source.get("tokens") or [""] * len(logprobs)
            return [_Token(logprob, _parse_token_bytes(text)) for logprob, text in zip(logprobs, texts, strict=True)]
        source = source.get("logprobs") or source.get("content") or source.get("refusal")
        if isinstance(source, Mapping):
            return _parse_tokens(source)
    if not isinstance(source, Iterable) or isinstance(source, str):
        raise ValueError("logprobs contains no log-probabilities. Did the request ask for logprobs?")
    return [_parse_entry(entry) for entry in (source.tolist() if hasattr(source, "tolist") else source)]


def _parse_entry(entry: Any) -> _Token:
    entry = entry.model_dump() if hasattr(entry, "model_dump") else entry
    if not isinstance(entry, Mapping):
        return _Token(entry, b"")
    data = entry.get("bytes")
    return _Token(entry.get("logprob"), _parse_token_bytes(entry.get("token", "")) if data is None else bytes(data))


def _parse_token_bytes(token: str) -> bytes:
    """Return the bytes of `token`. The API escapes a partial character as `bytes:\\xe2\\x80`."""
    if token.startswith("bytes:") and "\\x" in token:
        return token.removeprefix("bytes:").encode().decode("unicode_escape").encode("latin-1")
    return token.encode()


def _count_prompt_tokens(tokens: list[_Token], prompt: bytes) -> int:
    """Return the number of leading `tokens` that lie entirely within `prompt`."""
    if not b"".join(token.data for token in tokens).startswith(prompt):
        raise ValueError(
            "The tokens in logprobs do not start with the prompt. If it was echoed, pass its token count as skip=."
        )
    end_offset = 0
    for index, token in enumerate(tokens):
        end_offset += len(token.data)
        if end_offset > len(prompt):
            return index
    return len(tokens)
