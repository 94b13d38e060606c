"""The `t5jax` command line. Each command imports its dependencies lazily, when it runs."""
