"""Report evaluations and results to the console, W&B and HTML."""
