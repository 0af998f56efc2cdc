"""The processes of a job: their devices, their messages, and how they end."""
