"""The base class of both trainers' callbacks, and the defaults that it inherits from a trainer."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

import torch
from torch import nn

from ppl_callbacks.config import CallbackConfig, ConfigAttributes
from ppl_callbacks.data.corpus import Corpus, create_domain_corpora
from ppl_callbacks.data.documents import Document, SpecialIds, TokenIds
from ppl_callbacks.data.loaders import is_loader
from ppl_callbacks.distributed import DistributedContext
from ppl_callbacks.logging import log_rank_zero
from ppl_callbacks.models.eval_context import preserve_rng_state
from ppl_callbacks.models.language_model import LanguageModel, get_position_limit
from ppl_callbacks.models.parallelism import Submodule
from ppl_callbacks.monitoring.adapter import PlainLoopAdapter, TrainerAdapter
from ppl_callbacks.monitoring.monitor import Monitor, get_output_paths
from ppl_callbacks.monitoring.state import MonitorStatus, Progress
from ppl_callbacks.reporting.records import Logs, format_key
from ppl_callbacks.results.outputs import validate_distinct_outputs
from ppl_callbacks.tokenization.backends import adapt_tokenizer
from ppl_callbacks.tokenization.base import get_special_ids

_MAX_STREAM_ROWS = 10_000  # a stream may be infinite; a longer row after these is scored in windows
_MAX_BUFFERED_TOKENS = 10_000_000  # a larger dataset is read twice, since `max_tokens` must bound the memory use


@dataclass(frozen=True)
class TrainerDefaults:
    """The values that a trainer provides for unset options. Each is None if the trainer has none."""

    get_validation_data: Callable[[], Any]  # returns a loader, or a dict of them by domain; called only if needed
    tokenizer: Any
    max_length: int | None


def _apply_trainer_defaults[Config: CallbackConfig](
    config: Config, defaults: TrainerDefaults, position_limit: int | None
) -> Config:
    """Return `config` with `data`, `tokenizer` and `window` set. Raise if one of them cannot be inferred."""
    tokenizer = defaults.tokenizer if config.tokenizer is None else config.tokenizer
    if tokenizer is None and config.watch != "loss":
        raise ValueError(
            f"watch={config.watch!r} requires a tokenizer, and the trainer has none. "
            "Pass tokenizer= or watch='loss' to PerplexityCallback."
        )
    data = defaults.get_validation_data() if config.data is None else config.data
    if data is None:
        raise ValueError("The trainer has no validation data. Configure it, or pass data= to PerplexityCallback.")
    if config.window is not None:
        return replace(config, data=data, tokenizer=tokenizer)
    max_row_length, data = _find_max_row_length(data, tokenizer)
    window = max_row_length or defaults.max_length
    if window is None and config.data is not None:
        window, _ = _find_max_row_length(defaults.get_validation_data(), tokenizer)
    if window is None:
        raise ValueError(
            "Cannot infer the window: the trainer has no max_length or tokenized validation data. "
            "Pass window= to PerplexityCallback."
        )
    window = min(window, position_limit or window)  # a shifted pair is one token longer than the model's input
    return replace(config, data=data, tokenizer=tokenizer, window=max(window, config.stride or 1))


def _find_max_row_length(data: Any, tokenizer: Any) -> tuple[int | None, Any]:
    """Return the maximum row length, or None unless `data` is all loaders of ids; and a replacement for `data`."""
    corpora = {} if data is None else create_domain_corpora(data)
    if not corpora or not all(is_loader(corpus.source) for corpus in corpora.values()):
        return None, data
    special_ids = get_special_ids(None if tokenizer is None else adapt_tokenizer(tokenizer))
    lengths = []
    for name, corpus in corpora.items():
        length, corpora[name] = _measure_corpus(corpus, special_ids)
        lengths.append(length)
    max_row_length = None if None in lengths else max([2, *filter(None, lengths)])
    return max_row_length, corpora.get("", corpora)


@dataclass(frozen=True, eq=False, repr=False)
class _BufferedCorpus(Corpus):
    """A corpus whose next pass has already begun. Collating again is slow, and a stream may not be restartable."""

    pending_iterators: list[Iterator[Document]] = field(default_factory=list, kw_only=True)

    def read_chunks(self, special_ids: SpecialIds) -> Iterator[Document]:
        return self.pending_iterators.pop() if self.pending_iterators else super().read_chunks(special_ids)


def _measure_corpus(corpus: Corpus, special_ids: SpecialIds) -> tuple[int | None, Corpus]:
    """Return the maximum row length, or None if `corpus` contains text; and a corpus that replays the rows read."""
    chunks, buffer = corpus.read_chunks(special_ids), []
    max_row_length = token_count = 0
    is_text, is_fully_buffered = False, True
    for chunk in islice(chunks, _MAX_STREAM_ROWS if corpus.is_stream else None):
        is_fully_buffered = corpus.is_stream or token_count <= _MAX_BUFFERED_TOKENS
        if is_fully_buffered:
            buffer.append(chunk)
        if not isinstance(chunk.content, TokenIds):
            is_text = True
            break
        max_row_length = max(max_row_length, len(chunk.content.ids))
        token_count += len(chunk.content.ids)
    if is_fully_buffered:
        corpus = _BufferedCorpus(**vars(corpus), pending_iterators=[chain(buffer, chunks)])
    return (None if is_text else max_row_length), corpus


@dataclass(frozen=True)
class ConsumableKeys:
    """The keys of one callback that a user's stopper, checkpoint callback or scheduler may read."""

    name: str
    score_keys: list[str]
    watched_key: str
    peer_names: list[str]  # of all our callbacks in the trainer

    def includes_key(self, key: str | None, setting: str) -> bool:
        """Whether `key` is a score key. Any other key of this callback raises, since `setting` would never act."""
        if key is None or key in self.score_keys:
            return key is not None
        bare_key = key.removeprefix("eval/").removeprefix("eval_")
        owners = [name for name in self.peer_names if bare_key.startswith(f"{name}_")]
        if owners and max(owners, key=len) == self.name:
            raise ValueError(f"{setting} is not a key that can be followed. Choose from {self.score_keys}.")
        return False


class MonitorCallback[Config: CallbackConfig](ConfigAttributes[Config]):
    """Holds the options until training starts, when the ranks exist and the data can be read on all of them."""

    def __init__(self, config: Config) -> None:
        if config.data is not None:
            create_domain_corpora(config.data)  # rejects data of the wrong type at the line that passes it
        self.config = config
        self._monitor: Monitor | None = None
        self._status = MonitorStatus(Progress())
        self._final_best_path: str | None = None
        self._final_state: dict[str, Any] | None = None
        self._cleanup = ExitStack()

    @property
    def monitor(self) -> MonitorStatus:
        """The run's `best_value`, `best_step`, `curve`, `result`, `stop_reason` and more."""
        return self._status

    @property
    def best_model_path(self) -> str | None:
        """The saved weights that score `monitor.best_value`, or None if there are none."""
        if self.monitor.evaluation is None:  # reading `monitor` also receives a spawned run's state
            return None
        return self._final_best_path or (self._monitor.best_model_path if self._monitor else None)

    def _get_monitor(self, defaults: TrainerDefaults, model: nn.Module | Submodule) -> Monitor:
        """Return the previous monitor, which has read its data, unless this trainer's `defaults` differ."""
        ranks, previous = DistributedContext.from_default_group(), self._monitor
        with ranks.propagate_rank_errors(), preserve_rng_state([]), torch.inference_mode(False):
            config = _apply_trainer_defaults(
                self.config, defaults, get_position_limit(LanguageModel(model, self.config.forward))
            )
            old = previous and previous.config
            is_same = (
                old and old.data is config.data and old.tokenizer is config.tokenizer and old.window == config.window
            )
            return previous if previous and is_same else Monitor.from_config(config)

    def _set_monitor(self, monitor: Monitor) -> None:
        self._monitor, self._status.progress = monitor, monitor.progress

    def _score_model(self, defaults: TrainerDefaults, adapter: TrainerAdapter, model: nn.Module | Submodule) -> Logs:
        """Run an evaluation that the user asked for outside training."""
        monitor = self._get_monitor(defaults, model)
        if monitor.config.data is self.config.data and monitor is not self._monitor:
            self._set_monitor(monitor)  # the user's data may be readable only once
        monitor.set_adapter(adapter)
        try:
            return monitor.score_model(model)
        finally:
            monitor.set_adapter(PlainLoopAdapter())

    def _prepare_training(
        self, callbacks: Iterable[object], defaults: TrainerDefaults, model: nn.Module | Submodule
    ) -> tuple[Monitor, ConsumableKeys]:
        """Read the data, and check that this callback and its peers among `callbacks` do not collide."""
        self._cleanup.close()
        self._final_best_path = None
        self._set_monitor(monitor := self._get_monitor(defaults, model))
        peers = [callback for callback in callbacks if isinstance(callback, MonitorCallback)]
        names = [peer.config.name for peer in peers]
        identifiers = [*names, *(key for peer in peers if peer._monitor for key in peer._monitor.score_keys)]
        if duplicates := [identifier for identifier in identifiers if identifiers.count(identifier) > 1]:
            raise ValueError(f"Two PerplexityCallbacks would both log {duplicates[0]!r}. Give each its own name=.")
        with monitor.ranks.propagate_rank_errors():
            validate_distinct_outputs(get_output_paths([peer.config for peer in peers]))
        self._cleanup.callback(self._release_trainer, monitor)
        watched_key = format_key(self.config, self.config.watch)
        return monitor, ConsumableKeys(self.config.name, monitor.score_keys, watched_key, names)

    def _release_trainer(self, monitor: Monitor) -> None:
        """Keep the run's results but no reference to its trainer, so that the callback pickles."""
        self._final_best_path, self._final_state = monitor.best_model_path, monitor.state_dict()
        monitor.set_adapter(PlainLoopAdapter())

    def _finish_training(self, monitor: Monitor) -> None:
        monitor.finish()
        if self.best_model_path:
            log_rank_zero(f"Best {self.config.name} checkpoint: {self.best_model_path}", monitor.ranks)
