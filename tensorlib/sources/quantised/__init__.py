"""Works out the real values of quantised weights, piece by piece."""
