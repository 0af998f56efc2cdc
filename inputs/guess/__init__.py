"""`dinrec init`: a job, guessed from a sample of a file."""
