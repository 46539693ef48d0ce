"""Cross-entropy and top-1 accuracy from logits or from an LM head, one tile at a time."""
