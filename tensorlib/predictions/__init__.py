"""What a model predicted, beside what it was given and what it should have said."""
