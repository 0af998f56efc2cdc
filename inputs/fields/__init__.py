"""From a feature's raw values to table rows: keys, vocabularies, and what training learns of them."""
