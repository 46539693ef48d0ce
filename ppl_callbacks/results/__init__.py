"""Results, standard errors and comparisons, computed from sums. Nothing here needs a model."""
