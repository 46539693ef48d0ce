"""Chat rows: which tokens are scored under each template and row format."""

import copy
import json

import pandas as pd
import pytest
import transformers

from ppl_callbacks import Evaluator, evaluate
from ppl_callbacks.data.chat_rows import read_chat
from ppl_callbacks.tokenization.chat_template import render_chat

TURN_TEMPLATE = "<|im_start|>{{ m.role }}\n{{ BODY }}<|im_end|>\n"
GENERATION_PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
MARKED_TURN = (
    "<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>\n"
    "{% endgeneration %}{% else %}{{ m.content }}<|im_end|>\n{% endif %}"
)
UNMARKED_TURN = TURN_TEMPLATE.replace("BODY", "m.content")


def build_message_loop(turn_template):
    return "{% for m in messages %}" + turn_template + "{% endfor %}"


TEMPLATES = {
    "marked": build_message_loop(MARKED_TURN) + GENERATION_PROMPT,
    "unmarked": build_message_loop(UNMARKED_TURN) + GENERATION_PROMPT,
    "no generation prompt": build_message_loop(UNMARKED_TURN),
    "drops earlier reasoning": build_message_loop(
        TURN_TEMPLATE.replace("BODY", "m.content if loop.last else m.content.split('#')[-1]")
    )
    + GENERATION_PROMPT,
}
CHAT = [
    {"role": "system", "content": "be"},
    {"role": "user", "content": "ba be"},
    {"role": "assistant", "content": "ba be"},
    {"role": "user", "content": "assistant"},
    {"role": "assistant", "content": "ko 🐕"},
]


def decode_scored_text(model, data, tokenizer):
    return [tokenizer.decode(scores.ids) for scores in Evaluator(data, tokenizer, window=32).token_scores(model)]


def copy_with_template(tokenizer, template):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = template
    return tokenizer


@pytest.mark.parametrize("name", TEMPLATES)
def test_only_assistant_turns_are_scored(name, model, tokenizer):
    tokenizer = copy_with_template(tokenizer, TEMPLATES[name])
    rows = [{"messages": CHAT}, {"prompt": CHAT[:4], "completion": CHAT[4:]}]
    assert decode_scored_text(model, rows, tokenizer) == ["ba be<|im_end|>\nko 🐕<|im_end|>\n", "ko 🐕<|im_end|>\n"]


def test_turns_are_located_when_template_rewrites_history(model, tokenizer):
    tokenizer = copy_with_template(tokenizer, TEMPLATES["drops earlier reasoning"])
    chat = [*CHAT[:2], {"role": "assistant", "content": "hmm#ba"}, *CHAT[3:]]
    assert decode_scored_text(model, [chat], tokenizer) == ["ba<|im_end|>\nko 🐕<|im_end|>\n"]


def test_rendered_chat_gets_no_extra_prefix():
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    heldout = Evaluator([{"messages": CHAT[1:]}], tokenizer, window=128).heldout
    assert tokenizer.decode(heldout.ids) == tokenizer.apply_chat_template(CHAT[1:], tokenize=False)
    assert tokenizer.decode(heldout.ids[heldout.scored]) == "ba be<|im_end|>\nko 🐕<|im_end|>\n"


def evaluate_rows(model, rows, tokenizer):
    return evaluate(model, rows, tokenizer, window=32)


def split_into_parts(message):
    content = message["content"]
    return {**message, "content": [{"type": "text", "text": text} for text in (content[:1], content[1:])]}


SHAREGPT = [
    {"from": {"user": "human", "assistant": "gpt"}.get(message["role"], "system"), "value": message["content"]}
    for message in CHAT
]
TOOLS = [{"type": "function", "function": {"name": "look"}}]
EQUIVALENT_ROWS = {
    "ShareGPT": {"conversations": SHAREGPT},
    "ShareGPT with a system column": {"conversations": SHAREGPT[1:], "system": "be"},
    "content parts": {"messages": [split_into_parts(message) for message in CHAT]},
    "nulls from Arrow": {
        "messages": [{**message, "tool_calls": None, "weight": None} for message in CHAT],
        "tools": None,
    },
}


@pytest.mark.parametrize("name", EQUIVALENT_ROWS)
def test_equivalent_row_formats_score_identically(name, model, tokenizer):
    tokenizer = copy_with_template(tokenizer, TEMPLATES["unmarked"])
    result = evaluate_rows(model, [EQUIVALENT_ROWS[name]], tokenizer)
    expected = evaluate_rows(model, [{"messages": CHAT}], tokenizer)
    assert (result.tokens, result.bpb) == (expected.tokens, expected.bpb)


@pytest.mark.parametrize("name", TEMPLATES)
def test_zero_weight_turn_is_not_scored(name, model, tokenizer):
    tokenizer = copy_with_template(tokenizer, TEMPLATES[name])
    weighted_chat = [*CHAT[:2], {**CHAT[2], "weight": 0}, CHAT[3], {**CHAT[4], "weight": 1}]
    result = evaluate_rows(model, [{"messages": weighted_chat}], tokenizer)
    assert result.bpb == evaluate_rows(model, [{"prompt": CHAT[:4], "completion": CHAT[4:]}], tokenizer).bpb


def test_system_column_does_not_shift_completion_start(model, tokenizer):
    row = {"system": "be", "prompt": SHAREGPT[1:3], "completion": SHAREGPT[3:]}
    assert decode_scored_text(model, [row], copy_with_template(tokenizer, TEMPLATES["unmarked"])) == [
        "ko 🐕<|im_end|>\n"
    ]


def test_tools_and_options_are_passed_to_template(tokenizer):
    tokenizer = copy_with_template(tokenizer, "{{ tools | tojson }}{{ mood }}" + TEMPLATES["unmarked"])
    expected = tokenizer.apply_chat_template(CHAT, tools=TOOLS, mood="ko", tokenize=False)
    for row in (
        {"tools": TOOLS, "chat_template_kwargs": {"mood": "ko"}},
        {"tools": json.dumps(TOOLS), "chat_template_kwargs": '{"mood": "ko"}'},
    ):
        heldout = Evaluator([{"messages": CHAT, **row}], tokenizer, window=32).heldout
        assert tokenizer.decode(heldout.ids).endswith(expected)


def test_parquet_dataframe_has_same_fingerprint_as_rows(tokenizer):
    tokenizer = copy_with_template(tokenizer, "{{ tools | tojson }}" + TEMPLATES["unmarked"])
    # The keys are sorted, because pyarrow 21 sorts them on write and the template's output depends on their order.
    tools = [{"function": {"name": "look", "parameters": {"required": ["city", "day"]}}, "type": "function"}]
    rows = [{"messages": CHAT, "tools": tools}]
    pd.DataFrame(rows).to_parquet("chats.parquet")
    actual, expected = (Evaluator(data, tokenizer, window=32) for data in (pd.read_parquet("chats.parquet"), rows))
    assert actual.fingerprint == expected.fingerprint


def test_template_date_is_fixed(tokenizer):
    tokenizer = copy_with_template(tokenizer, "{{ strftime_now('%d %B %Y') }}" + TEMPLATES["unmarked"])
    assert render_chat(read_chat(CHAT, 0, {}), tokenizer)[0].startswith("26 July 2024<|im_start|>")


def test_chat_identity_changes_only_with_template_options():
    assert read_chat(CHAT, 0, {"chat_template_kwargs": {}}).fingerprint_inputs == [CHAT, 0, None]
    assert read_chat(CHAT, 0, {"chat_template_kwargs": {"mood": "ko"}}).fingerprint_inputs != [CHAT, 0, None]


def build_row_with_reply(**fields):
    return {"messages": [CHAT[1], {**CHAT[2], **fields}]}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (build_row_with_reply(content=[{"type": "image"}]), "type 'image', but only text"),
        (
            build_row_with_reply(content=[{"type": "input_audio", "input_audio": {}}]),
            "type 'input_audio', but only text",
        ),
        ({**build_row_with_reply(), "images": ["cat.png"]}, "'images', but only text"),
        (build_row_with_reply(content=3), "must be text or a list of parts"),
        (build_row_with_reply(weight=0.5), "'weight' 0.5"),
        (build_row_with_reply(tool_calls=TOOLS), "omits the tool calls of message 2"),
        ({**build_row_with_reply(), "tools": "look"}, "'tools' is a string but not JSON"),
        ({**build_row_with_reply(), "chat_template_kwargs": {"add_generation_prompt": True}}, "whole turns are scored"),
        ({"conversations": [{"from": "bing", "value": "ba"}]}, "got 'bing'"),
    ],
)
def test_unscorable_row_raises(row, message, tokenizer):
    with pytest.raises(ValueError, match=message):
        Evaluator([row], copy_with_template(tokenizer, TEMPLATES["unmarked"]), window=32)
