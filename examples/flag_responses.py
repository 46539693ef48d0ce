"""List the responses whose perplexity exceeds a threshold.

python examples/flag_responses.py responses.jsonl 5

Each line of the file is an OpenAI-style response that was requested with log-probabilities.
"""

import json
import sys

from ppl_callbacks import from_logprobs

path, threshold = sys.argv[1], float(sys.argv[2])
with open(path, encoding="utf-8-sig") as lines:
    for line_number, line in enumerate(lines, 1):
        if line.strip() and (ppl := from_logprobs(json.loads(line)).ppl) > threshold:
            print(f"line {line_number}: perplexity {ppl:.1f}")
