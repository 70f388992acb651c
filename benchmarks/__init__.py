"""Too long and too noisy for the test suite: the timed comparisons of `make bench`, and some longer runs beside it."""
