"""What is computed from reductions: about weights, pairs of runs, predictions and embeddings."""
