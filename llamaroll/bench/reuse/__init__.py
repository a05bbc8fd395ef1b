"""How many prompt tokens llama-server decodes again on a hybrid, and what its checkpoints cost."""
