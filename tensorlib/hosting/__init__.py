"""Who may use the app, and what they may open."""
