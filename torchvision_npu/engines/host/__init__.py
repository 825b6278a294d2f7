"""The host engine. `engine` is what the layers above call, and `run` its one way into the C core."""
