"""The code that touches the policy model: batches, packing, feature capture and distillation."""
