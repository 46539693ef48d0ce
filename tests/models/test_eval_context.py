import random

import numpy as np
import pytest
import torch
import transformers

from ppl_callbacks import Evaluator, evaluate
from tests.support import tiny
from tests.support.plain import CustomHeadModel
from tests.support.reference import compute_full_row_nats


@pytest.mark.parametrize("should_fail", [False, True])
def test_evaluate_restores_modes_rng_state_and_head(should_fail, tokenizer, texts):
    model, calls = tiny.create_gpt2(dropout=0.5), []
    model.transformer.h[0].eval()

    def draw_random_numbers(*_):
        calls.append((random.random(), np.random.rand(), torch.rand(1)))
        if should_fail and len(calls) > 1:
            raise KeyError("from the model")

    def capture_state():
        states = random.getstate(), np.random.get_state()[1:3].__repr__(), torch.get_rng_state().tolist()
        return states, [
            (module.training, sorted(vars(module)), len(module._forward_hooks)) for module in model.modules()
        ]

    model.transformer.register_forward_hook(draw_random_numbers)
    before = capture_state()
    if should_fail:
        with pytest.raises(KeyError):
            evaluate(model, texts, tokenizer)
    else:
        assert evaluate(model, texts, tokenizer) == evaluate(tiny.create_gpt2(), texts, tokenizer)
    assert capture_state() == before and torch.is_grad_enabled()


def test_padding_warning_is_suppressed_only_during_evaluation(tokenizer, texts, monkeypatch):
    model, warnings = tiny.create_gpt2(pad_token_id=tokenizer.pad_token_id), []
    monkeypatch.setattr(transformers.modeling_utils.logger, "warning_once", warnings.append)
    assert evaluate(model, texts, tokenizer) == evaluate(tiny.create_gpt2(), texts, tokenizer)
    assert warnings == []
    model(torch.tensor([[5, tokenizer.pad_token_id]]))
    assert "attention_mask" in warnings[0]


def test_backward_succeeds_with_tensor_cached_during_evaluation(tokenizer, texts):
    def compute_logits(model, hidden):
        model.cache = getattr(model, "cache", torch.ones(16))
        return model.lm_head(hidden * model.cache)

    model = CustomHeadModel(compute_logits)
    evaluate(model, texts, tokenizer)
    model(torch.tensor([[1, 2]])).sum().backward()
    assert model.wte.weight.grad.any()


def test_gradients_are_computed_after_evaluation_in_same_autocast(tokenizer, texts):
    model, ids = tiny.create_llama(), torch.tensor([[1, 2, 3]])
    with torch.autocast("cpu"):
        evaluate(model, texts, tokenizer)
        model(ids, labels=ids).loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize("inplace", [False, True])
def test_evaluation_does_not_recompile_training_graph(inplace, tokenizer, texts):
    torch.compiler.reset()
    model, graphs, ids = CustomHeadModel(), [], torch.tensor([[1, 2, 3]])
    expected = evaluate(model, texts, tokenizer)

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph.forward

    compiled = (model.compile(backend=record_graph) or model) if inplace else torch.compile(model, backend=record_graph)
    for _ in range(2):
        compiled(ids).sum().backward()
        assert evaluate(compiled, texts, tokenizer) == expected
    assert len(graphs) == 1


def test_out_of_memory_reduces_batch_tokens_for_later_evaluations(model, tokenizer, texts):
    expected, failed_sizes = evaluate(model, texts, tokenizer, window=16), []

    def fail_above_limit(_, args):
        if args[0].numel() > max_tokens:
            failed_sizes.append(args[0].numel())
            torch.empty(1 << 60, dtype=torch.uint8)

    model.transformer.wte.register_forward_pre_hook(fail_above_limit)
    evaluator, max_tokens = Evaluator(texts, tokenizer, window=16), 100
    assert evaluator(model).nats == pytest.approx(expected.nats, rel=1e-6) and failed_sizes
    failed_sizes.clear()
    assert evaluator(model).nats == pytest.approx(expected.nats, rel=1e-6) and not failed_sizes
    max_tokens = 30
    with pytest.raises(torch.OutOfMemoryError, match="Reduce window"):
        evaluate(model, texts, tokenizer, window=48)


class AdapterMergingModel(CustomHeadModel):
    """Its `train` merges an adapter, in place and by rebinding, and toggles a dropout rate stored in a dict."""

    def __init__(self):
        super().__init__(
            lambda model, hidden: model.lm_head(torch.nn.functional.dropout(hidden, model.settings["dropout"]))
        )
        self.settings, self.merged, self.adapter = {"dropout": 0.5}, False, torch.randn(384, 16)

    def train(self, mode=True):
        self.settings["dropout"] = 0.5 * mode
        if self.merged == mode:
            self.lm_head.weight.data += -self.adapter if mode else self.adapter
            self.wte.weight.data = self.wte.weight.data + (-self.adapter if mode else self.adapter)
            self.merged = not mode
        return super().train(mode)


def test_overridden_train_is_called_and_reverted_exactly(tokenizer, texts):
    model, rows = AdapterMergingModel(), [[0, *tokenizer(text).input_ids][:20] for text in texts]
    model.wpe.eval()
    assert evaluate(model, rows, tokenizer).nats == pytest.approx(
        compute_full_row_nats(AdapterMergingModel().eval(), rows), rel=1e-6
    )
    assert all(map(torch.equal, model.parameters(), AdapterMergingModel().parameters()))
    assert (model.training, model.wpe.training, model.merged, model.settings) == (True, False, False, {"dropout": 0.5})
