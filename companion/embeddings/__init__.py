"""Changes to a model's embedding rows."""
