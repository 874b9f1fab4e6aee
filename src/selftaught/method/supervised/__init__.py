"""Fine-tuning and distillation, which need labels or a teacher."""
