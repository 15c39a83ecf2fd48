"""The stages that recipes are built from."""
