"""One graph for a whole step: its inputs, the model, logits, sampling and drafts."""
