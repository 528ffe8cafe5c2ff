"""Train, export and verify Llama tokenizers. Nothing here imports torch."""
