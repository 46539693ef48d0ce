"""The callback for `lightning.pytorch` and `pytorch_lightning`."""

from ppl_callbacks.lightning.callback import PerplexityCallback

__all__ = ["PerplexityCallback"]
