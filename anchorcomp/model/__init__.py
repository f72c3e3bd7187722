"""The base model and the adapter that conditions it."""
