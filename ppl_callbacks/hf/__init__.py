"""The callback for the Hugging Face Trainer."""

from ppl_callbacks.patching import import_optional

import_optional("transformers", "hf")

from ppl_callbacks.hf.callback import PerplexityCallback  # noqa: E402

__all__ = ["PerplexityCallback"]
