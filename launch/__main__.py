"""`python -m dinrec.launch`, which also runs under torchrun."""

from dinrec.launch.cli import main

if __name__ == "__main__":
    main()
