import gc
import weakref

import pytest
import torch

from benchmarks.architectures import build_tiny_model
from ppl_callbacks import Evaluator
from tests.models.test_models import ROWS
from tests.scoring.test_prefix_sharing import create_shared_prefix_rows, record_input_shapes, uses_prefix_sharing
from tests.support import tiny
from tests.support.plain import CustomHeadModel
from tests.support.reference import compute_full_row_nats


def count_forward_passes(evaluator, model, evaluation_count):
    shapes, counts = record_input_shapes(model), []
    for _ in range(evaluation_count):
        shapes.clear()
        evaluator(model)
        counts.append(len(shapes))
    return counts


def test_probes_run_at_powers_of_two():
    evaluator = Evaluator(tiny.create_training_rows(), window=16)
    assert count_forward_passes(evaluator, tiny.create_llama(), 9) == [2, 2, 1, 2, 1, 1, 1, 2, 1]


def test_new_model_or_precision_is_probed():
    evaluator, model = Evaluator(tiny.create_training_rows(), window=16), tiny.create_llama()
    count_forward_passes(evaluator, model, 2)
    assert count_forward_passes(evaluator, model.double(), 2) == [2, 2]
    assert count_forward_passes(evaluator, tiny.create_llama().double(), 1) == [2]


def test_cache_does_not_keep_model_alive():
    evaluator, model = Evaluator(ROWS, window=24), tiny.create_llama()
    evaluator(model)
    reference = weakref.ref(model.lm_head.weight)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("change", [{"scale": 1.5}, {"offset": torch.linspace(0, 3, 384)}])
def test_changed_head_transform_is_detected_in_cached_evaluation(change):
    model, evaluator = CustomHeadModel(lambda m, h: m.lm_head(h) * m.scale + m.offset), Evaluator(ROWS, window=24)
    model.scale, model.offset = 1, 0
    for _ in range(2):
        evaluator(model)
    with evaluator.open_loop(model) as loop:
        loop.score_windows(slice(2))
        vars(model).update(change)
        assert loop.finish().result.nats == pytest.approx(compute_full_row_nats(model, ROWS), rel=1e-6)


def test_zero_initialized_convolution_is_detected_in_cached_evaluation():
    model, evaluator = (
        build_tiny_model("lfm2", 4, layer_types=["conv", "full_attention"] * 2),
        Evaluator(create_shared_prefix_rows(), window=64),
    )
    weights = [weight.data.zero_() for name, weight in model.named_parameters() if name.endswith("conv.conv.weight")]
    assert uses_prefix_sharing(evaluator, model) and uses_prefix_sharing(evaluator, model)
    weights[0].normal_()
    assert evaluator(model).nats == pytest.approx(compute_full_row_nats(model, create_shared_prefix_rows()), rel=1e-6)
