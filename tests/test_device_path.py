"""On fake GPUs, results match the CPU's without extra syncs. `tests/test_cuda.py` runs the same checks on real GPUs.

Each scenario takes the GPUs and returns its observations, since the fake GPUs exist in another process.
"""

import copy
import json
from collections import Counter
from functools import partial
from itertools import product

import accelerate
import pytest
import torch
from torch import nn

from ppl_callbacks import BitsPerByte, BitsPerCharacter, Evaluator, Monitor, Perplexity, evaluate
from tests.support import tiny
from tests.support.fake_gpu import run_on_fake_gpus

TEXTS = tiny.generate_texts(6, seed=1, words=(10, 20))
WINDOW = 16
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bf16"])
METRICS = pytest.mark.parametrize("metric_class", [Perplexity, BitsPerByte, BitsPerCharacter])


def compute_clamped_logits(model, ids):
    return model(ids, use_cache=False).logits.clamp(max=2)


def compute_token_loss(model, ids, targets):
    logits = model(ids, use_cache=False).logits.float()
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")


# For each scoring strategy: the options that select it, and the prefix of its description.
STRATEGIES = {
    "tiles": ({}, "fast path"),
    "lora": ({}, "fast path"),
    "logits": ({"forward": compute_clamped_logits}, "full logits"),
    "token_loss": ({"token_loss": compute_token_loss}, "scored by token_loss"),
}


def create_llama_on_devices(dtype, devices, *, tied=True, lora=False):
    """On two devices, the layout is that of `device_map="auto"`: a tied head stays with the embedding."""
    model = tiny.create_llama(attn_implementation="eager", tie_word_embeddings=tied).to(dtype)
    if lora:
        peft = pytest.importorskip("peft")  # a GPU machine may lack it
        config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
        model = peft.get_peft_model(model, config).get_base_model()
    if len(devices) == 1:
        return model.to(devices[0])
    first, second = devices
    device_map = dict.fromkeys(["model.embed_tokens", "model.layers.0"], first)
    device_map |= dict.fromkeys(["model.layers.1", "model.norm", "model.rotary_emb"], second)
    return accelerate.dispatch_model(model, device_map | {"lm_head": first if tied else second})


def count_own_syncs(syncs):
    """Exclude the syncs in transformers: without a cache, each forward pass checks whether its rows are packed."""
    return Counter(location for location in syncs if "/transformers/" not in location)


def score_on_cpu_and_gpus(gpus, strategy, dtype, device_count, tied):
    evaluator = Evaluator(TEXTS, tiny.get_tokenizer(), window=WINDOW, **STRATEGIES[strategy][0])
    results = []
    for devices in (["cpu"], gpus.devices[:device_count]):
        model = create_llama_on_devices(dtype, devices, tied=tied, lora=strategy == "lora")
        with evaluator.open_loop(model) as loop:
            results.append((loop.finish().result, loop.nats, loop.setup.description))
    return *results, {str(weight.device) for weight in model.parameters()}


def score_with_offset_logits(gpus, forward, dtype=torch.bfloat16):
    """Return the CPU's float64 nats and the GPU's. A common logit offset, as in pythia, exceeds 16-bit precision."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(tiny.VOCAB_SIZE, 16), nn.Linear(16, tiny.VOCAB_SIZE, bias=False)).bfloat16()
    model[1].weight.data[:, 0] = 512
    models = copy.deepcopy(model).double(), model.to(gpus.devices[0], dtype)
    return [
        evaluate(candidate, TEXTS, tiny.get_tokenizer(), window=WINDOW, forward=forward).nats for candidate in models
    ]


def compute_shifted_logits(model, ids):
    return model(ids) + 1


def record_evaluation_syncs(gpus, strategy, device_count):
    """Return the forward pass count and the syncs of an evaluation with few batches, and of one with many."""
    model = create_llama_on_devices(torch.bfloat16, gpus.devices[:device_count], lora=strategy == "lora")
    passes, results = [], []
    model.register_forward_pre_hook(lambda *_: passes.append(None))
    for batch_tokens in (4096, 4096, WINDOW):  # the first warms up
        evaluator = Evaluator(
            TEXTS[:2], tiny.get_tokenizer(), window=WINDOW, batch_tokens=batch_tokens, **STRATEGIES[strategy][0]
        )
        passes.clear()
        with gpus.record_syncs() as syncs:
            evaluator(model)
        results.append((len(passes), count_own_syncs(syncs)))
    return results[1:]


def create_leaking_batches(device):
    """Return batches in each supported format. `TEXTS[0]` leaks, and `TEXTS[1]` is present with all labels masked."""
    clean = tiny.create_training_rows(4).to(device)
    leaked, masked = (torch.tensor([tiny.get_tokenizer()(text).input_ids], device=device) for text in TEXTS[:2])
    attention_mask = (torch.arange(clean.shape[1], device=device) < 10).long().expand_as(clean)
    return [
        clean.int(),
        (leaked, leaked),
        {"input_ids": masked, "labels": torch.full_like(masked, -100)},
        {"input_ids": clean, "attention_mask": attention_mask},
    ]


def create_leak_monitor(every_n_steps):
    return Monitor(TEXTS, tiny.get_tokenizer(), window=WINDOW, every_n_steps=every_n_steps, check_leaks=True)


def run_monitor_with_resume(gpus, dtype, device_count):
    """Return the logs, overlap and best step of a run that is saved and resumed halfway, on the CPU and on GPUs."""
    results = []
    for devices in (["cpu"], gpus.devices[:device_count]):
        model, monitor, logs = create_llama_on_devices(dtype, devices), create_leak_monitor(2), []
        for step, batch in enumerate(create_leaking_batches(devices[0]), 1):
            monitor.observe(batch)
            model.model.norm.weight.data.mul_(0.75)
            logs.append(monitor.step(model, step) or {})
            if step == 2:
                state, monitor = json.loads(json.dumps(monitor.state_dict())), create_leak_monitor(2)
                monitor.load_state_dict(state)
        results.append((logs, monitor.overlap, monitor.best_step))
    return results


def record_training_syncs(gpus):
    """Return the syncs of steps without an evaluation, and the logs of the next evaluation."""
    model, monitor = create_llama_on_devices(torch.float32, gpus.devices[:1]), create_leak_monitor(100)
    batches = create_leaking_batches(gpus.devices[0])
    monitor.observe(batches[0])  # the first calls upload the n-gram table and probe the model
    monitor.step(model, 1)
    with gpus.record_syncs() as syncs:
        for step, batch in enumerate(batches, 2):
            monitor.observe(batch)
            monitor.step(model, step)
    return syncs, monitor.step(model, 100)


def run_metric_updates(gpus, metric_class, dtype, from_nats):
    """Return the value after three updates and the syncs of the last two, on the CPU and on the GPU."""
    # This tokenizer has a dummy prefix and encodes a space in three bytes, so every lookup table is used.
    tokenizer = tiny.create_markerless_tokenizer()
    labels = torch.tensor(tokenizer.encode(" ".join(tiny.generate_texts(9, rare_rate=0.3))).ids[:192]).view(3, 4, 16)
    labels[:, 0, :5] = -100
    torch.manual_seed(0)
    preds = (torch.rand(*labels.shape, *([] if from_nats else [tokenizer.get_vocab_size()])) * 9).to(dtype)
    create_metric = metric_class if metric_class is Perplexity else partial(metric_class, tokenizer)
    results = []
    for device in ("cpu", gpus.devices[-1]):
        metric = create_metric(shift=True, from_nats=from_nats).to(device)
        first_batch, *other_batches = zip(preds.to(device), labels.to(device), strict=True)
        metric.update(*first_batch)  # uploads the tables
        with gpus.record_syncs() as syncs:
            for batch in other_batches:
                metric.update(*batch)
        results.append((metric.compute().item(), syncs))
    return results


def run_bpb_with_byte_count(gpus, on_device):
    device = gpus.devices[0]
    metric, logits = BitsPerByte().to(device), torch.zeros(1, 2, 16, device=device)
    targets = torch.tensor([[1, 2]], device=device)
    num_bytes = torch.tensor([4], device=device) if on_device else 4
    metric.update(logits, targets, num_bytes)
    with gpus.record_syncs() as syncs:
        metric.update(logits, targets, num_bytes)
    return metric.compute().item(), syncs


class DeviceChecks:
    """Subclasses define `run_scenario`, `require_devices`, and a `tolerance` per dtype."""

    @DTYPES
    @pytest.mark.parametrize(
        ("strategy", "device_count", "tied"),
        [*product(STRATEGIES, [1, 2], [True]), ("tiles", 2, False), ("logits", 2, False)],
    )
    def test_evaluator_matches_cpu(self, strategy, dtype, device_count, tied):
        self.require_devices(device_count)
        (expected, expected_nats, _), (result, nats, description), devices = self.run_scenario(
            score_on_cpu_and_gpus, strategy, dtype, device_count, tied
        )
        tolerance = self.tolerance[dtype]
        assert len(devices - {"cpu"}) == device_count
        assert description.startswith(STRATEGIES[strategy][1])
        assert result.bpb == pytest.approx(expected.bpb, rel=tolerance)
        assert nats == pytest.approx(expected_nats, abs=100 * tolerance)
        assert result.correct_tokens == pytest.approx(expected.correct_tokens, abs=tolerance * len(nats))

    @pytest.mark.parametrize("forward", [None, compute_shifted_logits], ids=["tiles", "logits"])
    def test_bf16_head_returns_float32(self, forward):
        expected, nats = self.run_scenario(score_with_offset_logits, forward)
        assert nats == pytest.approx(expected, rel=1e-4)

    @pytest.mark.parametrize("device_count", [1, 2])
    @pytest.mark.parametrize("strategy", STRATEGIES)
    def test_sync_count_is_independent_of_batch_count(self, strategy, device_count):
        self.require_devices(device_count)
        (few_passes, few_batch_syncs), (many_passes, many_batch_syncs) = self.run_scenario(
            record_evaluation_syncs, strategy, device_count
        )
        assert many_passes >= few_passes + 3
        assert few_batch_syncs  # the scores must be copied to the host
        assert many_batch_syncs == few_batch_syncs

    @DTYPES
    @pytest.mark.parametrize("device_count", [1, 2])
    def test_monitor_logs_and_overlap_match_cpu(self, dtype, device_count):
        self.require_devices(device_count)
        (expected_logs, expected_overlap, _), (logs, overlap, best_step) = self.run_scenario(
            run_monitor_with_resume, dtype, device_count
        )
        for actual, expected in zip(logs, expected_logs, strict=True):
            assert actual.keys() == expected.keys()
            for key in (f"eval/heldout_{name}" for name in ("bpb", "clean_bpb", "leaked", "train_tokens") if expected):
                assert actual[key] == pytest.approx(expected[key], rel=self.tolerance[dtype])
        assert best_step == 4
        assert len(overlap.documents) == 1
        assert (overlap.share, overlap.documents) == (expected_overlap.share, expected_overlap.documents)

    def test_observe_and_step_without_evaluation_do_not_sync(self):
        syncs, logs = self.run_scenario(record_training_syncs)
        assert syncs == []
        assert logs["eval/heldout_leaked"] > 0

    @DTYPES
    @METRICS
    @pytest.mark.parametrize("from_nats", [False, True], ids=["logits", "nats"])
    def test_metrics_match_cpu_without_syncs(self, metric_class, dtype, from_nats):
        (expected, _), (value, syncs) = self.run_scenario(run_metric_updates, metric_class, dtype, from_nats)
        assert value == pytest.approx(expected, rel=1e-5)
        assert syncs == []

    @pytest.mark.parametrize("on_device", [False, True])
    def test_update_with_explicit_byte_count_does_not_sync(self, on_device):
        assert self.run_scenario(run_bpb_with_byte_count, on_device) == (pytest.approx(2), [])


class TestFakeGpus(DeviceChecks):
    run_scenario = staticmethod(run_on_fake_gpus)
    # The fake GPUs compute on the CPU, so bf16 has the same tolerance as float32.
    tolerance = dict.fromkeys([torch.float32, torch.bfloat16], 1e-6)

    def require_devices(self, device_count):
        assert device_count <= 2


SYNCING_OPERATIONS = ["item", "if", "tolist", "download", "upload", "constant", "mask", "host indices", "nonzero"]


def find_syncing_operations(gpus):
    first, second = gpus.devices[0], gpus.devices[-1]
    values = torch.arange(4.0, device=first)
    indices = values.long()
    operations = {
        "item": lambda: values[0].item(),
        "if": lambda: bool(values.any()),
        "tolist": values.tolist,
        "download": values.cpu,
        "upload": lambda: torch.ones(2).to(first),
        "constant": lambda: torch.tensor(1, device=first),
        "mask": lambda: values[values > 1],
        "host indices": lambda: values[torch.tensor([1])],
        "nonzero": values.nonzero,
        "arithmetic": lambda: (values * torch.tensor(2)).sum(),
        "device indices": lambda: values[indices],
        "queued upload": lambda: torch.ones(2).to(first, non_blocking=True),
        "between devices": lambda: values.to(second),
    }
    names = []
    for name, operation in operations.items():
        with gpus.record_syncs() as syncs:
            operation()
        names += [name] * bool(syncs)
    return names


def test_fake_gpus_record_same_syncs_as_cuda():
    assert run_on_fake_gpus(find_syncing_operations) == SYNCING_OPERATIONS


def run_mixed_device_operations(gpus):
    host, first, second = (torch.ones(2, dtype=torch.long, device=device) for device in ("cpu", *gpus.devices))
    for operation in (lambda: first + host, lambda: first + second.sum(), lambda: first[second], lambda: host[first]):
        with pytest.raises(RuntimeError, match="same device"):
            operation()
    first[:1].add_(2)
    return type(first), first.is_cuda, (first.to(second.device) + second).tolist()


def test_fake_gpus_use_plain_tensors_and_reject_mixed_devices():
    assert run_on_fake_gpus(run_mixed_device_operations) == (torch.Tensor, True, [4, 2])
