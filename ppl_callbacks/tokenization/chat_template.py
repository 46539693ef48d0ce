"""Render a conversation with its chat template, and locate the spans that the assistant wrote.

A turn starts where its generation prompt ends, and stops where the conversation would end if that turn were the last.
Those partial renderings are not always prefixes of the full one, because templates drop earlier reasoning and move
tools and system prompts. So sentinel tags are inserted around each message's content, and each partial rendering is
aligned with the full one at the last tag that both contain, then matched character by character.
"""

import json
import re
from collections.abc import Container, Iterator
from datetime import datetime
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

from ppl_callbacks.data.chat_rows import Chat, Message
from ppl_callbacks.patching import import_optional

type Span = tuple[int, int]

# Tags are alphanumeric, so trimming, JSON encoding and repr preserve them.
_TAG_PATTERN = re.compile(r"zQ7x(\d+)(open|close|call)x7Qz")
_MARKER_PATTERN = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")  # such as <|im_end|> or [/INST]
_MAX_MARKER_LENGTH = 64
_GENERATION_BLOCK_PATTERN = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_STRFTIME_NOW_PATTERN = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
# A held-out set must not depend on the current date. Llama's templates use this date if `strftime_now` is undefined.
_FIXED_DATE = datetime(2024, 7, 26)


def render_chat(chat: Chat, tokenizer: Any) -> tuple[str, list[Span]]:
    """Return the text of `chat` under the template of a transformers `tokenizer`, and the character spans to score."""
    template = _ChatTemplate(chat, tokenizer)
    messages = _convert_messages(chat.messages, template)
    locator = _TurnLocator(messages, template)
    generation_spans = template.find_generation_spans(messages)
    turns = chat.scored_turns
    if generation_spans is None:
        spans = [span for turn in turns for span in locator.find_spans(turn)]
    else:
        try:
            spans = [span for turn in turns for span in locator.clip_generation_spans(turn, generation_spans)]
        except import_optional("jinja2", "hf").TemplateError:
            # Some templates reject a partial conversation, such as a single greeting. Their generation spans still
            # apply if every assistant turn is scored.
            if len(turns) < sum(message["role"] == "assistant" for message in messages):
                raise
            spans = generation_spans
    return locator.text, [(start, stop) for start, stop in spans if start < stop]


class _Tag(NamedTuple):
    """A sentinel string that marks the start or end of a message's content, or the name in its tool call."""

    message_index: int
    kind: str  # "open", "close" or "call"

    def __str__(self) -> str:
        return f"zQ7x{self.message_index}{self.kind}x7Qz"


class _Rendering(NamedTuple):
    """A template's output with the tags removed, and the offset in it of each tag's first occurrence."""

    text: str
    tag_offsets: dict[_Tag, int]


def _extract_tags(output: str) -> _Rendering:
    """Remove the tags from a template's `output`, and record their offsets."""
    tag_offsets: dict[_Tag, int] = {}
    removed_length = 0
    for match in _TAG_PATTERN.finditer(output):
        tag_offsets.setdefault(_Tag(int(match[1]), match[2]), match.start() - removed_length)
        removed_length += len(match[0])
    return _Rendering(_TAG_PATTERN.sub("", output), tag_offsets)


def _iter_tags(messages: list[Message]) -> Iterator[_Tag]:
    """Yield every tag that can be inserted into `messages`."""
    for index, message in enumerate(messages):
        content = message.get("content")
        if _is_part_list(content):
            content = "".join(part.get("text", "") for part in message["content"])
        # An empty reply is not tagged, because templates render empty and nonempty replies differently.
        if isinstance(content, str) and (content.strip() or message["role"] != "assistant"):
            yield from (_Tag(index, "open"), _Tag(index, "close"))
        if message.get("tool_calls"):
            yield _Tag(index, "call")


def _insert_tags(messages: list[Message], tags: Container[_Tag]) -> list[Message]:
    """Return copies of `messages` with `tags` inserted."""
    tagged_messages = []
    for index, message in enumerate(messages):
        open_tag, close_tag, call_tag = (
            str(_Tag(index, kind)) if _Tag(index, kind) in tags else "" for kind in ("open", "close", "call")
        )
        message = dict(message)
        if open_tag or close_tag:
            message["content"] = _tag_content(message["content"], open_tag, close_tag)
        if call_tag:
            message["tool_calls"] = [_tag_tool_call(tool_call, call_tag) for tool_call in message["tool_calls"]]
        tagged_messages.append(message)
    return tagged_messages


def _tag_content(content: Any, open_tag: str, close_tag: str) -> Any:
    if isinstance(content, str):  # leading and trailing whitespace stays outside the tags, since many templates trim it
        stop = len(content.rstrip())
        start = stop - len(content.strip())
        return content[:start] + open_tag + content[start:stop] + close_tag + content[stop:]
    parts = [dict(part) for part in content]
    if text_parts := [part for part in parts if "text" in part]:
        text_parts[0]["text"] = _tag_content(text_parts[0]["text"], open_tag, "")
        text_parts[-1]["text"] = _tag_content(text_parts[-1]["text"], "", close_tag)
    return parts


def _tag_tool_call(tool_call: dict[str, Any], tag: str) -> dict[str, Any]:
    if tool_call.get("function"):
        return {**tool_call, "function": _tag_tool_call(tool_call["function"], tag)}
    return {**tool_call, "name": f"{tool_call.get('name', '')}{tag}"}


def _is_part_list(content: Any) -> bool:
    """Return whether `content` is a list of parts that each hold a string under the key named by their `type`."""
    return isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get(str(part.get("type"))), str) for part in content
    )


class _ChatTemplate:
    """A chat template bound to one row's tools and options."""

    def __init__(self, chat: Chat, tokenizer: Any) -> None:
        options = dict(chat.template_options)
        template_override = options.pop("chat_template", None)
        if tokenizer is None or not (template_override or getattr(tokenizer, "chat_template", None)):
            raise ValueError("rows of messages require a transformers tokenizer with a chat template")
        tools = chat.tools or None  # Llama's templates render the tool instructions even for an empty list
        source = tokenizer.get_chat_template(template_override, tools=tools)
        self._source = _STRFTIME_NOW_PATTERN.sub(lambda match: json.dumps(_FIXED_DATE.strftime(match[2])), source)
        self._variables = {**tokenizer.special_tokens_map, **options, "tools": tools}
        self._render_jinja = import_optional("transformers.utils.chat_template_utils", "hf").render_jinja_template

    def render_text(self, messages: list[Message], *, add_generation_prompt: bool = False) -> str:
        """Return `messages` as the model reads them, optionally followed by the prompt for a reply."""
        return str(self._apply_template(messages, add_generation_prompt=add_generation_prompt)[0][0])

    def render_tagged(self, tagged_messages: list[Message], *, add_generation_prompt: bool = False) -> _Rendering:
        """Render `tagged_messages`, and extract their tags."""
        return _extract_tags(self.render_text(tagged_messages, add_generation_prompt=add_generation_prompt))

    def find_generation_spans(self, messages: list[Message]) -> list[Span] | None:
        """Return the spans of the `{% generation %}` blocks, or None if the template has no such block."""
        if not _GENERATION_BLOCK_PATTERN.search(self._source):
            return None
        return list(self._apply_template(messages, return_assistant_tokens_mask=True)[1][0])

    def _apply_template(self, messages: list[Message], **options: bool) -> Any:
        return self._render_jinja([messages], chat_template=self._source, **self._variables, **options)


def _convert_messages(messages: list[Message], template: _ChatTemplate) -> list[Message]:
    """Return `messages` with their content unchanged, as strings or as parts: whichever `template` omits least of.

    A template that expects one format may silently drop the other, or render it as a Python list.
    """
    candidates, errors = [], []
    for convert_message in (dict, _convert_to_string, _convert_to_single_part):
        converted = [convert_message(message) for message in messages]
        try:
            if _renders_raw_parts(converted, template):
                continue
            omitted_tags = _find_omitted_tags(converted, template)
        except Exception as error:  # a template can raise any exception type
            errors.append(error)
            continue
        if not omitted_tags:
            return converted
        candidates.append((omitted_tags, converted))
    if not candidates:
        raise errors[0] if errors else ValueError("the chat template cannot render content parts; pass strings")

    omitted_tags, converted = min(candidates, key=lambda candidate: len(candidate[0]))
    for index, kind in sorted(omitted_tags):
        message = converted[index]
        # By design, some templates omit the system prompt, the content beside a tool call, or leading reasoning.
        is_content_optional = message["role"] in ("system", "developer") or message.get("tool_calls")
        if kind == "call" or (kind == "close" and not is_content_optional):
            raise ValueError(
                f"the chat template omits the {'tool calls' if kind == 'call' else 'content'} of message "
                f"{index + 1} ({message['role']}); use a template that renders the whole message, or remove such rows"
            )
    return converted


def _find_omitted_tags(messages: list[Message], template: _ChatTemplate) -> set[_Tag]:
    tags = set(_iter_tags(messages))
    return tags - template.render_tagged(_insert_tags(messages, tags)).tag_offsets.keys()


def _renders_raw_parts(messages: list[Message], template: _ChatTemplate) -> bool:
    """Return whether `template` serializes content parts as data, in which case an unused key changes its output."""
    with_unused_key = [
        {**message, "content": [{**part, "unused": 0} for part in message["content"]]}
        if _is_part_list(message.get("content"))
        else message
        for message in messages
    ]
    return with_unused_key != messages and template.render_text(with_unused_key) != template.render_text(messages)


def _convert_to_string(message: Message) -> Message:
    content = message.get("content")
    if content is None:
        return {**message, "content": ""}
    if not _is_part_list(content):
        return message
    converted = {**message, "content": "".join(part.get("text", "") for part in content)}
    if reasoning := "".join(part.get("thinking", "") for part in content):
        converted["reasoning_content"] = reasoning
    return converted


def _convert_to_single_part(message: Message) -> Message:
    message = _convert_to_string(message)  # some templates read only the first part
    content = message.get("content")
    return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


class _TurnLocator:
    """Locates the assistant's turns in the rendered text of a conversation. A `turn` is a message index."""

    def __init__(self, messages: list[Message], template: _ChatTemplate) -> None:
        self.template = template
        self.text = template.render_text(messages)
        self.tagged_messages = _insert_tags(messages, self._select_safe_tags(messages))
        self.tag_offsets = template.render_tagged(self.tagged_messages).tag_offsets

    def find_spans(self, turn: int) -> list[Span]:
        """Return the spans of `turn`, from after its header through its end marker, excluding embedded tool output."""
        partial = self.template.render_tagged(self.tagged_messages[: turn + 1])
        partial = partial._replace(text=partial.text.removesuffix(self._unconditional_prompt))
        start, stop = self._find_turn_start(turn, partial), self._find_match_end(partial)
        if stop <= start and self.text.startswith(self._final_end_marker, start):  # an empty reply has no tags
            stop = start + len(self._final_end_marker)
        elif self.text.startswith(self._intermediate_end_marker, stop):
            stop += len(self._intermediate_end_marker)
        spans = [(start, stop)]

        call_tag, open_tag = _Tag(turn, "call"), _Tag(turn, "open")
        if {call_tag, open_tag} <= self.tag_offsets.keys() & partial.tag_offsets.keys():
            distance = self.tag_offsets[open_tag] - self.tag_offsets[call_tag]
            if distance > max(partial.tag_offsets[open_tag] - partial.tag_offsets[call_tag], 0):
                # The tool output is rendered between the calls and the content.
                calls_end = self._find_match_end(_Rendering(partial.text, {call_tag: partial.tag_offsets[call_tag]}))
                spans = [(start, calls_end), (self.tag_offsets[open_tag], stop)]

        for tag, offset in self.tag_offsets.items():
            is_interleaved = (
                offset > stop
                if tag.message_index == turn
                else any(span_start < offset < span_stop for span_start, span_stop in spans)
            )
            if is_interleaved:
                raise ValueError(
                    f"the chat template interleaves message {turn + 1} with other messages, so the assistant's text "
                    "cannot be located; pass this row as 'input_ids' with 'labels'"
                )
        return spans

    def clip_generation_spans(self, turn: int, generation_spans: list[Span]) -> list[Span]:
        """Return the `generation_spans` that overlap `turn`, excluding its header if they include it."""
        spans = self.find_spans(turn)
        start, stop = spans[0][0], spans[-1][1]
        header_start = self._find_match_end(self.template.render_tagged(self.tagged_messages[:turn])) if turn else start
        content_start = start if self.text[header_start:start].strip() else min(header_start, start)
        if turn + 1 == len(self.tagged_messages):
            stop = len(self.text)
        elif self.tagged_messages[turn + 1]["role"] != "assistant":
            # Some models end a turn with the marker of the next role.
            stop = max(stop, self.tag_offsets.get(_Tag(turn + 1, "open"), stop))
        return [
            (content_start if span_start <= header_start else span_start, min(span_stop, stop))
            for span_start, span_stop in generation_spans
            if span_start < stop and span_stop > start
        ]

    def _select_safe_tags(self, messages: list[Message]) -> set[_Tag]:
        """Return the tags that do not change the text. A tag can change it if the template tests a message's prefix."""

        def preserves_text(tags: set[_Tag]) -> bool:
            return self.template.render_tagged(_insert_tags(messages, tags)).text == self.text

        if preserves_text(all_tags := set(_iter_tags(messages))):
            return all_tags
        safe_tags: set[_Tag] = set()
        for tag in sorted(all_tags):
            if preserves_text(safe_tags | {tag}):
                safe_tags.add(tag)
        return safe_tags

    def _find_turn_start(self, turn: int, partial: _Rendering) -> int:
        """Return the offset at which the prompt for `turn` ends. `partial` renders the messages through `turn`."""
        history = self.tagged_messages[:turn]
        if history and self.text.startswith(partial.text):
            prompt = self.template.render_tagged(history, add_generation_prompt=True).text
            if partial.text.startswith(prompt) and prompt != self.template.render_tagged(history).text:
                return len(prompt)
        # The template has no generation prompt, or rewrites earlier turns, so locate a placeholder reply instead.
        placeholder = str(_Tag(turn, "open"))
        messages = [*history, self._create_message("assistant", placeholder)]
        if any(message["role"] == "user" for message in self.tagged_messages[turn:]):
            messages.append(self._create_message("user", "?"))
        return self._find_match_end(_extract_tags(self.template.render_text(messages).partition(placeholder)[0]))

    def _find_match_end(self, partial: _Rendering) -> int:
        """Return the offset at which the full text stops matching `partial`, comparing from their last common tag."""
        common_offsets = [
            (offset, self.tag_offsets[tag]) for tag, offset in partial.tag_offsets.items() if tag in self.tag_offsets
        ]
        partial_offset, full_offset = max(common_offsets, default=(0, 0))
        suffix = partial.text[partial_offset:]
        character_pairs = zip(suffix, self.text[full_offset : full_offset + len(suffix)], strict=False)
        match_length = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], character_pairs))
        for marker in _MARKER_PATTERN.finditer(suffix, max(match_length - _MAX_MARKER_LENGTH, 0)):
            if marker.start() < match_length < marker.end():  # different markers have a common prefix, such as "<|"
                return full_offset + marker.start()
        return full_offset + match_length

    def _create_message(self, role: str, text: str) -> Message:
        """Return a message in the content format that the template is known to accept."""
        uses_strings = any(isinstance(message.get("content"), str) for message in self.tagged_messages)
        return {"role": role, "content": text if uses_strings else [{"type": "text", "text": text}]}

    @cached_property
    def _reply_delimiters(self) -> tuple[str, str, str]:
        """The text that the template renders before a reply, after an intermediate reply, and after the final one."""
        placeholder = str(_Tag(0, "open"))
        messages = [self._create_message(role, placeholder) for role in ("user", "assistant") * 2]
        *_, intermediate_suffix, prefix, final_suffix = self.template.render_text(messages).split(placeholder)
        return prefix, intermediate_suffix, final_suffix

    @property
    def _intermediate_end_marker(self) -> str:
        """The marker that ends an intermediate reply, if it differs from the one that ends the final reply."""
        _, intermediate_suffix, final_suffix = self._reply_delimiters
        intermediate, final = _MARKER_PATTERN.match(intermediate_suffix), _MARKER_PATTERN.match(final_suffix)
        return intermediate[0] if intermediate and final and intermediate[0] != final[0] else ""

    @property
    def _final_end_marker(self) -> str:
        """The marker that ends the final reply, with its trailing whitespace."""
        final_suffix = self._reply_delimiters[2]
        marker = _MARKER_PATTERN.search(final_suffix)
        return final_suffix.removesuffix(final_suffix[marker.end() :].lstrip()) if marker else final_suffix

    @property
    def _unconditional_prompt(self) -> str:
        """The assistant's header, if the template appends it regardless of `add_generation_prompt`."""
        prefix, _, final_suffix = self._reply_delimiters
        header = final_suffix.removeprefix(self._final_end_marker)
        return header if prefix.endswith(header) else ""
