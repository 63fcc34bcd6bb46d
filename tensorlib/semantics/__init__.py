"""What tensors mean: every guess about roles, axes, layers and tasks is made here."""
