"""Min-K% Prob, the membership AUC and canary exposure."""

import numpy as np
import pytest
import torch
from scipy import stats

from ppl_callbacks import Evaluator, canary_exposure, make_canaries, membership_auc, min_k_scores
from tests.support import tiny
from tests.support.reference import compute_reference_nats


def test_min_k_is_mean_of_least_likely_tokens(model, tokenizer):
    nats = sorted(compute_reference_nats(model, [0, *tokenizer("!?" * 5).input_ids], 16, 8))
    scores = Evaluator(["!?" * 5], tokenizer, window=16).token_scores(model)
    assert min_k_scores(scores) == pytest.approx([-np.mean(nats[-2:])])


def test_auc_matches_mann_whitney():
    suspect, fresh = np.random.default_rng(0).integers(0, 9, (2, 40))
    assert membership_auc(suspect, fresh) == pytest.approx(stats.mannwhitneyu(suspect, fresh).statistic / 1600)


def test_trained_documents_and_canaries_are_detected(tokenizer):
    texts, canaries = tiny.generate_texts(216, words=(10, 10)), make_canaries(22, digits=6)
    assert canaries == make_canaries(22, digits=6) != make_canaries(22, digits=6, seed=1)
    model = tiny.create_gpt2(initializer_range=0.02)
    ids = tokenizer(
        [tiny.EOS + text for text in texts[:16] + canaries[:2]], padding=True, return_tensors="pt"
    ).input_ids
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for _ in range(80):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    scores = min_k_scores(Evaluator(texts, tokenizer, window=64).token_scores(model))
    assert membership_auc(scores[:16], scores[116:]) > 0.95
    assert membership_auc(scores[16:116], scores[116:]) == pytest.approx(0.5, abs=0.1)
    bits = [exposure.bits for exposure in canary_exposure(model, canaries, tokenizer, look_alikes=255)]
    assert bits[:2] == [8, 8] and np.mean(bits[2:]) < 2.5
