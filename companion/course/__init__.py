"""What the lessons need besides the helpers: data, figures, a small Falcon, and the runner.

These modules serve the notebooks. They are not part of the package's public interface.
"""
