"""The rules. Any `Rule` declared in a module here is found and run."""
