"""Speed, memory and diagnosis, each beside its peer in the same run. Run them with `make bench`."""
