"""The layers that encoders and heads are built from."""
