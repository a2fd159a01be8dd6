"""Where settings come from: files, the environment and a model's folder."""
