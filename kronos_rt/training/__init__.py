"""Training and fine-tuning of the tokenizer and the predictor."""
