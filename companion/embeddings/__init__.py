"""Changes to a model's embedding rows."""

DEFAULT_STEPS = 400  # a few minutes for SmolLM2-135M on 2 cores
