"""Tables as people save them, read into numbers, dates and labels."""
