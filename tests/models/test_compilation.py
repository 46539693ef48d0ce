import contextlib
import io
import json
import pickle

import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from ppl_callbacks import Evaluator, Monitor, evaluate
from ppl_callbacks.models import compilation
from ppl_callbacks.models.language_model import LanguageModel
from ppl_callbacks.monitoring.schedule import EvalInterval
from tests.scoring.test_prefix_sharing import create_shared_prefix_rows
from tests.scoring.test_ranks import create_parallel_model
from tests.support import tiny
from tests.support.ranks import run_on_ranks
from tests.support.reference import compute_full_row_nats

ROWS = torch.randint(4, 384, (6, 17), generator=torch.Generator().manual_seed(0)).tolist()
MONITOR_OPTIONS = {"window": 16, "every_n_steps": 1, "watch": "loss"}


class Block(nn.Module):
    def __init__(self, token_mixer):
        super().__init__()
        self.linear, self.token_mixer = nn.Linear(16, 16), token_mixer

    def forward(self, hidden):
        return hidden + self.token_mixer(self.linear(hidden)).tanh()


class BlockModel(nn.Module):
    """Its head is a matmul with the embedding table, so its blocks run under the `ReplaceHeadMatmul` mode."""

    def __init__(self, token_mixer=lambda hidden: hidden.cumsum(1)):
        super().__init__()
        torch.manual_seed(0)
        self.wte, self.blocks = nn.Embedding(384, 16), nn.ModuleDict({str(i): Block(token_mixer) for i in range(3)})

    def forward(self, ids):
        hidden = self.wte(ids)
        for block in self.blocks.values():
            hidden = block(hidden)
        return hidden @ self.wte.weight.T


class CountingBackend:
    def __init__(self):
        self.graphs, self.call_count = [], 0

    def __call__(self, graph, inputs, **options):
        self.graphs.append(graph)

        def run_graph(*arguments):
            self.call_count += 1
            return graph(*arguments)

        return run_graph


def set_backend(backend):
    torch.compiler.reset()
    torch.compiler.set_default_backend(backend)
    compilation._get_compiled_forward.cache_clear()
    return backend


@pytest.fixture
def backend():
    previous_backend = torch.compiler.get_default_backend()
    yield set_backend(CountingBackend())
    set_backend(previous_backend)


def create_lora_model():
    return peft.get_peft_model(tiny.create_llama(), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))


@pytest.mark.parametrize(
    ("create_model", "block_count"), [(tiny.create_gpt2, 2), (create_lora_model, 2), (BlockModel, 3)]
)
def test_one_graph_is_reused_for_all_blocks_and_shapes(backend, create_model, block_count):
    model = create_model().eval()
    attributes = [sorted(vars(module)) for module in model.modules()]
    for rows in ([row[:15] for row in ROWS], [row[:12] for row in ROWS[:5]]):
        assert evaluate(model, rows, window=16, compile=True).nats == pytest.approx(
            compute_full_row_nats(model, rows), rel=1e-6
        )
    assert (len(backend.graphs), backend.call_count) == (1, 2 * block_count)
    assert [sorted(vars(module)) for module in model.modules()] == attributes


def test_compiled_blocks_score_shared_prefixes_and_full_logits(backend):
    model, rows = tiny.create_llama(), create_shared_prefix_rows()
    assert evaluate(model, rows, compile=True).nats == pytest.approx(compute_full_row_nats(model, rows), rel=1e-6)

    def clamp_logits(model, ids):
        return model(ids, use_cache=False).logits.clamp(max=2)

    backend.call_count, expected = 0, compute_full_row_nats(lambda ids: clamp_logits(model, ids), ROWS)
    assert evaluate(model, ROWS, compile=True, forward=clamp_logits).nats == pytest.approx(expected, rel=1e-6)
    assert backend.call_count == 2


def test_inductor_matches_eager(backend):
    set_backend("inductor")
    evaluator = Evaluator(ROWS, window=16, compile=True)
    assert evaluator(BlockModel()).nats == pytest.approx(compute_full_row_nats(BlockModel(), ROWS), rel=1e-6)
    assert evaluator.compiler.enabled


def test_hook_added_after_compilation_is_called(backend):
    model, evaluator = tiny.create_llama(), Evaluator(ROWS, window=16, compile=True)
    evaluator(model)
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: 2 * output)
    assert evaluator(model).nats == pytest.approx(compute_full_row_nats(model, ROWS), rel=1e-6)


def test_flex_attention_is_traced_in_one_graph(backend):
    mask = create_block_mask(lambda row, head, query, key: query >= key, None, None, 16, 16, device="cpu")

    def apply_attention(hidden):
        states = hidden[:, None]
        is_probe = hidden.shape[1] < 16
        return hidden if is_probe else flex_attention(states, states, states, block_mask=mask)[:, 0]

    expected = evaluate(BlockModel(apply_attention), ROWS, window=16, compile=False)
    assert evaluate(BlockModel(apply_attention), ROWS, window=16, compile=True).nats == pytest.approx(
        expected.nats, rel=1e-6
    )
    assert [graph.code.count("higher_order.flex_attention(") for graph in backend.graphs] == [1]


@pytest.mark.parametrize("compile_method", ["wrapper", "in place", "forward", "blocks", "none"])
def test_auto_compiles_only_if_training_is_compiled(backend, compile_method):
    model, training_backend = BlockModel(), CountingBackend()
    match compile_method:
        case "wrapper":
            model = torch.compile(model, backend=training_backend)
        case "in place":
            model.compile(backend=training_backend)
        case "forward":
            model.forward = torch.compile(model.forward, backend=training_backend)
        case "blocks":
            for name, block in model.blocks.items():
                model.blocks[name] = torch.compile(block, backend=training_backend)
    for _ in range(2):
        model(torch.tensor(ROWS)).sum().backward()
        assert evaluate(model, ROWS, window=16).nats == pytest.approx(
            compute_full_row_nats(BlockModel(), ROWS), rel=1e-6
        )
        evaluate(model, ROWS, window=16, compile=False)
    expected = (0, 0) if compile_method == "none" else (1, 6)
    assert (len(training_backend.graphs), backend.call_count) == expected


def test_auto_compiles_on_gpu_above_break_even():
    model = LanguageModel(tiny.create_llama(), None)
    break_even_tokens = compilation._BREAK_EVEN_ACTIVATIONS // (2 * 32)
    assert not compilation.should_compile(model, 2 * break_even_tokens)
    model.device = torch.device("cuda")
    assert compilation.should_compile(model, break_even_tokens)
    assert not compilation.should_compile(model, break_even_tokens - 1)


@pytest.mark.parametrize(
    ("interval", "total_steps", "total_epochs", "expected"),
    [
        (EvalInterval(step_count=10), 1000, 3, 101),
        (EvalInterval(epoch_count=2), 1000, 6, 4),
        (EvalInterval(epoch_count=1), None, -1, 20),
    ],
)
def test_interval_counts_planned_evaluations(interval, total_steps, total_epochs, expected):
    assert interval.count_evaluations(total_steps, total_epochs) == expected


def test_auto_is_resolved_once_from_planned_tokens(monkeypatch):
    planned_tokens = []
    monkeypatch.setattr(
        "ppl_callbacks.scoring.evaluator.should_compile", lambda _, tokens: planned_tokens.append(tokens)
    )
    monitor = Monitor(ROWS, **MONITOR_OPTIONS | {"every_n_steps": [1, 2]})
    for step in range(3):
        monitor.step(BlockModel(), step)
    assert planned_tokens == [3 * 6 * 16]


@pytest.mark.parametrize("was_compiled", [False, True])
def test_resume_keeps_stored_decision(backend, was_compiled):
    models = [BlockModel(), torch.compile(BlockModel())]
    monitor, resumed = Monitor(ROWS, **MONITOR_OPTIONS), Monitor(ROWS, **MONITOR_OPTIONS)
    monitor.step(models[was_compiled], 0)
    resumed.load_state_dict(json.loads(json.dumps(monitor.state_dict())))
    backend.call_count = 0
    resumed.step(models[not was_compiled], 1)
    assert backend.call_count == 3 * was_compiled


def test_compile_time_is_reported_separately(backend, capsys):
    model, monitor = BlockModel(), Monitor(ROWS, compile=True, **MONITOR_OPTIONS)
    first_logs, second_logs = (monitor.step(model, step) for step in range(2))
    assert first_logs["eval/heldout_compile_seconds"] == monitor.evaluator.compiler.seconds > 0
    assert "eval/heldout_compile_seconds" not in second_logs
    output = capsys.readouterr().out
    assert output.count("compiled in") == output.count("compiled blocks") == 1
    assert pickle.loads(pickle.dumps(monitor.evaluator))(model).nats == monitor.result.nats


def test_invalid_compile_option_is_rejected():
    with pytest.raises(ValueError, match="compile must be 'auto', True or False, got 'yes'"):
        Evaluator(ROWS, window=16, compile="yes")


def _score_with_failure_on_second_rank():
    def fail_on_second_rank(graph, inputs, **options):
        if dist.get_rank() == 1:
            raise OSError("no C++ compiler")
        return lambda *arguments: [output + 1 for output in graph(*arguments)]  # exposes a score that is not recomputed

    set_backend(fail_on_second_rank)
    model, monitor = create_parallel_model("fsdp2"), Monitor(ROWS, compile=True, **MONITOR_OPTIONS)
    with contextlib.redirect_stderr(io.StringIO()) as messages:
        losses = [monitor.step(model, step)["eval/heldout_loss"] for step in range(2)]
    return losses, monitor.state_dict()["compiled"], messages.getvalue().count("no C++ compiler")


def test_failure_on_one_rank_falls_back_on_all():
    losses = [pytest.approx(compute_full_row_nats(tiny.create_llama(), ROWS) / 96, rel=1e-6)] * 2
    assert run_on_ranks(2, _score_with_failure_on_second_rank) == [(losses, False, 1), (losses, False, 0)]


def _create_sharded_model(layout):
    if layout == "zero3":
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        zero = {"stage": 3, "stage3_param_persistence_threshold": 0}
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
        return deepspeed.initialize(model=tiny.create_llama(), config=config)[0]
    if layout == "fsdp2 over compile":
        return fully_shard(torch.compile(tiny.create_llama()), mesh=init_device_mesh("cpu", (2,)))
    return create_parallel_model(layout, use_orig_params=True)  # Dynamo requires it of FSDP1


def _score_sharded_model(layout):
    backend, model = set_backend(CountingBackend()), _create_sharded_model(layout)
    evaluator = Evaluator(ROWS, window=16, compile=True, process_group=dist.group.WORLD)
    return [evaluator(model).nats for _ in range(3)], evaluator.compiler.enabled, backend.call_count > 0


@pytest.mark.parametrize("layout", ["fsdp2", "fsdp2 over compile", "fsdp1", "zero3", "tp, local shards"])
def test_blocks_compile_inside_sharding_hooks(layout):
    expected = [pytest.approx(compute_full_row_nats(tiny.create_llama(), ROWS), rel=1e-6)] * 3
    assert run_on_ranks(2, _score_sharded_model, layout) == [(expected, True, True)] * 2
