"""A callback's best checkpoint must load and reproduce `best_value`, or be rejected with an error."""

import argparse
import copy
import json
import shutil
from pathlib import Path

import huggingface_hub.constants
import peft
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from safetensors.torch import load_file, save_file

from ppl_callbacks import evaluate, hf, lightning
from ppl_callbacks.cli.loading import load_model, load_tokenizer, read_checkpoint_step
from tests.support import tiny
from tests.support.ranks import run_on_ranks
from tests.support.training import HELDOUT, WINDOW, TinyLightningModule, create_hf_trainer, fit_hf, fit_lightning

DATA = [f"<new> {text} <newer>" for text in HELDOUT]
ADDED_TOKEN_IDS = [tiny.VOCAB_SIZE, tiny.VOCAB_SIZE + 1]
COMMIT = "c" * 40


def load_on_cpu(source, revision=None, dtype="float32"):
    return load_model(str(source), dtype=dtype, device=torch.device("cpu"), revision=revision)


def compute_bpb(model, tokenizer):
    return evaluate(model, DATA, tokenizer, window=WINDOW).bpb


def train_with_callback(model, tokenizer, framework="hf", other_callbacks=(), **settings):
    integration = hf if framework == "hf" else lightning
    callback = integration.PerplexityCallback(DATA, tokenizer, window=WINDOW, every_n_steps=2)
    if framework == "hf":  # `hf_trainer(model=)` calls `bool(model)`, which raises for a compiled model
        trainer = create_hf_trainer([], 2, **settings)
        transformers.Trainer(model, trainer.args, train_dataset=trainer.train_dataset, callbacks=[callback]).train()
    else:
        fit_lightning([callback, *other_callbacks], 2, model=model, **settings)
    return callback


def assert_best_checkpoint_reproduces_score(callback):
    path = callback.best_model_path
    assert compute_bpb(load_on_cpu(path), load_tokenizer(path, revision=None)) == pytest.approx(
        callback.monitor.best_value, rel=1e-6
    )
    assert read_checkpoint_step(path) == callback.monitor.best_step


def create_base_model(directory="base", tied=False, name=None):
    """Return a model and a tokenizer loaded with `from_pretrained`, as in fine-tuning."""
    tiny.create_llama(tie_word_embeddings=tied).save_pretrained(directory)
    tiny.get_tokenizer().save_pretrained(directory)
    source = name or directory
    return transformers.AutoModelForCausalLM.from_pretrained(source), transformers.AutoTokenizer.from_pretrained(source)


def add_tokens(model, tokenizer, pad_to_multiple_of=None):
    tokenizer.add_tokens(["<new>", "<newer>"])
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=pad_to_multiple_of, mean_resizing=False)
    return model, tokenizer


def add_lora(model, name="default", **settings):
    config = peft.LoraConfig(**{"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "v_proj"]} | settings)
    return peft.get_peft_model(model, config, adapter_name=name)


def add_prompt_tuning(model):
    return peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))


def edit_safetensors(file, modify_weights):
    weights = {key: weight.clone() for key, weight in load_file(file).items()}
    modify_weights(weights)
    save_file(weights, file, metadata={"format": "pt"})


def update_adapter_config(directory, **settings):
    file = Path(directory, "adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


@pytest.fixture
def offline_hub(monkeypatch, tmp_path):
    """Enable offline mode, and return a function that gives a revision's snapshot directory in a real Hub cache."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))

    def create_snapshot_path(name, revision="main", commit=COMMIT):
        repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        (repository / "refs").mkdir(parents=True, exist_ok=True)
        (repository / "refs" / revision).write_text(commit)
        return str(repository / "snapshots" / commit)

    return create_snapshot_path


@pytest.mark.parametrize("framework", ["hf", "lightning"])
@pytest.mark.parametrize("tied", [False, True])
def test_resized_model_reproduces_best_score(framework, tied):
    model, tokenizer = add_tokens(*create_base_model(tied=tied), pad_to_multiple_of=64)
    tokenizer.save_pretrained("tokenizer")
    assert_best_checkpoint_reproduces_score(train_with_callback(model, "tokenizer", framework))


@pytest.mark.parametrize("framework", ["hf", "lightning"])
@pytest.mark.parametrize("compiled_scope", ["model", "layers", "adapter"])
def test_compiled_model_reproduces_best_score(framework, compiled_scope):
    model, tokenizer = create_base_model()
    with torch.compiler.set_stance("force_eager"):  # only the wrappers' state dict keys matter here
        if compiled_scope == "layers":
            model.model.layers[0] = torch.compile(model.model.layers[0], backend="eager")
        else:
            model = torch.compile(add_lora(model) if compiled_scope == "adapter" else model, backend="eager")
        settings = {"remove_unused_columns": False} if framework == "hf" else {}
        callback = train_with_callback(model, tokenizer, framework, **settings)
    assert_best_checkpoint_reproduces_score(callback)
    if framework == "hf" and compiled_scope != "adapter":
        for loaded in (
            transformers.AutoModelForCausalLM.from_pretrained("out/best-heldout"),
            load_on_cpu("out/checkpoint-2"),
        ):
            assert compute_bpb(loaded, tokenizer) == pytest.approx(callback.monitor.best_value, rel=1e-6)


@pytest.mark.parametrize("framework", ["hf", "lightning"])
@pytest.mark.parametrize("wrap", [add_lora, add_prompt_tuning, lambda model: add_lora(model, "named", use_dora=True)])
def test_adapter_reproduces_best_score(framework, wrap):
    model, tokenizer = create_base_model()
    assert_best_checkpoint_reproduces_score(train_with_callback(wrap(model), tokenizer, framework))


@pytest.mark.parametrize("framework", ["hf", "lightning"])
def test_active_adapter_is_loaded_when_two_are_saved(framework):
    model, tokenizer = create_base_model()
    model = add_lora(model)
    model.add_adapter("second", peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["k_proj"]))
    model.set_adapter("second")
    assert_best_checkpoint_reproduces_score(train_with_callback(model, tokenizer, framework))


ADAPTER_FACTORIES = {
    "frozen": add_lora,
    "copies": lambda model: add_lora(model, modules_to_save=["embed_tokens", "lm_head"]),
    "copied head": lambda model: add_lora(model, modules_to_save=["lm_head"]),
    "adapted input": lambda model: add_lora(model, target_modules=["q_proj", "embed_tokens"]),
    "trainable tokens": lambda model: add_lora(model, trainable_token_indices=ADDED_TOKEN_IDS),
    "prompt": add_prompt_tuning,
}


@pytest.mark.parametrize("adapter_type", ADAPTER_FACTORIES)
@pytest.mark.parametrize(
    ("tied", "pad_to_multiple_of", "offline"), [(False, 64, True), (True, None, True), (False, 8, False)]
)
def test_adapter_with_added_tokens_reproduces_best_score(adapter_type, tied, pad_to_multiple_of, offline, offline_hub):
    """Offline, PEFT assumes that a base model from the Hub was not resized."""
    loaded = create_base_model(offline_hub("tiny/base"), tied, "tiny/base") if offline else create_base_model(tied=tied)
    model, tokenizer = add_tokens(*loaded, pad_to_multiple_of)
    assert_best_checkpoint_reproduces_score(train_with_callback(ADAPTER_FACTORIES[adapter_type](model), tokenizer))


def test_best_adapter_loads_in_peft_and_checkpoint_without_embeddings_is_rejected(offline_hub):
    model, tokenizer = add_tokens(*create_base_model(offline_hub("tiny/base"), name="tiny/base"))
    callback = train_with_callback(add_lora(model), tokenizer)
    resized, _ = add_tokens(*create_base_model("other"))
    loaded = peft.PeftModel.from_pretrained(resized, callback.best_model_path)
    assert compute_bpb(loaded, tokenizer) == pytest.approx(callback.monitor.best_value, rel=1e-6)
    tokenizer.save_pretrained("out/checkpoint-2")
    with pytest.raises(ValueError, match="not all of their embeddings were saved"):
        load_on_cpu("out/checkpoint-2")


def test_trainer_checkpoint_used_as_best_has_added_embeddings_and_resumes(offline_hub):
    model, tokenizer = add_tokens(*create_base_model(offline_hub("tiny/base"), name="tiny/base"))
    model, settings = add_lora(model), {"metric_for_best_model": "heldout_bpb", "save_strategy": "best"}
    callback = train_with_callback(model, tokenizer, **settings)
    assert callback.best_model_path == "out/checkpoint-2"
    assert compute_bpb(load_on_cpu("out/checkpoint-2"), tokenizer) == pytest.approx(
        callback.monitor.best_value, rel=1e-6
    )
    assert fit_hf([], 3, model=model, resume="out/checkpoint-2").steps == 3


def _train_under_zero_3(settings):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # an optional extension that takes minutes to build
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained("base")
    model = add_lora(add_tokens(transformers.AutoModelForCausalLM.from_pretrained("base"), tokenizer)[0])
    zero_config = {
        "stage": 3,
        "stage3_param_persistence_threshold": 0,
        "stage3_gather_16bit_weights_on_model_save": True,
    }
    config = {
        "zero_optimization": zero_config,
        "train_micro_batch_size_per_gpu": 2,
        "zero_allow_untested_optimizer": True,
    }
    settings |= {"deepspeed": config, "optim": "adamw_torch", "ddp_backend": "gloo"}
    callback = hf.PerplexityCallback(DATA, tokenizer, window=WINDOW, every_n_steps=2)
    fit_hf([callback], 2, model=model, **settings)
    assert not model.get_input_embeddings().weight.requires_grad
    return callback.best_model_path, callback.monitor.best_value


@pytest.mark.parametrize("settings", [{}, {"metric_for_best_model": "heldout_bpb"}])
def test_added_embeddings_are_saved_under_zero_3(settings):
    _, tokenizer = add_tokens(*create_base_model())
    (path, value), _ = run_on_ranks(2, _train_under_zero_3, settings, init=False)
    assert compute_bpb(load_on_cpu(path), tokenizer) == pytest.approx(value, rel=1e-5)


def test_unresized_adapter_saves_only_lora_weights():
    model, tokenizer = create_base_model()
    saved = load_file(
        Path(train_with_callback(add_lora(model), tokenizer).best_model_path, "adapter_model.safetensors")
    )
    assert all("lora_" in key for key in saved)


@pytest.mark.parametrize("layer", ["embed_tokens", "lm_head"])
def test_adapter_with_missing_embedding_rows_is_rejected(layer):
    model, _ = add_tokens(*create_base_model())
    add_lora(model).save_pretrained("adapter")
    edit_safetensors(
        "adapter/adapter_model.safetensors", lambda saved: saved.pop(next(key for key in saved if layer in key))
    )
    with pytest.raises(ValueError, match="not all of their embeddings were saved"):
        load_on_cpu("adapter")


def test_trainer_checkpoint_loads_model_and_step_but_rejects_base_tokenizer():
    model, tokenizer = add_tokens(*create_base_model(), pad_to_multiple_of=64)
    callback = train_with_callback(add_lora(model), tokenizer)
    assert compute_bpb(load_on_cpu("out/checkpoint-2"), tokenizer) == pytest.approx(
        callback.monitor.best_value, rel=1e-6
    )
    assert read_checkpoint_step("out/checkpoint-2") == 2
    assert read_checkpoint_step("base") is read_checkpoint_step("tiny/base") is None
    with pytest.raises(ValueError, match=r"--tokenizer.*other tokens|--tokenizer.*resized"):
        load_tokenizer("out/checkpoint-2", revision=None)


def test_adapter_falls_back_to_base_tokenizer():
    model, tokenizer = create_base_model()
    add_lora(model).save_pretrained("adapter")
    assert load_tokenizer("adapter", revision=None).encode_texts(DATA) == tokenizer(DATA).input_ids


def test_missing_tokenizer_error_names_flag():
    tiny.create_gpt2().save_pretrained("no_tokenizer")
    with pytest.raises(ValueError, match="--tokenizer"):
        load_tokenizer("no_tokenizer", revision=None)


def test_adapter_requires_resolvable_base_model(monkeypatch, tmp_path):
    model, tokenizer = create_base_model()
    callback = train_with_callback(add_lora(model), tokenizer, output_dir=str(tmp_path / "out"))
    monkeypatch.chdir("out")
    assert_best_checkpoint_reproduces_score(callback)
    monkeypatch.chdir(tmp_path)
    update_adapter_config(callback.best_model_path, base_model_name_or_path=str(tmp_path / "base"))
    shutil.move("base", "moved")
    with pytest.raises(ValueError, match="correct base_model_name_or_path"):
        load_on_cpu(callback.best_model_path)
    update_adapter_config(callback.best_model_path, base_model_name_or_path="moved")
    assert_best_checkpoint_reproduces_score(callback)
    add_lora(tiny.create_llama()).save_pretrained("nameless")
    with pytest.raises(ValueError, match="names no base model"):
        load_on_cpu("nameless")


def test_mistyped_path_error_names_local_path_and_hub(offline_hub):
    for load_source in (load_on_cpu, lambda source: load_tokenizer(source, revision=None)):
        with pytest.raises(
            FileNotFoundError, match=r"no checkpoint at .*out.bset, and the Hub lookup of out/bset failed"
        ):
            load_source("out/bset")


@pytest.mark.parametrize("framework", ["hf", "lightning"])
def test_parent_directory_error_suggests_best_checkpoint(framework, model, tokenizer):
    best_path = Path(train_with_callback(model, tokenizer, framework).best_model_path)
    with pytest.raises(ValueError, match=f"such as .*{best_path.name}"):
        load_on_cpu(".")


def test_revision_selects_hub_snapshot(offline_hub):
    _, tokenizer = create_base_model(offline_hub("tiny/base"))
    early_model, early_tokenizer = add_tokens(tiny.create_llama(seed=1), copy.deepcopy(tokenizer))
    for component in (early_model, early_tokenizer):
        component.save_pretrained(offline_hub("tiny/base", "early", "e" * 40))
    loaded = load_on_cpu("tiny/base", "early"), load_tokenizer("tiny/base", revision="early")
    assert compute_bpb(*loaded) == pytest.approx(compute_bpb(early_model, early_tokenizer), rel=1e-6)

    peft_model = add_lora(load_on_cpu("tiny/base"), init_lora_weights=False)
    peft_model.save_pretrained(offline_hub("tiny/adapter", "v2"))  # the base model has no such revision
    loaded = load_on_cpu("tiny/adapter", "v2"), load_tokenizer("tiny/adapter", revision="v2")
    assert compute_bpb(*loaded) == pytest.approx(compute_bpb(peft_model, tokenizer), rel=1e-6)

    callback = train_with_callback(
        add_lora(load_on_cpu("tiny/base", "early")), early_tokenizer
    )  # PEFT records no revision
    with pytest.raises(ValueError, match=r"other weights.*Set revision"):
        load_on_cpu(callback.best_model_path)
    update_adapter_config(callback.best_model_path, revision="early")
    assert_best_checkpoint_reproduces_score(callback)
    with pytest.raises(ValueError, match="local path"):
        load_on_cpu("out/checkpoint-2", "early")


@pytest.mark.parametrize("file", ["base/model.safetensors", "adapter/adapter_model.safetensors"])
@pytest.mark.parametrize("corruption", ["missing", "shape"])
def test_corrupt_weights_are_rejected(file, corruption):
    add_lora(create_base_model()[0]).save_pretrained("adapter")

    def modify_weights(weights):
        key = next(key for key in weights if "q_proj" in key)
        weight = weights.pop(key)
        if corruption == "shape":
            weights[key] = weight[:-1]

    edit_safetensors(file, modify_weights)
    with pytest.raises(ValueError, match=r"(?s)does not match.*q_proj"):
        load_on_cpu(Path(file).parent)


class ScaledLogitsLlama(transformers.LlamaForCausalLM):
    """Has the same weights as its base class, but different logits."""

    def forward(self, input_ids, labels=None, **kwargs):
        output = super().forward(input_ids, labels=labels)
        output.logits = output.logits / 2
        return output


@pytest.mark.parametrize("framework", ["hf", "lightning"])
def test_custom_model_class_is_rejected(framework, tokenizer):
    callback = train_with_callback(ScaledLogitsLlama(tiny.create_llama().config), tokenizer, framework)
    for path in [callback.best_model_path, *Path().glob("out/checkpoint-*")]:
        with pytest.raises(ValueError, match=r"ScaledLogitsLlama.*ppl_callbacks\.evaluate"):
            load_on_cpu(path)


def test_source_without_loadable_weights_is_rejected():
    Path("sharded/pytorch_model_fsdp_0").mkdir(parents=True)
    Path("empty").mkdir()
    for source, message in [("sharded", "accelerate merge-weights"), ("empty", "no model weights")]:
        with pytest.raises(ValueError, match=message):
            load_on_cpu(source)
    with pytest.raises(FileNotFoundError, match="no checkpoint at"):
        load_on_cpu("out/missing.ckpt")


def test_lightning_user_checkpoint_with_weight_averaging_reproduces_best_score():
    model, tokenizer = create_base_model()
    checkpoint_callback = ModelCheckpoint("out", monitor="eval/heldout_bpb")
    callback = train_with_callback(
        model, tokenizer, "lightning", [WeightAveraging(use_buffers=False), checkpoint_callback]
    )
    assert callback.best_model_path == checkpoint_callback.best_model_path
    assert_best_checkpoint_reproduces_score(callback)
    assert load_on_cpu(callback.best_model_path, dtype="bfloat16").dtype == torch.bfloat16


def test_lightning_untied_head_reproduces_best_score():
    model, tokenizer = create_base_model(tied=True)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach() / 2)
    assert_best_checkpoint_reproduces_score(train_with_callback(model, tokenizer, "lightning"))


class CreatesFileOnUnpickle:
    def __reduce__(self):
        return open, ("marker", "w")


def test_lightning_pickled_objects_are_not_executed():
    class ModuleWithPickledObjects(TinyLightningModule):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["extras"] = [argparse.Namespace(path=Path("x")), self.lm.config, CreatesFileOnUnpickle()]

    model, tokenizer = create_base_model()
    callback = lightning.PerplexityCallback(DATA, tokenizer, window=WINDOW, every_n_steps=2)
    fit_lightning([callback], 2, module=ModuleWithPickledObjects(model))
    assert_best_checkpoint_reproduces_score(callback)
    assert not Path("marker").exists()


def test_lightning_errors_name_missing_tokenizer_weights_and_record():
    path = train_with_callback(*add_tokens(*create_base_model()), "lightning").best_model_path
    with pytest.raises(ValueError, match=r"--tokenizer.*other tokens"):
        load_tokenizer(path, revision=None)

    checkpoint = torch.load(path, weights_only=True)
    del checkpoint["state_dict"]["lm.model.norm.weight"]
    torch.save(checkpoint, path)
    with pytest.raises(ValueError, match=r"model\.norm\.weight are missing"):
        load_on_cpu(path)

    record_path = Path(f"{path}.json")
    record_path.write_text(json.dumps({k: v for k, v in json.loads(record_path.read_text()).items() if k != "recipe"}))
    with pytest.raises(ValueError, match=r"no record of its architecture.*load_from_checkpoint"):
        load_on_cpu(path)
    record_path.unlink()
    assert read_checkpoint_step(path) == 2
