"""Validation and normalization of rows that hold a chat, a multiple-choice question or a preference pair."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

type Message = dict[str, Any]

CHAT_COLUMNS = ("messages", "conversations")
_PREFERENCE_COLUMNS = ("chosen", "rejected")
_MEDIA_COLUMNS = ("image", "images", "audio", "audios", "video", "videos")
_TOOL_ROLES = ("tool", "function", "ipython")
_ROLES = ("system", "developer", "user", "assistant", *_TOOL_ROLES)
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_TEXT_PART_TYPES = ("text", "thinking")
_PARTIAL_TURN_OPTIONS = ("add_generation_prompt", "continue_final_message")


@dataclass(frozen=True, slots=True)
class Chat:
    """A conversation in which the assistant's turns are scored."""

    messages: list[Message]
    prompt_message_count: int = 0  # assistant turns among these leading messages are not scored
    tools: Any = None
    template_options: dict[str, Any] = field(default_factory=dict)

    @property
    def scored_turns(self) -> list[int]:
        """The indices of the messages to score."""
        turns = enumerate(self.messages[self.prompt_message_count :], self.prompt_message_count)
        return [index for index, turn in turns if turn["role"] == "assistant" and turn.get("weight") != 0]

    @property
    def size(self) -> int:
        """The approximate length in characters."""
        return sum(len(str(message.get("content"))) for message in self.messages)

    @property
    def scored_size(self) -> int:
        """The part of `size` that is scored."""
        return sum(len(str(self.messages[index].get("content"))) for index in self.scored_turns)

    @property
    def fingerprint_inputs(self) -> list[Any]:
        """The values that are hashed into the fingerprint."""
        inputs = [[_drop_nulls(turn) for turn in self.messages], self.prompt_message_count, self.tools]
        has_masked_turn = any(turn["role"] == "assistant" and turn.get("weight") == 0 for turn in self.messages)
        # Appended only when they affect the score, so that other chats still match stored fingerprints.
        if self.template_options or has_masked_turn:
            inputs += [self.template_options, self.scored_turns]
        return inputs


def is_chat(value: Any) -> bool:
    """Whether `value` is a non-empty list of messages."""
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(item, Mapping) for item in value)


def has_value(record: Mapping[str, Any], column: str) -> bool:
    """Whether `record[column]` is neither null nor empty, as unused cells are in a table of mixed row types."""
    return _to_builtin(record.get(column)) not in (None, "")


def read_chat(messages: Sequence[Mapping[str, Any]], prompt_message_count: int, record: Mapping[str, Any]) -> Chat:
    """Return `messages` as a `Chat`, with the system prompt, tools and template options from `record`."""
    for column in _MEDIA_COLUMNS:
        value = record.get(column)
        if value is not None and not (isinstance(value, list | str) and not value):
            raise ValueError(f"the row has {column!r}, but only text can be scored; remove such rows")
    turns = [_normalize_message(message) for message in messages]
    if "from" in messages[0] and record.get("system") and turns[0]["role"] != "system":
        turns.insert(0, _normalize_message({"role": "system", "content": record["system"]}))
        prompt_message_count += 1

    options = _drop_nulls(_read_json_column(record, "chat_template_kwargs", Mapping) or {})
    for name in _PARTIAL_TURN_OPTIONS:
        if options.pop(name, False):
            raise ValueError(f"'chat_template_kwargs' sets {name!r}, but whole turns are scored; remove it")
    tools = options.pop("tools", _read_json_column(record, "tools", Sequence))
    return Chat(turns, prompt_message_count, tools, options)


def _normalize_message(raw_message: Mapping[str, Any]) -> Message:
    message = {_SHAREGPT_KEYS.get(key, key): value for key, value in _drop_nulls(raw_message).items()}
    role = message["role"] = _SHAREGPT_ROLES.get(str(message.get("role")), message.get("role"))
    if role not in _ROLES:
        raise ValueError(f"a message's 'role' must be one of {(*_ROLES, *_SHAREGPT_ROLES)}, got {role!r}")
    if "content" not in message and not message.get("tool_calls"):
        raise ValueError(f"a message has no 'content'; its keys are {list(raw_message)}")
    if message.get("tool_responses"):
        raise ValueError("'tool_responses' is not supported; pass each as a separate message with the role 'tool'")
    if "content" in raw_message:
        message.setdefault("content", None)  # some templates test it for null
    if message.get("weight", 0) not in ((0, 1) if role == "assistant" else (0,)):
        raise ValueError(
            f"a message with the role {role!r} has 'weight' {message['weight']!r}; "
            "only assistant turns are scored, and their weight must be 1 (scored) or 0 (not scored)"
        )
    content = message.get("content")
    is_tool_data = role in _TOOL_ROLES and not _has_content_parts(content)
    if not isinstance(content, str | None) and not is_tool_data:
        message["content"] = _normalize_text_parts(content)
    return message


def _has_content_parts(content: Any) -> bool:
    """Whether tool output is a list of content parts, whose 'type' names one of their keys, or arbitrary data."""
    return is_chat(content) and all(str(part.get("type")) in (*part, *_MEDIA_COLUMNS) for part in content)


def _normalize_text_parts(content: Any) -> list[dict[str, Any]]:
    if not is_chat(content):
        raise ValueError(f"a message's 'content' must be text or a list of parts, got {content!r:.60}")
    for part in content:
        part_type = part.get("type")
        if part_type not in _TEXT_PART_TYPES:
            raise ValueError(
                f"a message has a part of type {part_type!r}, but only text can be scored; remove such rows"
            )
        if not isinstance(part.get(part_type), str):
            raise ValueError(f"a part of type {part_type!r} must have a string at {part_type!r}, got {part!r:.60}")
    return [_drop_nulls(part) for part in content]


def _read_json_column(record: Mapping[str, Any], column: str, expected_type: type) -> Any:
    """Return `record[column]`, parsing it if it is a JSON string, as values whose schema varies by row often are."""
    value = record.get(column)
    if isinstance(value, str):
        try:
            value = json.loads(value or "null")
        except json.JSONDecodeError as error:
            raise ValueError(f"{column!r} is a string but not JSON ({error})") from None
    if isinstance(value, str) or not (value is None or isinstance(value, expected_type)):
        raise ValueError(f"{column!r} must be {'a dict' if expected_type is Mapping else 'a list'}, got {value!r:.60}")
    return value


def _drop_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the null keys that Arrow adds to unify schemas, since templates assume that a present key has a value."""
    return {key: value for key, value in values.items() if value is not None}


def is_question(record: Mapping[str, Any]) -> bool:
    """Whether `record` has choices and no text or completion."""
    has_text = any(has_value(record, column) for column in ("text", "completion"))
    return not has_text and any(has_value(record, column) for column in ("choices", *_PREFERENCE_COLUMNS))


def read_question(record: Mapping[str, Any], prompt_column: str) -> tuple[list[str | Chat], int | None]:
    """Return each choice appended to the prompt, correct choice first, and the prompt's length if it is text."""
    if has_value(record, "choices"):
        choices = _read_choices(record)
    else:
        choices = {repr(column): _get_question_field(record, column) for column in _PREFERENCE_COLUMNS}
    if all(is_chat(choice) for choice in choices.values()):
        return _build_choice_chats(record, prompt_column, choices), None
    prompt = _get_question_field(record, prompt_column)
    for label, choice in choices.items():
        if isinstance(choice, str | list) and not choice:
            raise ValueError(f"{label} is empty, so it has no probability to compare; remove such rows")
        if not (isinstance(prompt, str) and isinstance(choice, str)):
            raise ValueError(
                f"{prompt_column!r} and the choices must all be text or all be lists of messages, "
                f"got {type(prompt).__name__} and, in {label}, {type(choice).__name__}"
            )
    return [prompt + choice for choice in choices.values()], len(prompt)


def _read_choices(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return the choices, correct choice first, keyed by their labels in error messages."""
    choices, answer = _get_question_field(record, "choices"), _get_question_field(record, "answer")
    if not isinstance(choices, list | tuple) or len(choices) < 2:
        raise ValueError(f"'choices' must be a list of two or more, got {choices!r:.60}")
    # A string of digits is rejected too: it may be a 1-based index or the text of a choice.
    if isinstance(answer, bool) or not isinstance(answer, int | float) or answer not in range(len(choices)):
        is_letter = isinstance(answer, str) and len(answer) == 1 and answer.isalpha()
        hint = '. Convert a letter with `ord(answer.upper()) - ord("A")`' if is_letter else ""
        raise ValueError(
            f"'answer' must be the index of the correct choice, an integer from 0 to {len(choices) - 1}, "
            f"got {answer!r:.60}{hint}"
        )
    order = sorted(range(len(choices)), key=lambda index: index != answer)
    return {f"choice {index}": _to_builtin(choices[index]) for index in order}


def _build_choice_chats(record: Mapping[str, Any], prompt_column: str, choices: dict[str, Any]) -> list[str | Chat]:
    prompt, prefix_length = _to_builtin(record.get(prompt_column)), 0
    if not is_chat(prompt):  # TRL's implicit prompt: each choice is the entire conversation
        prompt, prefix_length = [], _get_common_prefix_length(list(choices.values()))
        if not prefix_length:
            raise ValueError(
                f"the choices are lists of messages, so {prompt_column!r} must be a list of messages too, "
                "or all choices must start with the prompt's messages"
            )
    chats: list[str | Chat] = []
    for label, choice in choices.items():
        chat = read_chat([*prompt, *choice], len(prompt) + prefix_length, record)
        if not any(chat.messages[i].get("content") or chat.messages[i].get("tool_calls") for i in chat.scored_turns):
            raise ValueError(f"{label} is empty: it has no assistant content after the prompt; remove such rows")
        chats.append(chat)
    return chats


def _get_common_prefix_length(conversations: list[Any]) -> int:
    """Return the number of leading messages common to all `conversations`, never counting one's last message."""
    max_length = min(map(len, conversations)) - 1
    first = conversations[0]
    return next((i for i in range(max_length) if any(other[i] != first[i] for other in conversations)), max_length)


def _get_question_field(record: Mapping[str, Any], column: str) -> Any:
    if record.get(column) is None:
        raise ValueError(
            f"no value for {column!r}; the columns are {list(record)}. A question requires 'prompt', 'choices' and "
            "'answer', or 'prompt', 'chosen' and 'rejected'"
        )
    return _to_builtin(record[column])


def _to_builtin(value: Any) -> Any:
    """Convert an array or NumPy scalar, from a DataFrame or a formatted dataset, to a built-in type."""
    return value.tolist() if hasattr(value, "tolist") else value
