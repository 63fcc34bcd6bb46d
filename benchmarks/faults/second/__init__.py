"""Programs written without sight of the rules, which the rules were then tuned on."""
