"""What a notebook or a script shows: results, figures and the app."""
