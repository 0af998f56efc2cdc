"""`dinrec report`: one self-contained page for one run or several."""
