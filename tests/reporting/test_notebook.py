"""Console output in a real Jupyter kernel."""

import sys

from jupyter_client.manager import KernelManager

CELL_SOURCE = """
from tests.support import training
training.fit_hf([training.create_ppl_callback("hf")], 2, disable_tqdm=False);
"""


def test_jupyter_kernel_shows_progress_lines_with_trainer_table():
    manager, outputs = KernelManager(transport="ipc"), []
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel()
    try:
        client = manager.client()
        client.start_channels()
        reply = client.execute_interactive(
            CELL_SOURCE, timeout=200, output_hook=lambda message: outputs.append(message["content"])
        )
        client.stop_channels()
    finally:
        manager.shutdown_kernel(now=True)
    stdout = "".join(output["text"] for output in outputs if output.get("name") == "stdout")
    assert reply["content"]["status"] == "ok" and "Training Loss" in str(outputs)
    assert "heldout step 0: bpb" in stdout and "heldout step 2: bpb" in stdout and "8 documents" in stdout
