"""Parallel layouts are inferred from behavior, on real gloo ranks."""

import random

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from ppl_callbacks import Evaluator
from ppl_callbacks.models.layout_probe import _merge_interacting_groups
from tests.scoring.test_ranks import apply_fsdp2
from tests.support import tiny
from tests.support.plain import CustomHeadModel
from tests.support.ranks import run_on_ranks
from tests.support.reference import compute_full_row_nats

ROWS = [
    torch.randint(4, 384, (length,), generator=torch.Generator().manual_seed(length)).tolist()
    for length in range(3, 22, 3)
]


def gather_states(hidden, group=None):
    gathered = [torch.empty_like(hidden) for _ in range(dist.get_world_size(group))]
    dist.all_gather(gathered, hidden.contiguous(), group)
    return gathered


def create_model(behavior):
    rank = dist.get_rank()
    match behavior:
        case "exchanges activations":  # as expert parallelism does; unequal shapes or batch counts would fail
            return CustomHeadModel(lambda model, hidden: model.lm_head(gather_states(hidden)[rank]))
        case "averages in pairs":
            group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
            return CustomHeadModel(lambda model, hidden: model.lm_head(sum(gather_states(hidden, group)) / 2))
        case "reads rank 1":
            return CustomHeadModel(lambda model, hidden: model.lm_head(gather_states(hidden)[1]))
        case "reduces selected tokens":

            def reduce_selected(model, hidden):
                dist.all_reduce(hidden[hidden > 0])
                return model.lm_head(hidden)

            return CustomHeadModel(reduce_selected)
        case "continues sequence":  # context parallelism: each rank's input follows the previous rank's

            def add_context(model, hidden):
                return model.lm_head(hidden + sum(states[:, -1:] for states in gather_states(hidden)[:rank]))

            return CustomHeadModel(add_context)
    return apply_fsdp2(tiny.create_llama(), mesh=init_device_mesh("cpu", (2,), mesh_dim_names=(behavior,)))


def _score_model(behavior):
    evaluator = Evaluator(ROWS, window=24, batch_tokens=40, process_group=dist.group.WORLD)
    try:
        with evaluator.open_loop(create_model(behavior)) as loop:
            return loop.layout.dp_rank, loop.finish().result.nats
    except (ValueError, RuntimeError) as error:
        return str(error)


@pytest.mark.parametrize(
    ("behavior", "expected_dp_ranks"),
    [
        ("exchanges activations", [0, 1, 2]),
        ("averages in pairs", [0, 1, 0, 1]),
        ("reads rank 1", [0, 0]),
        ("reduces selected tokens", [0, 0]),
        ("dp_shard_cp", [0, 1]),
    ],
)
def test_ranks_share_windows_only_if_they_interact(behavior, expected_dp_ranks):
    expected = pytest.approx(
        compute_full_row_nats(tiny.create_llama() if behavior == "dp_shard_cp" else CustomHeadModel(), ROWS), rel=1e-6
    )
    assert run_on_ranks(len(expected_dp_ranks), _score_model, behavior, timeout=60) == [
        (i, expected) for i in expected_dp_ranks
    ]


def test_context_parallelism_is_rejected_on_all_ranks():
    for message in run_on_ranks(2, _score_model, "continues sequence", timeout=60):
        assert "Context, sequence or pipeline parallelism cannot be scored" in message


@pytest.mark.parametrize("seed", range(20))
def test_groups_are_connected_components(seed):
    rng = random.Random(seed)
    rank_count = rng.randint(2, 12)
    edges = [rng.sample(range(rank_count), 2) for _ in range(rng.randint(0, rank_count))]
    components = [{rank} for rank in range(rank_count)]
    for edge in edges:
        adjacent = [component for component in components if component & set(edge)]
        components = [component for component in components if component not in adjacent] + [set().union(*adjacent)]

    def find_affected_ranks(changed):
        return [target for source, target in edges if source in changed and target not in changed]

    groups = _merge_interacting_groups([[rank] for rank in range(rank_count)], find_affected_ranks)
    assert groups == sorted(map(sorted, components))
