"""The training of one model, which writes no files. Light to import, so that help is quick."""
