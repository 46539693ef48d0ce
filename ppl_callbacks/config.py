"""The options, each declared once in a frozen config with its documentation and validation."""

import inspect
import math
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, Literal, get_args

type Bos = Literal["auto", "document", "window", "none"]
type Compile = bool | Literal["auto"]
type Forward = Callable[[Any, Any], Any]
type TokenLoss = Callable[[Any, Any, Any], Any]


def validate_count(name: str, value: object, minimum: int = 1, *, optional: bool = False) -> None:
    """Raise unless `value` is an integer of at least `minimum`, or is None and `optional`."""
    if optional and value is None:
        return
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}.")


def _validate_number(
    name: str, value: object, low: float, high: float = math.inf, *, include_low: bool = False
) -> None:
    """Raise unless `value` is a number in (`low`, `high`), or in [`low`, `high`) with `include_low`."""
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not (low < number < high or (include_low and number == low)):
        bounds = f"{'at least' if include_low else 'above'} {low:g}"
        bounds += f" and below {high:g}" if high < math.inf else ""
        raise ValueError(f"{name} must be a number {bounds}, got {value!r}.")


def validate_local_path(name: str, value: object) -> None:
    """Raise unless `value` is None or a path. A URL would be written to a local directory named after its scheme."""
    is_path = isinstance(value, str | os.PathLike)
    if value is not None and (not is_path or "://" in str(value)):
        actual = "a URL" if is_path else type(value).__name__  # not the value, which may contain credentials
        raise ValueError(f"{name} must be a path on a local or mounted disk, got {actual}.")


def _merge_argument_docs(config_type: Any) -> str:
    """Return the "Args:" sections of `config_type` and its bases, merged into one."""
    docs = (inspect.cleandoc(vars(base).get("__doc__") or "") for base in reversed(config_type.__mro__))
    return "Args:\n" + "\n".join(match[1] for doc in docs if (match := re.search(r"^Args:\n(.*)", doc, re.S | re.M)))


def accept_config_keywords[**P, Config, Owner](
    config_type: Callable[P, Config],
) -> Callable[[Callable[[Owner, Config], None]], Callable[Concatenate[Owner, P], None]]:
    """Return a decorator that makes `__init__(self, config)` take the arguments of `config_type` instead.

    Type checkers and IDEs see them through the annotations here; `help()` and LightningCLI through the signature.
    """

    def wrap_init(init: Callable[[Owner, Config], None]) -> Callable[Concatenate[Owner, P], None]:
        def __init__(self: Owner, /, *args: P.args, **kwargs: P.kwargs) -> None:
            init(self, config_type(*args, **kwargs))

        signature = inspect.signature(config_type)
        self_parameter = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        vars(__init__)["__signature__"] = signature.replace(parameters=[self_parameter, *signature.parameters.values()])
        __init__.__annotations__ = {name: parameter.annotation for name, parameter in signature.parameters.items()}
        __init__.__doc__, __init__.__qualname__ = _merge_argument_docs(config_type), init.__qualname__
        return __init__

    return wrap_init


class ConfigAttributes[Config]:
    """Exposes the options as attributes. They are read-only, since the object has already acted on them."""

    config: Config
    """All options, as a frozen dataclass."""

    def _get_option_names(self) -> list[str]:
        config = vars(self).get("config")
        return [] if config is None else [field.name for field in fields(config)]

    if not TYPE_CHECKING:  # otherwise a misspelled attribute would pass the type checker

        def __getattr__(self, name: str) -> Any:
            return (
                getattr(self.config, name) if name in self._get_option_names() else object.__getattribute__(self, name)
            )

        def __setattr__(self, name: str, value: Any) -> None:
            if (options := self._get_option_names()) and name in (*options, "config"):
                class_name = type(self).__name__
                raise AttributeError(f"{name} cannot be changed after {class_name} is constructed. Create a new one.")
            super().__setattr__(name, value)


@dataclass(frozen=True, eq=False, repr=False)
class ScoringConfig:
    """What to score, and how.

    Args:
        data: A path, URL or glob, a list of texts or records, a dataset, a `DataLoader`, a `Corpus`, or a dict of
            those by domain. A callback defaults to its trainer's validation data.
        tokenizer: A transformers tokenizer or its name, a `tokenizers.Tokenizer`, a sentencepiece processor,
            a path to either's file, a tiktoken encoding, "bytes", or a dict of character to id.
        window: Tokens fed to the model at once; usually the training length. A callback defaults to the longest
            validation row, or for text to its trainer's `max_length`.
        stride: Targets scored by each later window. Defaults to half the window.
        bos: Where the prefix token goes: before each "document", into every "window", or "none".
        batch_tokens: Tokens in one forward pass. The default depends on the device.
        max_tokens: Score a fixed, seeded sample of at most this many tokens.
        forward: A function of the model and ids `[B, T]` that returns logits, for nonstandard signatures.
        token_loss: A function of the model, ids and next-token targets that returns nats `[B, T]`, for models
            that do not return logits.
        compile: Compile the model's repeated blocks for evaluation. "auto" does when training is compiled, or on a
            GPU when the planned evaluations amortize the compile time.
    """

    data: Any = None
    tokenizer: Any = None
    _: KW_ONLY
    window: int | None = None
    stride: int | None = None
    bos: Bos = "auto"
    batch_tokens: int | None = None
    max_tokens: int | None = None
    forward: Forward | None = None
    token_loss: TokenLoss | None = None
    compile: Compile = "auto"

    def __post_init__(self) -> None:
        for name in ("window", "stride", "batch_tokens", "max_tokens"):
            validate_count(name, getattr(self, name), optional=True)
        if self.stride is not None and self.window is not None and self.stride > self.window:
            raise ValueError(f"stride={self.stride} would skip tokens: it cannot exceed window={self.window}.")
        if self.bos not in get_args(Bos.__value__):
            raise ValueError(f"bos must be one of {get_args(Bos.__value__)}, got {self.bos!r}.")
        if not isinstance(self.compile, bool) and self.compile != "auto":
            raise ValueError(f"compile must be 'auto', True or False, got {self.compile!r}.")
        if self.forward is not None and not callable(self.forward):
            raise TypeError(f"forward must be a function of the model and the ids, got {self.forward!r}.")
        if self.token_loss is not None and not callable(self.token_loss):
            raise TypeError(f"token_loss must be a function of the model, ids and targets, got {self.token_loss!r}.")
        if self.forward is not None and self.token_loss is not None:
            raise ValueError("Pass either forward= or token_loss=, not both.")

    @property
    def scoring_options(self) -> dict[str, Any]:
        """The keyword arguments for `Evaluator`."""
        return {field.name: getattr(self, field.name) for field in fields(ScoringConfig)}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class EvaluatorConfig(ScoringConfig):
    """Scoring outside a training loop.

    Args:
        process_group: Shard the windows across these ranks, which must all construct and call the evaluator.
            By default evaluation is local, so a call on rank 0 alone cannot hang.
    """

    process_group: Any = None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MonitorConfig(ScoringConfig):
    """When to evaluate, and what to do about the result.

    Args:
        every_n_steps: Optimizer steps between evaluations, a list of steps, or in a trainer a fraction of the run,
            such as 0.1. The last step is evaluated too. A callback defaults to its trainer's interval, or else to
            20 evaluations per run.
        max_time_share: Skip an evaluation that would raise total evaluation time above this fraction of the wall time.
        name: Part of every logged key, as in `eval/heldout_bpb`.
        on_start: Evaluate before the first step, as a baseline.
        watch: The metric for the best step and `patience`: "bpb", "macro_bpb", "<domain>_bpb" or "loss".
        patience: Stop after this many consecutive evaluations without an improvement.
        min_delta: An improvement counts only if it exceeds this.
        min_steps: Evaluations before this step do not count toward `patience`.
        confidence: Count an improvement only if its one-sided lower bound at this level exceeds `min_delta`.
        max_regression: Stop once a domain is worse than its baseline by more than this many bits per byte,
            or is not finite. A plain number applies to every domain.
        tolerance: Score only as many windows as needed to estimate the watched value within this 95% margin.
        check_leaks: Match the training batches against the held-out set.
        leak_ngram: The number of consecutive tokens that count as a match.
        leak_threshold: Warn when more than this fraction of any domain has been trained on.
        log_text: Put held-out text in W&B and the report: snippets and a per-token heat map.
        report: Write a self-contained HTML report to this path.
        results_dir: Save each full pass in this directory as `step-<n>.json`, for `ppl-callbacks compare`.
    """

    every_n_steps: int | float | list[int] | None = None
    max_time_share: float | None = None
    name: str = "heldout"
    on_start: bool = True
    watch: str = "bpb"
    patience: int | None = None
    min_delta: float = 0.0
    min_steps: int = 0
    confidence: float | None = None
    max_regression: dict[str, float] | float | None = None
    tolerance: float | None = None
    check_leaks: bool = False
    leak_ngram: int = 13
    leak_threshold: float = 0.01
    log_text: bool = False
    report: str | Path | None = None
    results_dir: str | Path | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_interval()
        validate_count("patience", self.patience, optional=True)
        validate_count("min_steps", self.min_steps, 0)
        validate_count("leak_ngram", self.leak_ngram, 2)
        _validate_number("min_delta", self.min_delta, 0, include_low=True)
        _validate_number("leak_threshold", self.leak_threshold, 0, 1, include_low=True)
        if self.confidence is not None:
            _validate_number("confidence", self.confidence, 0.5, 1)
        if self.tolerance is not None:
            _validate_number("tolerance", self.tolerance, 0)
        for name in ("report", "results_dir"):
            validate_local_path(name, getattr(self, name))
        if not re.fullmatch(r"\w[\w.-]*", self.name):
            raise ValueError(f"name must contain only letters, digits, '_', '.' and '-', got {self.name!r}.")
        for limit in self.get_regression_limits([""]).values():
            _validate_number("max_regression", limit, 0, include_low=True)
            if not self.on_start:
                raise ValueError("max_regression is measured from the baseline, so it requires on_start=True.")

    def _validate_interval(self) -> None:
        if isinstance(self.every_n_steps, float):
            _validate_number("every_n_steps, as a fraction of the run,", self.every_n_steps, 0, 1)
        elif isinstance(self.every_n_steps, Collection):
            for step in self.every_n_steps:
                validate_count("Each step in every_n_steps", step)
        else:
            validate_count("every_n_steps", self.every_n_steps, optional=True)
        if self.max_time_share is not None:
            _validate_number("max_time_share", self.max_time_share, 0, 1)

    def get_regression_limits(self, domains: Sequence[str]) -> dict[str, float]:
        """Return `max_regression` by domain. A dataset without domains has a single one, named ''."""
        if self.max_regression is None or isinstance(self.max_regression, Mapping):
            return dict(self.max_regression or {})
        return dict.fromkeys(domains, self.max_regression)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LoopConfig(MonitorConfig):
    """Monitoring in a hand-written loop.

    Args:
        process_group: The ranks that evaluate together: "auto" for all of them, a data-parallel group, or None
            for this process alone, in a loop that evaluates on one rank.
    """

    process_group: Any = "auto"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CallbackConfig(MonitorConfig):
    """Monitoring inside a trainer.

    Args:
        every_n_epochs: Epochs between evaluations, which then run at the end of an epoch. Replaces `every_n_steps`.
        save_best: Keep one copy of the best weights, at `best_model_path`, beside the trainer's checkpoints.
    """

    every_n_epochs: int | None = None
    save_best: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_count("every_n_epochs", self.every_n_epochs, optional=True)
        if self.every_n_epochs is not None and self.every_n_steps is not None:
            raise ValueError("Pass either every_n_steps= or every_n_epochs=, not both.")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LightningConfig(CallbackConfig):
    """Monitoring inside Lightning's Trainer.

    Args:
        model: The attribute path of the language model in the LightningModule, if it is ambiguous.
            An empty path means the LightningModule's own `forward`.
    """

    model: str | None = None
