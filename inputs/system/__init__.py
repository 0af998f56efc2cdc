"""What depends on the machine: its cores and memory, threads, and the terminal."""
