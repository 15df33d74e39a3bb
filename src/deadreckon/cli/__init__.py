"""The command line. Modules that define commands import the rest lazily, so that --help is quick."""
