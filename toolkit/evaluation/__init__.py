"""Evaluation: an lm-eval back end, tasks from plain files, and sweeps over a training run's checkpoints."""
