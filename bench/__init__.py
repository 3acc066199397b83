"""Times Kiln beside other CPU runtimes. Run it with `./dev bench`."""
