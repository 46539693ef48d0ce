"""Convert documents to token ids and byte counts, with any supported tokenizer library."""
