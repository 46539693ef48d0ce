import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from ppl_callbacks import Evaluator, Monitor, evaluate
from ppl_callbacks.models.language_model import LanguageModel
from ppl_callbacks.models.probes import get_rounding_tolerance
from tests.support import tiny
from tests.support.ranks import run_on_ranks

DATASETS = {"many": tiny.generate_texts(9, seed=3, rare_rate=0.1), "five windows": ["!" * 48], "one window": ["ba be"]}
OPTIONS = {"window": 16, "batch_tokens": 40}


def apply_tensor_parallel(model, mesh, head_style=None):
    plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer.mlp, mesh, plan)
    if head_style:
        parallelize_module(model.lm_head, mesh, head_style)
    return model


def apply_fsdp2(model, **options):
    for module in (*model.model.layers, model.lm_head, model):
        fully_shard(module, **options)
    return model


def create_parallel_model(layout, **options):
    model, rank_count = tiny.create_llama(), dist.get_world_size()
    match layout:
        case "ddp":
            return torch.nn.parallel.DistributedDataParallel(model)
        case "fsdp1":
            policy = ModuleWrapPolicy([type(model.model.layers[0])])
            return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **options)
        case "fsdp2":
            return apply_fsdp2(model, mesh=init_device_mesh("cpu", (rank_count,)))
        case "hsdp":
            return apply_fsdp2(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")))
        case "tp, local shards":
            return apply_tensor_parallel(model, init_device_mesh("cpu", (rank_count,)), ColwiseParallel())
        case "tp, by transformers" | "pp, by transformers":
            config = transformers.distributed.DistributedConfig(**{f"{layout[:2]}_size": rank_count})
            return transformers.AutoModelForCausalLM.from_pretrained("start", distributed_config=config)
        case "tp, DTensor logits":
            head_style = ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)
            return apply_tensor_parallel(model, init_device_mesh("cpu", (rank_count,)), head_style)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
    model = apply_tensor_parallel(model, mesh["b"], ColwiseParallel())
    return apply_fsdp2(model, mesh=mesh["a"]) if layout == "fsdp2 x tp" else model


def count_local_parameters(model):
    return sum((weight.to_local() if isinstance(weight, DTensor) else weight).numel() for weight in model.parameters())


def _score_datasets(layout):
    model, results = create_parallel_model(layout), {}
    parameter_count = count_local_parameters(model)
    for key, data in DATASETS.items():
        monitor = Monitor(data, tiny.get_tokenizer(), every_n_steps=1, **OPTIONS)
        monitor.step(model, 1)
        results[key] = monitor.result
    assert count_local_parameters(model) == parameter_count
    return parameter_count, results


@pytest.mark.parametrize(
    ("layout", "rank_count"),
    [
        *[("ddp", rank_count) for rank_count in (1, 2, 3)],
        *[("fsdp1", 2), ("fsdp2", 2), ("fsdp2", 3), ("hsdp", 4)],
        *[
            ("tp, local shards", 2),
            ("tp, DTensor logits", 2),
            ("tp, by transformers", 2),
            ("pp, by transformers", 2),
            ("fsdp2 x tp", 4),
            ("replicas x tp", 4),
        ],
    ],
)
def test_every_layout_matches_single_process_result(layout, rank_count):
    tiny.create_llama().save_pretrained("start")
    outcomes = run_on_ranks(rank_count, _score_datasets, layout)
    for parameter_count, results in outcomes:
        assert (parameter_count < count_local_parameters(tiny.create_llama())) == (layout != "ddp")
        assert results == outcomes[0][1]
    for key, result in outcomes[0][1].items():
        expected = evaluate(tiny.create_llama(), DATASETS[key], tiny.get_tokenizer(), **OPTIONS)
        assert (result.tokens, result.bytes) == (expected.tokens, expected.bytes)
        assert result.bpb == pytest.approx(expected.bpb, rel=1e-6)


def _count_scored_windows():
    model, batch_sizes = tiny.create_llama(), []
    if dist.get_rank() == 0:  # without a process group it is local, so it must not hang
        evaluate(model, DATASETS["many"], tiny.get_tokenizer(), **OPTIONS)
    evaluator = Evaluator(DATASETS["five windows"], tiny.get_tokenizer(), process_group=dist.group.WORLD, **OPTIONS)
    with evaluator.open_loop(model) as loop:
        model.model.embed_tokens.register_forward_pre_hook(lambda _, args: batch_sizes.append(len(args[0])))
        loop.finish()
    return sum(batch_sizes)


def test_windows_are_partitioned_without_duplicates():
    assert sorted(run_on_ranks(3, _count_scored_windows)) == [1, 2, 2]


def _collect_error_messages():
    rank, messages = dist.get_rank(), []

    def raise_on_rank_1(_, args):
        if rank == 1 and args[0].shape[1] == 16:
            raise KeyError("raised on rank 1")

    def raise_out_of_memory(_, args):
        if args[0].shape[1] == 16:
            raise torch.OutOfMemoryError

    failing_model, oom_model = tiny.create_llama(), create_parallel_model("fsdp2")
    failing_model.model.embed_tokens.register_forward_pre_hook(raise_on_rank_1)
    oom_model.model.embed_tokens.register_forward_pre_hook(raise_out_of_memory)
    texts = DATASETS["many"]
    cases = [(tiny.create_llama(), texts[rank:]), (tiny.create_llama(), "gone.txt" if rank else texts)]
    for model, data in [*cases, (failing_model, texts), (oom_model, texts)]:
        with pytest.raises(Exception) as error_info:
            Monitor(data, tiny.get_tokenizer(), every_n_steps=1, **OPTIONS).step(model, 1)
        messages.append(str(error_info.value))
    return messages


def test_error_on_one_rank_is_raised_on_all():
    causes = ["different held-out data", "gone.txt", "raised on rank 1", "reduce batch_tokens"]
    for messages in run_on_ranks(2, _collect_error_messages):
        for cause, message in zip(causes, messages, strict=True):
            assert cause in message


def _train_model(layout, is_monitored):
    model = create_parallel_model(layout)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    monitor, losses = Monitor(DATASETS["many"], tiny.get_tokenizer(), every_n_steps=1, **OPTIONS), []
    for step, ids in enumerate(tiny.create_training_rows(4, seed=dist.get_rank()).split(1)):
        if is_monitored:
            monitor.step(model, step)
        losses.append(model(ids, labels=ids).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return [loss.item() for loss in losses]


def _train_with_and_without_monitor(layout):
    return _train_model(layout, True), _train_model(layout, False)


@pytest.mark.parametrize("layout", ["ddp", "fsdp1", "fsdp2"])
def test_monitor_does_not_change_distributed_training_losses(layout):
    for monitored_losses, expected in run_on_ranks(2, _train_with_and_without_monitor, layout):
        assert monitored_losses == expected


def _monitor_on_rank_0():
    if dist.get_rank() == 0:
        monitor = Monitor(DATASETS["many"], tiny.get_tokenizer(), every_n_steps=1, process_group=None, **OPTIONS)
        return monitor.step(tiny.create_llama(), 1)["eval/heldout_bpb"]


def test_monitor_without_process_group_runs_on_one_rank():
    expected = evaluate(tiny.create_llama(), DATASETS["many"], tiny.get_tokenizer(), **OPTIONS).bpb
    assert run_on_ranks(2, _monitor_on_rank_0) == [pytest.approx(expected), None]


def _score_with_modified_rank(difference):
    model = create_parallel_model("fsdp2")
    changes = {"strategy": lambda x: x.clamp(-50, 50), "transform": lambda x: x * (1 + 1e-5)}
    if dist.get_rank() == 1 and difference in changes:
        model.lm_head.register_forward_hook(lambda _, args, logits: changes[difference](logits))
    if dist.get_rank() == 1 and difference == "padding":
        model.model.rotary_emb.rope_type, model.config.max_position_embeddings = "default, though named dynamic", 8
        model.model.rotary_emb.forward = tiny.create_llama().model.rotary_emb.forward
    evaluator = Evaluator(DATASETS["many"] + ["ba be"], tiny.get_tokenizer(), process_group=dist.group.WORLD, **OPTIONS)
    with evaluator.open_loop(model) as loop:
        return loop.probe_result.strategy.description, loop.probe_result[1:], loop.finish().result.bpb


@pytest.mark.parametrize("difference", ["strategy", "transform", "padding"])
def test_sharded_ranks_agree_on_probe_result(difference):
    rank_0, rank_1 = run_on_ranks(2, _score_with_modified_rank, difference, timeout=60)
    assert rank_0 == rank_1
    assert rank_0[0].startswith("fast path" if difference == "padding" else "full logits")
    expected = evaluate(tiny.create_llama(), DATASETS["many"] + ["ba be"], tiny.get_tokenizer(), **OPTIONS)
    assert rank_0[-1] == pytest.approx(expected.bpb, rel=1e-5)


def _get_precision_and_tolerance():
    policy = torch.distributed.fsdp.MixedPrecisionPolicy(torch.bfloat16)
    model = apply_fsdp2(tiny.create_llama(), mp_policy=policy, reshard_after_forward=True)
    # With forward=, the probe sees only float32 logits and float32 shards.
    evaluator = Evaluator(
        DATASETS["many"], tiny.get_tokenizer(), forward=lambda model, ids: model(ids).logits, **OPTIONS
    )
    with evaluator.open_loop(model) as loop:
        return loop.setup.precision, get_rounding_tolerance(LanguageModel(model, None))


def test_precision_is_fsdp_param_dtype():
    [(precision, tolerance)] = run_on_ranks(1, _get_precision_and_tolerance)
    assert precision == "bfloat16" and tolerance > torch.finfo(torch.bfloat16).eps
