"""Reading of files, records and loaders into documents, without a tokenizer."""
