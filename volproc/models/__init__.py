"""Networks, model files and the forms in which they run."""
