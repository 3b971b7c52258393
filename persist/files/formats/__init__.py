"""One module for each particle file format. `registry` has the table of formats."""
