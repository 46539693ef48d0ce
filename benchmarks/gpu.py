"""The CUDA tests and the GPU benchmark, as one Markdown table. Needs no network, and installs nothing.

python -m benchmarks.gpu [--size small] [--timeout 500]

Each stage is a process, since a compilation cannot be interrupted from within. All stages compile while the tests
run; then each is timed alone. A stage that is killed at the timeout keeps what it had measured. The exit status is 1
if a stage fails or times out; a missed target shows in the table alone.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
STAGES = {"full": ("gpt2-shape", "llama-1b-shape", "gemma-270m-shape", "head"), "small": ("tiny-shape", "head")}
WARMUP_FRACTION = 0.7  # of the timeout


@dataclass(frozen=True)
class Measurement:
    """One row of the table. `value` is a ratio unless `unit` says otherwise."""

    subject: str
    title: str
    value: float
    at_least: float | None = None
    at_most: float | None = None
    unit: str = "x"

    def format_cells(self) -> tuple[str, ...]:
        """Return the subject, title, result, target and verdict."""
        target = verdict = ""
        if self.at_least is not None:
            target, verdict = f"at least {self.at_least:g}", "met" if self.value >= self.at_least else "missed"
        elif self.at_most is not None:
            target, verdict = f"at most {self.at_most:g}", "met" if self.value <= self.at_most else "missed"
        return self.subject, self.title, f"{self.value:.3g}{self.unit}", target and target + self.unit, verdict


@contextlib.contextmanager
def start_stage(arguments: list[str], log_path: Path, **variables: str) -> Iterator[subprocess.Popen[bytes]]:
    """Run Python with its standard output in `log_path`, and kill its process group on exit."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"} | variables
    command = [sys.executable, *arguments]
    with (
        log_path.open("w") as log,
        subprocess.Popen(
            command, cwd=ROOT, env=environment, stdin=subprocess.PIPE, stdout=log, start_new_session=True
        ) as process,
    ):
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # including the compiler's worker processes


def finish_stage(process: subprocess.Popen[bytes], timeout: float) -> str | None:
    """Close the stage's standard input, which starts its timing, and return the error if it does not succeed."""
    try:
        process.communicate(timeout=max(0, timeout))
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        return "timed out"
    return "failed" if process.returncode else None


def run_cuda_tests(log_path: Path, timeout: float) -> tuple[tuple[str, ...], str | None]:
    """Return the table row and the error, if any. Other test files are not collected: they import optional packages."""
    files = [str(path) for path in sorted(ROOT.glob("tests/**/test_*.py")) if b"mark.cuda" in path.read_bytes()]
    with start_stage(["-m", "pytest", "-q", "--color=no", "--tb=short", "-m", "cuda", *files], log_path) as process:
        error = finish_stage(process, timeout)
    output = log_path.read_text().strip()
    print(output, file=sys.stderr)
    summary = output.rpartition("\n")[2].rpartition(" in ")[0]
    verdict = "met" if not error and "passed" in summary else "missed"
    return ("", "CUDA tests", summary or error or "", "all pass", verdict), error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", choices=STAGES, default="full", help="small checks the command, on a CPU too")
    parser.add_argument("--timeout", type=float, default=500, help="seconds for everything")
    options = parser.parse_args()
    start_time, setup = time.monotonic(), "Nothing was measured."
    # With several GPUs visible, Trainer would spread its batches over them.
    device_id = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    with contextlib.ExitStack() as stack:
        directory, stages = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
        for name in STAGES[options.size]:
            records_path = directory / f"{name}.jsonl"
            arguments = ["-m", "benchmarks.gpu_cases", name, options.size, str(records_path)]
            stage = start_stage(arguments, directory / f"{name}.log", CUDA_VISIBLE_DEVICES=device_id)
            stages[name] = stack.enter_context(stage), records_path
        warmup_timeout = WARMUP_FRACTION * options.timeout
        tests_row, error = run_cuda_tests(directory / "tests.log", warmup_timeout)
        rows, errors = [tests_row], [error]
        for process, records_path in stages.values():  # a stage creates the file once it has compiled
            while (
                not records_path.exists() and process.poll() is None and time.monotonic() < start_time + warmup_timeout
            ):
                time.sleep(0.2)
        for name, (process, records_path) in stages.items():
            errors.append(finish_stage(process, start_time + options.timeout - time.monotonic()))
            records = [json.loads(line) for line in records_path.open()] if records_path.exists() else []
            setup = next((record for record in records if isinstance(record, str)), setup)
            rows += [Measurement(**record).format_cells() for record in records if isinstance(record, dict)]
            rows += [(name, "The stage", errors[-1], "finishes", "missed")] if errors[-1] else []
    print(f"\n{setup}\n\n| Subject | Measurement | Result | Target | Verdict |\n|---|---|---|---|---|")
    for row in rows:
        print(f"| {' | '.join(row)} |")
    sys.exit(any(errors))


if __name__ == "__main__":
    main()
