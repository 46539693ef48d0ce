"""Build the tokens, windows and fingerprint of a held-out set from documents and a tokenizer."""
