"""Fine-tuning: from a user's data to a trained LoRA adapter."""
