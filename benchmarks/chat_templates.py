"""Check which text is scored under every chat template that TRL ships.

python -m benchmarks.chat_templates

Each assistant word starts with "Own" and each word of another role with "Other", so the scored text can be checked
without knowing the template.
"""

import json
import re
from collections import Counter
from importlib.metadata import distribution, version
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from ppl_callbacks.data.chat_rows import read_chat
from ppl_callbacks.tokenization.chat_template import render_chat

TEMPLATE_DIRECTORY = Path(str(distribution("trl").locate_file("trl/chat_templates")))
_ASSISTANT_WORD = re.compile(r"Own[A-Z][a-z]*\d?")
_TURN_HEADER = re.compile(
    r"(<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>|<\|turn>)|\[/?INST\]|\[TOOL_RESULTS\]"
    r"|<.(assistant|system|user_token|chatbot_token).>|\b(assistant|user):",
    re.IGNORECASE,
)


def create_message(role: str, content: Any, **fields: Any) -> dict[str, Any]:
    """Return a chat message."""
    return {"role": role, "content": content, **fields}


def create_tool_chat(arguments: Any, content: str | None) -> dict[str, Any]:
    """Return a row whose first assistant turn has `content` and calls a tool with `arguments`."""
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "look", "arguments": arguments}}
    parameters = {"type": "object", "properties": {"city": {"type": "string", "description": "OtherHint"}}}
    function = {"name": "look", "description": "OtherPurpose", "parameters": {**parameters, "required": ["city"]}}
    tool_messages = [
        create_message("assistant", content, tool_calls=[call]),
        create_message("tool", "OtherOutput", name="look", tool_call_id=call["id"]),
    ]
    return {
        "messages": [PLAIN_MESSAGES[0], *tool_messages, *PLAIN_MESSAGES[1:]],
        "tools": [{"type": "function", "function": function}],
    }


PLAIN_MESSAGES = [
    create_message("user", "OtherA OtherB"),
    create_message("assistant", "OwnA OwnB"),
    create_message("user", "OtherC"),
    create_message("assistant", "OwnC\n\nOwnD"),
]
REASONING_MESSAGES = [
    {**message, "reasoning_content": f"OwnThought{index}"} if index % 2 else message
    for index, message in enumerate(PLAIN_MESSAGES)
]
INLINE_REASONING_MESSAGES = [
    create_message("assistant", f"<think>\nOwnThought{index}\n</think>\n\n{message['content']}")
    if index % 2
    else message
    for index, message in enumerate(PLAIN_MESSAGES)
]
MULTIPART_MESSAGES = [
    create_message(
        message["role"], [{"type": "text", "text": text} for text in re.split(r"(?<=\s)(?=O)", message["content"])]
    )
    for message in PLAIN_MESSAGES
]
THINKING_OPTIONS = {"chat_template_kwargs": {"enable_thinking": True}}
TOOL_ARGUMENTS = ({"city": "OwnCity"}, json.dumps({"city": "OwnCity"}))

# Each kind has one or more variants, and the first that the template accepts is used.
CONVERSATIONS: dict[str, list[dict[str, Any]]] = {
    "plain": [{"messages": PLAIN_MESSAGES}],
    "system": [{"messages": [create_message("system", "OtherRule"), *PLAIN_MESSAGES]}],
    "reasoning": [{"messages": REASONING_MESSAGES, **THINKING_OPTIONS}],
    "inline reasoning": [{"messages": INLINE_REASONING_MESSAGES, **THINKING_OPTIONS}],
    "content parts": [{"messages": MULTIPART_MESSAGES}],
    "weight 0": [
        {"messages": [PLAIN_MESSAGES[0], create_message("assistant", "OtherReply", weight=0), *PLAIN_MESSAGES[2:]]}
    ],
    "tools": [create_tool_chat(arguments, content) for content in ("", None) for arguments in TOOL_ARGUMENTS],
    "tools with a remark": [create_tool_chat(arguments, "OwnRemark") for arguments in TOOL_ARGUMENTS],
}


def create_template_tokenizer(name: str) -> Any:
    """Return a tokenizer with TRL's template `name`. Spans are character offsets, so it needs no vocabulary."""
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()),
        bos_token="<s>",
        eos_token="</s>",
        chat_template=(TEMPLATE_DIRECTORY / f"{name}.jinja").read_text(encoding="utf-8"),
    )


def check_conversation(kind: str, tokenizer: Any) -> tuple[str, str]:
    """Return "right", "wrong" or "refused", and the scored text or the error message."""
    for row in CONVERSATIONS[kind]:
        try:
            text, spans = render_chat(read_chat(row["messages"], 0, row), tokenizer)
        except Exception as error:
            error_message = str(error)
            continue
        scored_text = " ".join(text[start:stop] for start, stop in spans)
        assistant_words = _ASSISTANT_WORD.findall(scored_text)
        is_complete = assistant_words == _ASSISTANT_WORD.findall(text) and {"OwnC", "OwnD"} <= set(assistant_words)
        has_foreign_text = "Other" in scored_text or "'text'" in text or _TURN_HEADER.search(scored_text)
        return "right" if is_complete and not has_foreign_text else "wrong", scored_text
    return "refused", error_message


def main() -> None:
    names = sorted(path.stem for path in TEMPLATE_DIRECTORY.glob("*.jinja"))
    counts: dict[str, Counter[str]] = {kind: Counter() for kind in CONVERSATIONS}
    for name in names:
        tokenizer = create_template_tokenizer(name)
        for kind in CONVERSATIONS:
            verdict, detail = check_conversation(kind, tokenizer)
            counts[kind][verdict] += 1
            if verdict != "right":
                print(f"{verdict}: {name}, {kind}: {detail!r:.200}")
    print(f"\n{len(names)} templates of TRL {version('trl')}\n")
    print("| Conversation | Right | Refused | Wrong |\n|---|---|---|---|")
    for kind, count in counts.items():
        print(f"| {kind} | {count['right']} | {count['refused']} | {count['wrong']} |")
    raise SystemExit(any(count["wrong"] for count in counts.values()))


if __name__ == "__main__":
    main()
