"""The heads that come with dinrec. Each module here registers one, under its own name."""
