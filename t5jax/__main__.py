from t5jax.cli.main import run

run()
