"""Run a function on several real gloo processes, or a script under torchrun."""

import multiprocessing
import os
import pickle
import socket
import subprocess
import sys
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from tempfile import TemporaryDirectory

import torch.distributed as dist

from tests.support.deprecations import PRINTED_DEPRECATION, forbid_deprecations

ROOT = Path(__file__).parents[2]
# Forked from a server that has preloaded the imports, ranks start in a fraction of a second.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preload"])


def find_free_port():
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        return probe_socket.getsockname()[1]


def _run_rank(function, arguments, rank, environment, directory, init):
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    if init:
        dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    try:
        with forbid_deprecations():
            Path(directory, str(rank)).write_bytes(pickle.dumps(function(*arguments)))
        if dist.is_initialized():
            dist.barrier()
    except BaseException:
        Path(directory, f"{rank}.error").write_text(traceback.format_exc())
        os._exit(1)
    os._exit(0)


def run_on_ranks(world_size, function, *arguments, init=True, timeout=240):
    """Return the result of `function` on each rank. With `init=False`, it initializes the process group itself."""
    environment = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port())}
    environment |= {"WORLD_SIZE": str(world_size), "LOCAL_WORLD_SIZE": str(world_size), "GROUP_RANK": "0"}
    with TemporaryDirectory() as directory:
        processes = [
            _CONTEXT.Process(target=_run_rank, args=(function, arguments, rank, environment, directory, init))
            for rank in range(world_size)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline and not any(process.exitcode for process in processes):
            if not (running := [process.sentinel for process in processes if process.is_alive()]):
                break
            wait(running, 1)
        exit_codes = [process.exitcode for process in processes]
        for process in processes:
            process.kill()
        errors = "\n".join(path.read_text() for path in Path(directory).glob("*.error"))
        assert exit_codes == [0] * world_size, errors or f"exit codes {exit_codes}; None is a hang"
        return [pickle.loads(Path(directory, str(rank)).read_bytes()) for rank in range(world_size)]


def run_python(*arguments, ranks=1):
    """Run Python with `arguments`, assert that it succeeds, and return its standard output."""
    launcher = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={find_free_port()}"]
    command = [sys.executable, *([*launcher, f"--nproc-per-node={ranks}"] if ranks > 1 else []), *map(str, arguments)]
    environment = os.environ | {"PYTHONWARNINGS": "default::DeprecationWarning"}
    completed = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400, check=False)
    assert completed.returncode == 0, completed.stdout[-2000:] + completed.stderr[-4000:]
    assert not PRINTED_DEPRECATION.search(completed.stderr), completed.stderr[-4000:]
    return completed.stdout
