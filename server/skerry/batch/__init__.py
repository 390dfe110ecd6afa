"""`skerry batch`: explains every row of a data set."""
