"""Scripts to run. It is a package so that the tests find it before that of a slime checkout."""
