"""The encoders that come with dinrec. Each module or folder here registers one, under its own name."""
