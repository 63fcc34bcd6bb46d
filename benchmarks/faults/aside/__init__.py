"""Programs written without sight of the rules, and first run once the rules were done."""
