"""A dozen of TRL's chat templates. `python -m benchmarks.chat_templates` checks all of them."""

import pytest

from benchmarks import chat_templates
from ppl_callbacks.data.chat_rows import read_chat
from ppl_callbacks.tokenization.chat_template import render_chat

TEMPLATES_WITH_TOOLS = [
    "qwen3",
    "qwen3_training",
    "gptoss",
    "llama3_2",
    "gemma4_v7",
    "gemma4_v10",
    "mistral_nemo",
    "glm4moe",
]
TEMPLATES_WITHOUT_TOOLS = ["llama3_1_v2", "smollm3", "idefics3", "phi3"]
RENDERED_TOOL_CALL = '<|tool_call>call:look{city:<|"|>OwnCity<|"|>}<tool_call|><|tool_response>'


def get_scored_texts(messages, tokenizer):
    text, spans = render_chat(read_chat(messages, 0, {}), tokenizer)
    return [text[start:stop] for start, stop in spans]


@pytest.mark.parametrize("name", TEMPLATES_WITH_TOOLS + TEMPLATES_WITHOUT_TOOLS)
def test_only_assistant_text_is_scored(name):
    tokenizer = chat_templates.create_template_tokenizer(name)
    for kind in chat_templates.CONVERSATIONS:
        outcome, detail = chat_templates.check_conversation(kind, tokenizer)
        expected = "refused" if "tools" in kind and name in TEMPLATES_WITHOUT_TOOLS else "right"
        assert outcome == expected, (kind, detail)


@pytest.mark.parametrize(
    ("name", "intermediate_marker", "final_marker"),
    [
        ("llama3_1_v2", "<|eot_id|>", "<|eot_id|>"),
        ("smollm3", "<|im_end|>\n", "<|im_end|>\n"),
        ("gptoss", "<|end|>", "<|return|>"),
    ],
)
def test_scored_turn_includes_end_marker(name, intermediate_marker, final_marker):
    first, second = get_scored_texts(chat_templates.PLAIN_MESSAGES, chat_templates.create_template_tokenizer(name))
    assert first.removeprefix("<|channel|>final<|message|>") == "OwnA OwnB" + intermediate_marker
    assert second.removeprefix("<|channel|>final<|message|>") == "OwnC\n\nOwnD" + final_marker


@pytest.mark.parametrize("output", ["OtherOutput", "", 72])
def test_tool_output_inside_turn_is_not_scored(output):
    row = chat_templates.create_tool_chat({"city": "OwnCity"}, "OwnRemark")
    user_message, call_message, tool_message, *later_messages = row["messages"]
    messages = [user_message, call_message, {**tool_message, "content": output}, *later_messages]
    scored_texts = get_scored_texts(messages, chat_templates.create_template_tokenizer("gemma4_v10"))
    assert RENDERED_TOOL_CALL.startswith(scored_texts[0]) and "<tool_call|>" in scored_texts[0]
    assert scored_texts[1:] == ["OwnRemark", "OwnA OwnB<turn|>\n", "OwnC\n\nOwnD<turn|>\n"]


def test_tags_do_not_affect_template_that_tests_message_prefix():
    """Qwen3 keeps a turn's reasoning if the user's next message is only a tool's response."""
    messages = [
        *chat_templates.REASONING_MESSAGES[:2],
        chat_templates.create_message("user", "<tool_response>Other</tool_response>"),
        chat_templates.REASONING_MESSAGES[3],
    ]
    scored_texts = get_scored_texts(messages, chat_templates.create_template_tokenizer("qwen3"))
    assert scored_texts[0] == "<think>\nOwnThought1\n</think>\n\nOwnA OwnB<|im_end|>\n"


def test_empty_reply_scores_only_end_marker():
    messages = [
        chat_templates.PLAIN_MESSAGES[0],
        chat_templates.create_message("assistant", ""),
        *chat_templates.PLAIN_MESSAGES[2:],
    ]
    assert get_scored_texts(messages, chat_templates.create_template_tokenizer("qwen3"))[0] == "<|im_end|>\n"


@pytest.mark.parametrize("name", ["smollm3", "qwen3_5_nothink_training"])
def test_assistant_turn_can_start_conversation(name):
    scored_texts = get_scored_texts(chat_templates.PLAIN_MESSAGES[1:], chat_templates.create_template_tokenizer(name))
    assert scored_texts == ["OwnA OwnB<|im_end|>\n", "OwnC\n\nOwnD<|im_end|>\n"]
