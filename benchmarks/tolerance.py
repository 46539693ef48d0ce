"""Compare `tolerance=` with a full pass at every evaluation of real training runs.

python -m benchmarks.tolerance [--seeds 3] [--recordings DIRECTORY]

A small GPT-2 is trained from scratch on the standard library's code. Copies are then fine-tuned on more of
that code, where the curve is nearly flat, and on PyTorch's, where it falls. Every checkpoint gets one full
pass, which is recorded. Monitors with different seeds then replay the recording instead of running a model.
"""

import argparse
import copy
import io
import pickle
import random
import tempfile
from collections.abc import Iterator
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks import workloads
from ppl_callbacks import Evaluator, Monitor
from ppl_callbacks.scoring.scores import Scores, summarize_scores

WINDOW, VOCAB_SIZE, EVALUATION_COUNT, TOLERANCE, PATIENCE = 128, 512, 50, 0.002, 3


def train_checkpoints(model: Any, tokenizer: Any, texts: list[str], lr: float, interval: int) -> Iterator[Any]:
    """Train `model`, and yield a copy of it at step 0 and every `interval` steps."""
    ids = torch.tensor([i for ids in tokenizer(texts).input_ids for i in (0, *ids)])
    step_count, optimizer = interval * (EVALUATION_COUNT - 1), torch.optim.AdamW(model.parameters(), lr)
    scheduler = transformers.get_cosine_schedule_with_warmup(optimizer, interval, step_count)
    yield copy.deepcopy(model)
    for step in range(1, step_count + 1):
        batch = ids[torch.randint(len(ids) - WINDOW, (16, 1)) + torch.arange(WINDOW)].to(model.device)
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if step % interval == 0:
            yield copy.deepcopy(model)


def record_run(path: Path, models: Any, tokenizer: Any, texts: list[str]) -> None:
    """Save the evaluator's options, and each checkpoint's nats for every token."""
    options = {"data": texts, "tokenizer": tokenizer, "max_tokens": 1_000_000, "window": WINDOW, "stride": WINDOW}
    evaluator, checkpoint_nats = Evaluator(**options), []
    for model in models:
        with evaluator.open_loop(model) as loop:
            checkpoint_nats.append(loop.finish().nats)
    path.write_bytes(pickle.dumps((options, loop.layout, loop.setup, checkpoint_nats)))
    print(f"Recorded {path.stem}", flush=True)


def shuffle_texts(texts: list[str]) -> list[str]:
    """Return a copy of `texts` in a fixed random order."""
    return random.Random(0).sample(texts, len(texts))


def record_runs(directory: Path) -> None:
    """Train the three runs, and save a recording of each in `directory`."""
    modules = shuffle_texts(workloads.load_python_modules())
    heldout_texts, fine_tuning_texts = modules[::3], modules[1::30]
    pretraining_texts = [module for index, module in enumerate(modules) if index % 3 and index % 30 != 1]
    tokenizer = workloads.train_tokenizer(pretraining_texts, VOCAB_SIZE)
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCAB_SIZE, "n_positions": WINDOW, "n_embd": 32, "n_layer": 1, "n_head": 1}
    settings = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "activation_function": "gelu"}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **settings))
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    from_scratch = list(train_checkpoints(model, tokenizer, pretraining_texts, 3e-3, 40))
    paths = sorted(Path(torch.__file__).parent.rglob("*.py"))
    torch_modules = shuffle_texts([path.read_text(encoding="utf-8") for path in paths if path.stat().st_size])
    for title, train_texts, eval_texts in [
        ("like code", fine_tuning_texts, heldout_texts),
        ("PyTorch's code", torch_modules[:200], torch_modules[200:500]),
    ]:
        fine_tuned = train_checkpoints(copy.deepcopy(model), tokenizer, train_texts, 1e-4, 10)
        record_run(directory / f"Fine-tune on {title}.recording", fine_tuned, tokenizer, eval_texts)
    record_run(directory / "From scratch.recording", from_scratch, tokenizer, heldout_texts)


@dataclass
class ReplayLoop:
    """Replaces an `EvalLoop`, and exposes the recorded nats of only the requested windows."""

    heldout: Any
    layout: Any
    setup: Any
    recorded_nats: Any

    def __post_init__(self) -> None:
        self.nats, self.hits = np.zeros_like(self.recorded_nats), np.zeros(len(self.recorded_nats), np.uint8)

    def score_windows(self, indices: Any) -> None:
        """Copy the recorded nats of the windows at `indices`."""
        positions = self.heldout.windows[indices].get_target_positions()
        self.nats[positions] = self.recorded_nats[positions]

    def finish(self) -> Scores:
        """Return the scores of the full pass."""
        self.nats = self.recorded_nats
        return Scores(self.heldout, self.nats, self.hits, summarize_scores(self.heldout, self.nats, self.hits))


def run_monitor(monitor: Monitor, recorded_passes: list[Any], seed: int) -> Any:
    """Return the bits per byte, scored share and logged error of each evaluation, until the run ends or stops."""
    monitor.reset()
    state = monitor.state_dict()
    state["sampler"]["references"] = 1000 * seed  # the count of full passes seeds the order of the windows
    monitor.load_state_dict(state)
    monitor.evaluator.open_loop = lambda recorded_pass, *_, **__: nullcontext(
        ReplayLoop(monitor.evaluator.heldout, *recorded_pass)
    )
    points = []
    for step, recorded_pass in enumerate(recorded_passes):
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            logs = monitor.step(recorded_pass, step, last=step == len(recorded_passes) - 1)
        points.append([logs[f"eval/heldout_{key}"] for key in ("bpb", "scored_share", "bpb_sampling_error")])
        if monitor.should_stop:
            break
    return np.array(points).T


def replay_recording(path: Path, seed_count: int) -> None:
    """Print the cost and accuracy of subsampling on the recording at `path`, for each seed."""
    options, layout, setup, checkpoint_nats = pickle.loads(path.read_bytes())
    recorded_passes = [(layout, setup, nats) for nats in checkpoint_nats]
    options |= {"every_n_steps": 1, "tolerance": TOLERANCE}
    monitor, stopping_monitor = Monitor(**options), Monitor(**options, patience=PATIENCE)
    heldout = monitor.evaluator.heldout
    exact_bpb = np.array([ReplayLoop(heldout, *recorded_pass).finish().result.bpb for recorded_pass in recorded_passes])
    stop_steps = (step for step in range(1, len(exact_bpb)) if step - 1 - exact_bpb[1 : step + 1].argmin() >= PATIENCE)
    print(
        f"{path.stem}: {len(heldout.windows):,} windows, {exact_bpb[0]:.4f} to {exact_bpb[-1]:.4f}; "
        f"with patience={PATIENCE}, exact scoring ends at evaluation {next(stop_steps, len(exact_bpb) - 1)}"
    )
    for seed in range(seed_count):
        curve, shares, logged_errors = run_monitor(monitor, recorded_passes, seed)
        errors, regret = np.abs(curve - exact_bpb)[shares < 1], exact_bpb[monitor.best_step] - exact_bpb[1:].min()
        stopping_shares = run_monitor(stopping_monitor, recorded_passes, seed)[1]
        print(
            f"  seed {seed}: {shares.mean():.1%} of the tokens, {np.sum(shares == 1)} full passes; "
            f"{np.sum(errors <= TOLERANCE)} of {len(errors)} estimates within {TOLERANCE}, "
            f"{np.sum(errors <= logged_errors[shares < 1])} within the logged error "
            f"(median {np.median(logged_errors):.4f}); "
            f"chosen checkpoint {regret:.4f} above the best; "
            f"with patience, {stopping_shares.mean():.1%} of the tokens and ends at {len(stopping_shares) - 1}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--recordings", type=Path, help="a directory for recordings; existing ones are replayed")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = options.recordings or Path(temporary_directory)
        directory.mkdir(parents=True, exist_ok=True)
        if not any(directory.glob("*.recording")):
            record_runs(directory)
        for path in sorted(directory.glob("*.recording")):
            replay_recording(path, options.seeds)


if __name__ == "__main__":
    main()
