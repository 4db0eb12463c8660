"""Tensors, files and checkpoints: what the trainer, the rollouts and the engines all need."""
