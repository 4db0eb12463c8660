"""Health checks, alarms, metrics logging, wandb and the HTML report."""
