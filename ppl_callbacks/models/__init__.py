"""Model introspection (wrappers, limits, parallel layout and LM head), and the verified scoring strategies."""
