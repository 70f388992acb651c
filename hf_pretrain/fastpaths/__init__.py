"""Running a stock model faster, by paths that are first proved exact for it."""
