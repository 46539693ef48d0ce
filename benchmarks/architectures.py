"""Score every causal-LM architecture in transformers, tiny and random, against its own logits.

python -m benchmarks.architectures [--dtype bfloat16] [MODEL_TYPE ...]
"""

import argparse
import copy
import sys
import warnings
from collections import defaultdict
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ppl_callbacks import Evaluator
from ppl_callbacks.models.strategies import TiledHeadStrategy

VOCAB_SIZE = 256
_MAX_PARAMETER_COUNT = 60_000_000
_CONFIG_KEYS_BY_SIZE = {
    VOCAB_SIZE: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    64: "hidden_size d_model n_embd emb_dim embedding_size word_embed_proj_dim embedding_dim lru_width "
    "intermediate_size ffn_dim d_ff dff n_inner d_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size "
    "intermediate_size_mlp dense_intermediate_size shared_intermediate_size attention_hidden_size "
    "input_embedding_size output_embedding_size",
    32: "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size "
    "expert_ffn_hidden_size",
    16: "head_dim d_head dim_head kv_lora_rank q_lora_rank v_head_dim qk_nope_head_dim qk_rope_head_dim "
    "hidden_size_per_layer_input mamba_d_state mamba_d_head mamba_head_dim ssm_state_size state_size "
    "linear_key_head_dim linear_value_head_dim mamba_chunk_size chunk_size global_head_dim index_head_dim",
    8: "rotary_dim mamba_n_heads mamba_num_heads",
    4: "num_attention_heads n_head n_heads num_heads num_key_value_heads decoder_attention_heads "
    "encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "linear_num_key_heads linear_num_value_heads num_decoder_attention_heads",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_group topk_group n_groups mamba_n_groups",
    0: "num_kv_shared_layers",
}
_SIZE_BY_CONFIG_KEY = {name: size for size, names in _CONFIG_KEYS_BY_SIZE.items() for name in names.split()}
_LAYER_COUNT_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers")
_CONFIG_OVERRIDES: dict[str, dict[str, Any]] = {
    "mamba2": {"num_heads": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "falcon_h1": {"mamba_d_ssm": 128},
    "xmod": {"default_language": "en_XX"},
}


def _shrink_config(config: Any, layer_count: int | None) -> Any:
    """Return a copy with small sizes, built through the constructor so that derived sizes are updated."""
    settings = {key: value for key, value in vars(config).items() if not key.startswith("_")}
    original_layer_count = next(
        (settings[name] for name in _LAYER_COUNT_KEYS if isinstance(settings.get(name), int)), None
    )
    for key, value in settings.items():
        if isinstance(value, transformers.PretrainedConfig):
            settings[key] = _shrink_config(value, layer_count).to_dict()
        elif key in _SIZE_BY_CONFIG_KEY and (type(value) is int or key in ("head_dim", "num_key_value_heads")):
            settings[key] = _SIZE_BY_CONFIG_KEY[key]
        elif layer_count and key in _LAYER_COUNT_KEYS and isinstance(value, int):
            settings[key] = layer_count
        elif layer_count and isinstance(value, list | tuple) and len(value) == original_layer_count:
            settings[key] = value[:layer_count]
        elif key.endswith("token_id") and isinstance(value, int) and value >= VOCAB_SIZE:
            settings[key] = 1
    settings.update({"is_decoder": True} if "is_decoder" in settings else {})
    return type(config)(**settings | _CONFIG_OVERRIDES.get(config.model_type, {}))


def build_tiny_model(model_type: str, layer_count: int | None, **settings: Any) -> Any:
    """Return a tiny model of `model_type`, with perturbed weights so that scoring errors are detectable."""
    config = _shrink_config(transformers.AutoConfig.for_model(model_type), layer_count)
    config.update(settings)
    with torch.device("meta"):
        meta_model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config))
    if meta_model.num_parameters() > _MAX_PARAMETER_COUNT:
        raise ValueError(f"the shrunk model still has more than {_MAX_PARAMETER_COUNT:,} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).float().eval()
    with torch.no_grad():
        for parameter in model.parameters():  # zero biases and unit scales would mask errors
            parameter.add_(0.1 * torch.randn_like(parameter))
        if (head := model.get_output_embeddings()) is not None:  # small logits would mask a soft cap
            head.weight.mul_(8)
    return model


@torch.no_grad()
def _compute_reference_nats(model: Any, rows: list[list[int]]) -> torch.Tensor:
    nats = []
    for row in rows:
        logits = model(input_ids=torch.tensor([row[:-1]]), use_cache=False).logits[0]
        nats.append(torch.nn.functional.cross_entropy(logits.double(), torch.tensor(row[1:]), reduction="none"))
    if not torch.cat(nats).isfinite().all():
        raise ValueError("the model's logits are not finite")
    return torch.cat(nats)


def _compute_relative_error(nats: torch.Tensor, expected: torch.Tensor) -> float:
    return float((nats - expected).abs().mean() / expected.mean())


def check_architecture(model_type: str, dtype: torch.dtype = torch.float32) -> tuple[str, str]:
    """Return the outcome and its cause. In 16 bits, the tolerance scales with the error of the model's own logits."""
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(4, VOCAB_SIZE, (n,), generator=generator).tolist() for n in (25, 23, 14, 6)]
    rows += [rows[0][:20] + rows[3][:3], rows[0][:20] + rows[3][3:]]  # these share a prefix with the first
    for layer_count in (4, None):
        try:
            model = build_tiny_model(model_type, layer_count)
            expected = _compute_reference_nats(model.to(dtype).float(), rows)
            reference_error = (
                0.0
                if dtype == torch.float32
                else _compute_relative_error(_compute_reference_nats(model.to(dtype), rows), expected)
            )
            break
        except Exception as error:
            cause = repr(error)
    else:
        return "could not be built tiny", cause
    evaluator = Evaluator(rows, window=24)
    try:
        with evaluator.open_loop(model) as loop:
            strategy = "fast path" if isinstance(loop.probe_result.strategy, TiledHeadStrategy) else "own logits"
            strategy += ", shared prefixes" if loop.shares_prefixes else ""
        nats = torch.cat([torch.from_numpy(scores.nats) for scores in evaluator.token_scores(model)])
    except Exception as error:
        return "refused", repr(error)
    relative_error = _compute_relative_error(nats, expected)
    if relative_error > max(1e-5, 3 * reference_error):
        return (
            "WRONG",
            f"{strategy}, relative error {relative_error:.1e}, against {reference_error:.1e} for its own logits",
        )
    return strategy, ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_types", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    outcomes = defaultdict(list)
    for model_type in options.model_types:
        outcome, cause = check_architecture(model_type, getattr(torch, options.dtype))
        outcomes[outcome].append(model_type)
        if cause:
            print(f"{model_type}: {outcome}: {cause[:200]}", flush=True)
    for outcome, names in outcomes.items():
        print(f"\n{outcome} ({len(names)}): {' '.join(names)}")
    sys.exit("WRONG" in outcomes)


if __name__ == "__main__":
    main()
