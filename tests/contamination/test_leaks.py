"""`check_leaks=True` and `overlap`."""

import json
import random
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

from ppl_callbacks import Monitor, evaluate, overlap
from ppl_callbacks.cli import main
from ppl_callbacks.monitoring.leak_detector import LeakDetector
from tests.support import tiny
from tests.support.ranks import run_on_ranks

HELDOUT = tiny.generate_texts(100, seed=1, words=(12, 40))
TRAIN = tiny.generate_texts(300, seed=2)
LEAKED_INDICES = set(random.Random(0).sample(range(100), 10))


def create_monitor(data=HELDOUT):
    return Monitor(data, tiny.get_tokenizer(), window=32, every_n_steps=1, check_leaks=True)


def pack_texts(texts, length=128):
    ids = [i for text in texts for i in (*tiny.get_tokenizer()(text).input_ids, 0)]
    return torch.tensor(ids + [0] * (-len(ids) % length)).view(-1, length)


def create_contaminated_texts():
    texts = TRAIN + [HELDOUT[index] for index in LEAKED_INDICES]
    random.Random(0).shuffle(texts)
    return texts


def test_monitor_flags_exactly_leaked_documents(model, tokenizer, capsys):
    monitor, rows = create_monitor(), pack_texts(create_contaminated_texts())
    assert monitor.step(model, 0)["eval/heldout_leaked"] == 0
    for batch in rows.split(4):
        monitor.observe(batch)
    logs = monitor.step(model, 1)
    assert {document.index for document in monitor.overlap.documents} == LEAKED_INDICES
    clean = evaluate(model, [text for i, text in enumerate(HELDOUT) if i not in LEAKED_INDICES], tokenizer, window=32)
    assert logs["eval/heldout_clean_bpb"] == pytest.approx(clean.bpb)

    seen = {tuple(row[i : i + 13]) for row in rows.tolist() for i in range(len(row) - 12)}
    documents = tokenizer(HELDOUT).input_ids
    covered = [
        {j for i in range(len(d) - 12) if tuple(d[i : i + 13]) in seen for j in range(i, i + 13)} for d in documents
    ]
    assert logs["eval/heldout_leaked"] == sum(map(len, covered)) / sum(map(len, documents))

    resumed = create_monitor()
    resumed.load_state_dict(monitor.state_dict())
    resumed.observe(pack_texts(TRAIN[:1]))
    assert resumed.step(model, 2)["eval/heldout_leaked"] == logs["eval/heldout_leaked"]
    output = capsys.readouterr().out
    assert output.count("has leaked") == 1 and all(f"row {index + 1} (" in output for index in LEAKED_INDICES)


def test_prompts_padding_and_boilerplate_are_not_leaks(model):
    boilerplate, filler = tiny.generate_texts(1, seed=8, words=(20, 20))[0], "!" * 30
    prompts = tiny.generate_texts(10, seed=9, words=(20, 20))
    rows = [
        {"prompt": prompt, "completion": f" {boilerplate} {text}"}
        for prompt, text in zip(prompts, HELDOUT, strict=False)
    ]
    monitor = create_monitor([*rows, filler + HELDOUT[50]])
    monitor.observe(
        pack_texts(
            [f"{prompt} {boilerplate} {text}{filler}" for prompt, text in zip(prompts, TRAIN, strict=False)], 512
        )
    )
    context_only = pack_texts([HELDOUT[50]])
    monitor.observe({"input_ids": context_only, "labels": torch.full_like(context_only, -100)})
    assert monitor.step(model, 1)["eval/heldout_leaked"] == 0


def test_shared_phrase_is_counted_without_warning(model, capsys):
    text = " ".join(HELDOUT[:4])
    monitor = create_monitor([text])
    monitor.observe(pack_texts([text[:50]]))
    assert monitor.step(model, 1)["eval/heldout_leaked"] > 0.01
    assert not monitor.overlap.documents and "leaked" not in capsys.readouterr().out


def test_long_document_is_checked_per_segment(model, tokenizer):
    parts = [" ".join(tiny.generate_texts(110, seed=seed))[:12288] for seed in (3, 4)]
    monitor = create_monitor(["".join(parts)])
    monitor.observe(pack_texts(parts[:1], 4096))
    logs = monitor.step(model, 1)
    assert logs["eval/heldout_leaked"] == pytest.approx(0.5, abs=0.02)
    second_half = evaluate(model, [{"prompt": parts[0], "completion": parts[1]}], tokenizer, window=32)
    assert logs["eval/heldout_clean_bpb"] == pytest.approx(second_half.bpb, rel=1e-3)


def test_check_leaks_raises_when_nothing_can_be_matched(model):
    with pytest.raises(ValueError, match="no training batch"):
        create_monitor().step(model, 1)
    with pytest.raises(ValueError, match="cannot find the token ids"):
        create_monitor().observe(torch.zeros(2, 20))
    with pytest.raises(ValueError, match="shorter n-grams"):
        create_monitor(["ba"])


def test_observe_does_not_sync_device():
    monitor = create_monitor()
    monitor.observe(
        torch.zeros(2, 64, dtype=torch.long, device="meta"), torch.zeros(2, 64, dtype=torch.long, device="meta")
    )
    assert monitor.leak_detector.matcher._seen.is_meta


def _observe_half_per_rank():
    monitor = create_monitor()
    monitor.observe(pack_texts(create_contaminated_texts()[dist.get_rank() :: 2]))
    monitor.step(tiny.create_gpt2(), 1)
    return {document.index for document in monitor.overlap.documents}


def test_matches_are_merged_across_ranks():
    assert run_on_ranks(2, _observe_half_per_rank) == [LEAKED_INDICES, LEAKED_INDICES]


def test_overlap_finds_leaked_documents_in_every_format(tokenizer):
    Path("train.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in create_contaminated_texts()))
    Path("train.txt").write_text("\n".join(tiny.generate_texts(2200, seed=6) + create_contaminated_texts()))
    np.save("train.npy", pack_texts(create_contaminated_texts()).flatten().numpy())
    pairs = [
        {"prompt": HELDOUT[-1 - i % 100] + "\n", "completion": text}
        for i, text in enumerate(create_contaminated_texts())
    ]
    for train in ("train.jsonl", "train.txt", "train.npy", pairs):
        result = overlap(HELDOUT, train, tokenizer)
        assert {document.index: document.share for document in result.documents} == dict.fromkeys(LEAKED_INDICES, 1)
    assert overlap(HELDOUT, TRAIN, tokenizer).share == 0


@pytest.mark.parametrize("copy_count", [3, 4])
def test_near_duplicate_documents_are_not_exempt(copy_count, tokenizer):
    passages, questions = (
        tiny.generate_texts(6, seed=11, words=(60, 60)),
        iter(tiny.generate_texts(24, seed=12, words=(2, 8))),
    )
    heldout = [f"{passage} {next(questions)}" for passage in passages for _ in range(copy_count)]
    result = overlap(heldout, heldout, tokenizer)
    assert (result.share, result.exempt_share, len(result.documents)) == (1, 0, len(heldout))
    result = overlap(heldout, passages[:1], tokenizer)
    assert {document.index for document in result.documents} == set(range(copy_count))


def create_id_rows(documents):
    return [{"input_ids": np.array([1, *document])} for document in documents]


def test_shared_header_is_exempt_and_counted_in_exempt_share():
    header, *bodies = np.random.default_rng(0).integers(3, 250, size=(6, 60)).tolist()
    files = [header[:30] + body for body in bodies[:4]] + [header[:30] + bodies[4][:15]]
    result = overlap(create_id_rows([*files, [5, 6, 7]]), create_id_rows([header]))
    assert (result.share, result.documents) == (0, [])
    assert result.exempt_share == (5 * 30 + 3) / (4 * 90 + 45 + 3)
    assert [document.index for document in overlap(create_id_rows(files), create_id_rows(files[4:])).documents] == [4]
    only_header = overlap(create_id_rows([*files, header[:30]]), create_id_rows([header]))
    assert [(document.index, document.share) for document in only_header.documents] == [(5, 1)]


def test_template_requires_three_documents():
    passage, *bodies = np.random.default_rng(0).integers(3, 250, size=(4, 60)).tolist()
    files = [passage[:30] + body for body in bodies]
    assert [overlap(create_id_rows(files[:count]), create_id_rows([passage])).share for count in (2, 3)] == [1 / 3, 0]


def test_document_is_flagged_at_half_coverage():
    ids = list(range(3, 63))
    assert [len(overlap(create_id_rows([ids]), create_id_rows([ids[:count]])).documents) for count in (29, 30)] == [
        0,
        1,
    ]


def test_match_spans_chunks_but_not_documents(monkeypatch):
    monkeypatch.setattr("ppl_callbacks.data.documents.DOCUMENT_CHUNK_CHARACTERS", 80)
    monkeypatch.setattr("ppl_callbacks.contamination.overlap._BATCH_CHARACTERS", 160)
    monkeypatch.setattr("ppl_callbacks.contamination.overlap._MATCH_CHUNK_TOKENS", 16)
    ids = np.arange(3, 203)
    heldout = create_id_rows([ids[start : start + 13] for start in range(0, 188, 13)])  # each is one n-gram
    assert overlap(heldout, [ids]).share == 1
    result = overlap(heldout, [ids[:30], ids[30:]])
    assert set(range(15)) - {document.index for document in result.documents} == {30 // 13}


@pytest.mark.parametrize("create_batch", [lambda ids, labels: {"input_ids": ids, "labels": labels}, lambda *pair: pair])
def test_match_excludes_tokens_with_ignored_labels(create_batch, model):
    ids = torch.arange(3, 43)
    monitor = Monitor(create_id_rows([ids]), None, window=32, every_n_steps=1, watch="loss", check_leaks=True)
    monitor.observe(create_batch(ids[None], ids.masked_fill(ids < 13, -100)[None]))
    assert monitor.step(model, 1)["eval/heldout_leaked"] == 30 / 40


def test_overlap_command_prints_exempt_share(tokenizer, capsys):
    tokenizer.save_pretrained("tokenizer")
    texts = [HELDOUT[0], "ba"]
    Path("set.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    long_length, short_length = map(len, tokenizer(texts).input_ids)
    command = ["overlap", "set.jsonl", "set.jsonl", "--tokenizer", "tokenizer"]
    main(command)
    assert f"{short_length / (long_length + short_length):.2%} are exempt" in capsys.readouterr().out
    main([*command, "--json"])
    assert json.loads(capsys.readouterr().out)["exempt_share"] == short_length / (long_length + short_length)


def create_detector(rows):
    monitor = Monitor(rows, None, window=32, every_n_steps=1, watch="loss")
    return LeakDetector(monitor.evaluator.heldout, monitor.config)


def create_version_1_rows():
    """Return each case that version 1 distinguished: a header, near-duplicates, exact and reordered copies, filler."""
    rng = random.Random(0)
    header, passage, *bodies = ([rng.randrange(3, 250) for _ in range(length)] for length in (20, 60, *[40] * 8))
    rows = [header + body for body in bodies[:4]] + [passage + body[:15] for body in bodies[4:7]] + [bodies[7]] * 3
    rows += [passage[::-1] + list(order) + bodies[0][::-1] for order in ((5, 6, 7), (6, 5, 7), (7, 6, 5))]
    return [{"input_ids": [1, *row]} for row in (*rows, [9] * 20 + bodies[1][::-1])]


# Written by release 91ec7fd after training on documents 1, 4, 7, 10 and 13.
VERSION_1_STATE = {
    "ngram": 13,
    "seen": "eAEBJQDa/1Yain2X/GdfSE+8+lEvv1i/+XEkmba9lh6/89rTOWMpj+bKvbBtdBSS",
    "warned": True,
}


def test_version_1_state_is_migrated():
    detector = create_detector(create_version_1_rows())
    detector.load_state_dict(VERSION_1_STATE)
    reloaded = create_detector(create_version_1_rows())
    reloaded.load_state_dict(json.loads(json.dumps(detector.state_dict())))
    # As that release reported. Document 4's passage is now eligible too, but version 1 stored no matches for it.
    expected_shares = {7: 1, 8: 1, 9: 1, 10: 1, 11: 101 / 103, 12: 100 / 103, 1: 40 / 60, 13: 35 / 60}
    for result in (detector.compute_overlap(), reloaded.compute_overlap()):
        assert result.share == 0.5387840670859538
        assert {document.index: document.share for document in result.documents} == expected_shares
    assert reloaded.has_warned


def test_saved_state_is_independent_of_exemptions(monkeypatch):
    rows, detector = create_version_1_rows(), create_detector(create_version_1_rows())
    monkeypatch.setattr(
        "ppl_callbacks.contamination.ngram_index._find_eligible_ngrams", lambda heldout, index: index.ngram_mask
    )
    detector_without_exemptions = create_detector(rows)
    detector.matcher.observe(torch.tensor(rows[0]["input_ids"][:21]))
    detector_without_exemptions.load_state_dict(detector.state_dict())
    assert (detector.exempt_share > 0, detector.compute_overlap().share) == (True, 0)
    assert detector_without_exemptions.compute_overlap().share == 4 * 20 / sum(
        len(row["input_ids"]) - 1 for row in rows
    )


@pytest.mark.parametrize(
    "corruption",
    [{"seen": "eAHLAAAAaQBp"}, {"seen": "AAAA"}, {"seen": 1}, {"ngram": "13"}, {"warned": 2}, {"version": 3}],
)
def test_corrupt_state_is_rejected(corruption):
    detector = create_detector(create_version_1_rows())
    for state in (VERSION_1_STATE, detector.state_dict()):
        with pytest.raises(ValueError, match="leak findings"):
            detector.load_state_dict(state | corruption)
    assert not detector.has_observed


def test_peak_memory_is_under_40_bytes_per_token():
    documents = np.random.default_rng(0).integers(3, 50_000, size=(1000, 500))
    documents[:, :20] = documents[0, :20]
    monitor = Monitor(create_id_rows(documents), None, window=512, every_n_steps=1, watch="loss")
    tracemalloc.start()
    try:
        detector = LeakDetector(monitor.evaluator.heldout, monitor.config)
        detector.matcher.observe(torch.from_numpy(documents[::2]))
        detector.load_state_dict(detector.state_dict())
        result = detector.compute_overlap()
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes / documents.size + 1 < 40  # torch's one byte per token is not traced
    assert (result.share, result.exempt_share) == (0.48, 0.04)
    assert {document.index for document in result.documents} == set(range(0, 1000, 2))


def test_pooled_leak_metrics_use_score_domain_weights_under_max_tokens(model, tokenizer):
    data = {"large": tiny.generate_texts(1000, seed=7), "small": HELDOUT[:10]}
    monitor = Monitor(data, tokenizer, window=64, every_n_steps=1, check_leaks=True, max_tokens=2000)
    logs = monitor.step(model, 0)
    assert logs["eval/heldout_clean_bpb"] == pytest.approx(logs["eval/heldout_bpb"])
    monitor.observe(pack_texts(data["small"], 4096))
    small_tokens, large_tokens = (len(tokenizer(" ".join(data[name])).input_ids) for name in ("small", "large"))
    assert monitor.step(model, 1)["eval/heldout_leaked"] == pytest.approx(
        small_tokens / (small_tokens + large_tokens), rel=0.3
    )
