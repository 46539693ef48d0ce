"""`from_logprobs` on the response formats of serving APIs."""

import math

import pytest

from ppl_callbacks import from_logprobs

CHAT_LOGPROBS = [
    {"token": "a ", "logprob": -1.0, "bytes": [97, 32]},
    {"token": "\\xf0\\x9f", "logprob": -2.0, "bytes": [240, 159]},
    {"token": "\\x90\\x95", "logprob": -3.0, "bytes": [144, 149]},
]
ECHOED_LOGPROBS = {
    "tokens": ["Say", ":", "a ", "bytes:\\xf0\\x9f", "bytes:\\x90\\x95"],
    "token_logprobs": [None, -9, -1, -2, -3],
}


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ([None, -1, -2, -3], {"text": "a 🐕"}),
        ({"choices": [{"message": {}, "logprobs": {"content": CHAT_LOGPROBS}}]}, {}),
        (CHAT_LOGPROBS, {}),
        ({"choices": [{"logprobs": ECHOED_LOGPROBS}]}, {"skip": 2}),
        (ECHOED_LOGPROBS, {"prompt": "Say:"}),
        (ECHOED_LOGPROBS, {"prompt": "Say:a"}),
    ],
)
def test_all_response_formats_give_equal_results(source, options):
    result = from_logprobs(source, **options)
    assert (result.tokens, result.bytes, result.characters, result.words) == (3, 6, 3, 2)
    assert (result.ppl, result.bpb) == pytest.approx((math.exp(2), 1 / math.log(2)))


def test_bpb_is_nan_without_text():
    assert math.isnan(from_logprobs([-1.0]).bpb)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ([0.5], {}, "at most 0"),
        ([-1, None], {}, "Entry 1"),
        ([None], {}, "Nothing to score"),
        ({"choices": [{"logprobs": None}]}, {}, "ask for logprobs"),
        ({"choices": [{}, {}]}, {}, "one at a time"),
        (ECHOED_LOGPROBS, {"prompt": "Other"}, "do not start with the prompt"),
    ],
)
def test_invalid_input_is_rejected(source, options, message):
    with pytest.raises(ValueError, match=message):
        from_logprobs(source, **options)
